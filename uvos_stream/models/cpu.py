"""The CPU runtime: ONNX Runtime, one view at a time, with the encoder quantised to int8.

Dynamic quantisation computes its ranges over the whole input, so batching would make a frame's mask
depend on the other frames in its batch. Batching would not be faster on a CPU either.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.file import ModelFile
from uvos_stream.models.hub import DINOV2
from uvos_stream.models.onnx_cache import compile_graphs, create_cache_lock, get_graph_path
from uvos_stream.models.onnx_graph import OnnxGraph
from uvos_stream.models.runtime import build_refiner_inputs, build_window_graph
from uvos_stream.models.sam_predictor import SamPredictor, compile_sam
from uvos_stream.models.text_matcher import TextPromptMatcher
from uvos_stream.structures import (
    BoxXYXY,
    EncodedView,
    FloatArray,
    MaskPrediction,
    PatchPredictions,
    Pixels,
    ReferenceView,
    View,
    WarpedMasks,
)

APPEARANCE_INPUT_NAMES = ("features", "keys", "kernels", "embedding", "scores")
"""The fields of `Appearance`, which cannot be imported without torch."""
_sam_load_lock = threading.Lock()


class CpuRuntime:
    """A `Runtime` that runs ONNX graphs. `get_graph_paths` describes the keys of `graphs`."""

    text_matcher: TextPromptMatcher | None = None

    def __init__(self, model: ModelFile, thread_count: int) -> None:
        paths = compile_graphs(model)
        # The propagator gets one thread. In a live stream it runs concurrently with keyframe
        # inference, so a second thread would have to wait for a core.
        self.graphs = {
            name: OnnxGraph(path, 1 if name == "propagate" else thread_count)
            for name, path in paths.items()
        }
        self.thread_count = thread_count

    def get_sam_predictor(self) -> SamPredictor:
        with _sam_load_lock:
            return _load_sam_predictor(self.thread_count)

    def map_batched[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return map(function, items)

    def encode_view(self, view: View, *, run_head: bool = True) -> EncodedView:
        graphs = self.graphs
        (features,) = graphs["encoder"](pixels=view.pixels[None])
        encoding = graphs["encode"](features=features, motion=view.motion[None]) if run_head else []
        appearance = graphs["find"](features=features) if "find" in graphs else []
        return EncodedView(view, tuple(appearance), *encoding)

    def decode_mask(
        self, encoded_view: EncodedView, window: Sequence[EncodedView]
    ) -> tuple[FloatArray, float]:
        memories, edges, node_index = build_window_graph(encoded_view, window)
        (contexts,) = self.graphs["attend"](memories=np.concatenate(memories), edges=edges)
        logits, presence = self.graphs["decode"](
            state=encoded_view.state,
            context=contexts[node_index : node_index + 1],
            pixels=encoded_view.view.pixels[None],
            norm_xyxy=encoded_view.view.norm_xyxy[None],
        )
        return logits[0], float(presence[0])

    def get_patch_predictions(self, encoded_view: EncodedView) -> PatchPredictions:
        return PatchPredictions(
            *(array[0] for array in (*encoded_view.appearance[2:], encoded_view.centre_logits))
        )

    def track_mask(
        self, encoded_view: EncodedView, prior: FloatArray, references: Sequence[ReferenceView]
    ) -> MaskPrediction:
        inputs = dict(
            zip(APPEARANCE_INPUT_NAMES, encoded_view.appearance, strict=True), prior=prior[None]
        )
        for index, reference in enumerate(references):
            inputs[f"keys{index}"] = reference.encoded_view.appearance[1]
            inputs[f"sides{index}"] = reference.patch_coverage[None]
        hidden_features, logits, scores = self.graphs["follow"](**inputs)
        return MaskPrediction(hidden_features[0], logits[0, 0], *scores[0].tolist())

    def refine_mask(
        self, encoded_view: EncodedView, prediction: MaskPrediction, patch_box: BoxXYXY
    ) -> FloatArray:
        inputs = build_refiner_inputs(encoded_view, prediction, patch_box)
        return self.graphs["refine"](**{name: array[None] for name, array in inputs.items()})[0][0]

    def propagate_mask(self, warped_masks: WarpedMasks) -> FloatArray:
        # The field names of `WarpedMasks` are the graph's input names.
        inputs = {name: getattr(warped_masks, name)[None] for name in WarpedMasks.__slots__}
        return self.graphs["propagate"](**inputs)[0][0]


@lru_cache(1)
def _load_sam_predictor(thread_count: int) -> SamPredictor:
    """Load the SAM predictor once, for all runtimes in this process."""
    return SamPredictor(
        *(OnnxGraph(path, thread_count, use_memory_arena=False) for path in compile_sam())
    )


def load_onnx_encoder(
    architecture: Architecture, thread_count: int
) -> Callable[[Pixels], FloatArray]:
    """Return a function that maps uint8 pixels (H, W, 3) to encoder features (h, w, C)."""
    from uvos_stream.models.onnx_export import export_encoder

    path = get_graph_path("encoder", DINOV2[architecture.encoder].sha256)
    with create_cache_lock():
        if not path.exists():
            export_encoder(architecture, path)
    graph = OnnxGraph(path, thread_count)
    return lambda pixels: graph(pixels=pixels[None])[0][0]
