"""ONNX export of SigLIP 2's image encoder, and text embedding.

This is the only module that loads the text encoder.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F
from transformers import SiglipTextModel, SiglipVisionModel
from transformers.utils import logging as transformers_logging

from uvos_stream.models.hub import SIGLIP
from uvos_stream.models.onnx_export import export_graph
from uvos_stream.models.text_matcher import (
    EMBEDDINGS_PATH,
    SIGLIP_INPUT_SIZE,
    get_image_graph_path,
    get_text_embedding_path,
    read_vocabulary,
)
from uvos_stream.storage.disk import replace_atomically
from uvos_stream.structures import FloatArray

PROMPT_TEMPLATES = ("a photo of a {}.", "{}")
TOKEN_COUNT = 64
"""The length to which texts were padded when SigLIP was trained."""


@torch.no_grad()
def embed_texts(model_directory: Path, texts: Sequence[str]) -> list[FloatArray]:
    """Return a unit-length embedding (D,) for each of `texts`, averaged over `PROMPT_TEMPLATES`."""
    model = SiglipTextModel.from_pretrained(model_directory)
    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    tokenizer.enable_truncation(TOKEN_COUNT)
    tokenizer.enable_padding(length=TOKEN_COUNT)
    embeddings = []
    for text in texts:
        encodings = tokenizer.encode_batch(
            [template.format(text.lower()) for template in PROMPT_TEMPLATES]
        )
        template_embeddings = F.normalize(
            model(torch.tensor([encoding.ids for encoding in encodings])).pooler_output
        )
        embeddings.append(F.normalize(template_embeddings.mean(0), dim=0).numpy())
    return embeddings


def export_image_encoder(model_directory: Path) -> None:
    """Export the image encoder in `model_directory` to the graph cache, quantised to int8."""
    model: Any = SiglipVisionModel.from_pretrained(model_directory, attn_implementation="eager")

    def embed_image(pixels: Tensor) -> Tensor:
        return F.normalize(model(pixels.permute(0, 3, 1, 2).float() / 127.5 - 1).pooler_output)

    example_pixels = torch.zeros(1, SIGLIP_INPUT_SIZE, SIGLIP_INPUT_SIZE, 3, dtype=torch.uint8)
    export_graph(
        model, embed_image, {"pixels": (example_pixels, ())}, get_image_graph_path(), SIGLIP
    )


def write_vocabulary() -> None:
    """Embed the vocabulary's class names and write `EMBEDDINGS_PATH`. `make weights` calls this."""
    class_names = list(read_vocabulary())
    embeddings = (
        embedding.astype(np.float16)
        for embedding in embed_texts(SIGLIP.fetch_snapshot(), class_names)
    )
    save_file(dict(zip(class_names, embeddings, strict=True)), EMBEDDINGS_PATH)


def _write_cache_entries(model_directory: Path, text_prompts: Sequence[str]) -> None:
    # Loading either encoder would report the other encoder's weights as unused.
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    if not get_image_graph_path().exists():
        export_image_encoder(model_directory)
    embeddings = embed_texts(model_directory, text_prompts) if text_prompts else []
    for text_prompt, embedding in zip(text_prompts, embeddings, strict=True):
        with (
            replace_atomically(get_text_embedding_path(text_prompt)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.save(file, embedding)


if __name__ == "__main__":  # `prepare_text_prompts` runs this with one prompt per line on stdin.
    _write_cache_entries(Path(sys.argv[1]), sys.stdin.buffer.read().decode().splitlines())
