"""Zero-shot matching of instances to text prompts, with SigLIP 2.

An instance's image embedding is compared with the prompts and with a vocabulary of other classes.
"""

import hashlib
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from uvos_stream.config import read_yaml
from uvos_stream.models.file import WEIGHTS_DIRECTORY
from uvos_stream.models.hub import SIGLIP
from uvos_stream.models.onnx_cache import compile_missing_graphs, get_graph_path
from uvos_stream.models.onnx_graph import OnnxGraph
from uvos_stream.structures import FloatArray, Pixels

SIGLIP_INPUT_SIZE = 224
VOCABULARY_PATH = WEIGHTS_DIRECTORY / "vocabulary.yaml"
EMBEDDINGS_PATH = WEIGHTS_DIRECTORY / "vocabulary.safetensors"
LOGIT_SCALE = 110
"""The factor from a cosine similarity to a logit. It is close to SigLIP's learned scale."""
MIN_SYNONYM_SIMILARITY = 0.965
PROMPT_LOGIT_BIAS = 1.0
"""The bias, in logits, in favour of the prompts against all competing classes combined."""


def read_vocabulary() -> dict[str, set[str]]:
    """Return the terms that match each class, by class name: its name and its categories."""
    terms_by_class: dict[str, set[str]] = {}
    for categories, class_names in read_yaml(VOCABULARY_PATH).items():
        for class_name in class_names.split(", "):
            terms_by_class.setdefault(class_name, {class_name}).update(categories.split(", "))
    return terms_by_class


def get_image_graph_path() -> Path:
    return get_graph_path("siglip", SIGLIP.sha256)


def get_text_embedding_path(text_prompt: str) -> Path:
    digest = hashlib.sha256(f"{SIGLIP.sha256} {text_prompt.lower()}".encode()).hexdigest()
    return get_graph_path("word", digest).with_suffix(".npy")


def prepare_text_prompts(text_prompts: Sequence[str]) -> None:
    """Compile the image encoder, and embed the out-of-vocabulary `text_prompts`, unless cached."""
    known_terms = set().union(*read_vocabulary().values())
    unknown_prompts = [
        prompt
        for prompt in text_prompts
        if _normalise_prompt(prompt, known_terms) not in known_terms
    ]
    paths = [get_image_graph_path(), *map(get_text_embedding_path, unknown_prompts)]
    stdin = "\n".join(unknown_prompts).encode()
    compile_missing_graphs(
        paths, "siglip_export", SIGLIP.repository, stdin=stdin, pretrained=SIGLIP
    )


class TextPromptMatcher:
    """A zero-shot classifier for a fixed list of text prompts. Its methods are thread-safe."""

    def __init__(self, text_prompts: Sequence[str], thread_count: int) -> None:
        prepare_text_prompts(text_prompts)
        self.text_prompts = text_prompts
        self._image_encoder = OnnxGraph(get_image_graph_path(), thread_count)
        terms_by_class = read_vocabulary()
        vocabulary_embeddings = load_file(EMBEDDINGS_PATH)
        known_terms = set().union(*terms_by_class.values())
        embeddings_by_class = {
            name: vocabulary_embeddings[name].astype(np.float32) for name in terms_by_class
        }
        for prompt in text_prompts:
            if (term := _normalise_prompt(prompt, known_terms)) not in known_terms:
                embeddings_by_class[term] = np.load(get_text_embedding_path(prompt))
                terms_by_class[term] = {term}
        self._class_embeddings = np.stack(list(embeddings_by_class.values()))
        is_animate = np.array(
            [bool(terms_by_class[name] & {"person", "animal"}) for name in embeddings_by_class]
        )
        # An out-of-vocabulary prompt is animate if its nearest vocabulary class is.
        self._is_animate = is_animate[
            (
                self._class_embeddings @ self._class_embeddings[: len(vocabulary_embeddings)].T
            ).argmax(1)
        ]
        prompt_terms = [_normalise_prompt(prompt, known_terms) for prompt in text_prompts]
        self._prompt_class_mask = np.array(
            [
                [term in terms_by_class[name] for name in embeddings_by_class]
                for term in prompt_terms
            ]
        )
        """(prompts, classes): True where a class matches a prompt. The others compete with it."""
        for class_mask, term in zip(self._prompt_class_mask, prompt_terms, strict=True):
            if term not in known_terms:
                class_mask |= (
                    self._class_embeddings @ embeddings_by_class[term] > MIN_SYNONYM_SIMILARITY
                )

    def embed_image(self, pixels: Pixels) -> FloatArray:
        """Return the unit-length embedding (D,) of uint8 `pixels` (224, 224, 3)."""
        return self._image_encoder(pixels=pixels[None])[0][0]

    def match_embedding(
        self, embedding: FloatArray, animate_probability: float
    ) -> tuple[str, float]:
        """Return the best prompt for `embedding` (D,), and the probability that any prompt matches.

        `animate_probability` is the instance head's probability that the instance is a person or
        an animal. It is used as a prior because that head has the surrounding context, without
        which a coat on a chair resembles a person's back.
        """
        logits = LOGIT_SCALE * self._class_embeddings @ embedding / np.linalg.norm(embedding)
        animate_prior = np.clip((2 * animate_probability) ** 3, 0.05, 1)
        inanimate_prior = min(2.3 - 2 * animate_probability, 1)
        prior = np.where(self._is_animate, animate_prior, inanimate_prior)
        class_odds = prior * np.exp(logits - logits.max())
        is_prompted = self._prompt_class_mask.any(0)
        match_odds = class_odds[is_prompted].sum() * np.exp(PROMPT_LOGIT_BIAS)
        # If two prompts match, such as "dog" and "animal", prefer the one with fewer classes.
        prompt_scores = self._prompt_class_mask @ class_odds / self._prompt_class_mask.sum(1) ** 0.2
        return (
            self.text_prompts[int(prompt_scores.argmax())],
            float(match_odds / (match_odds + class_odds[~is_prompted].sum())),
        )


def _normalise_prompt(text_prompt: str, known_terms: Container[str]) -> str:
    """Return the form of `text_prompt` in `known_terms`, ignoring an article and a plural suffix.

    If there is none, return `text_prompt` in lower case.
    """
    noun = text_prompt.lower().removeprefix("a ").removeprefix("an ").removeprefix("the ")
    forms = (noun, noun.removesuffix("s"), noun.removesuffix("es"))
    return next((form for form in forms if form in known_terms), text_prompt.lower())
