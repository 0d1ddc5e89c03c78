"""The GPU runtime: torch in half precision, batched within a block and across streams."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.batcher import DynamicBatcher
from uvos_stream.models.encoders import Dinov2
from uvos_stream.models.file import ModelFile
from uvos_stream.models.instance_head import Appearance
from uvos_stream.models.network import load_network, load_propagator
from uvos_stream.models.runtime import build_refiner_inputs, build_window_graph
from uvos_stream.models.sam_predictor import SamPredictor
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

MAX_BATCH_SIZE = 32
_sam_load_lock = threading.Lock()


class TorchRuntime:
    """A `Runtime` that runs torch modules in dynamic batches.

    On the `cpu` device it runs in float32, which tests use as the reference implementation.
    """

    text_matcher: TextPromptMatcher | None = None

    def __init__(self, model: ModelFile, device: str, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        network = load_network(model).to(device)
        self.device = torch.device(device)
        self.batcher = DynamicBatcher(MAX_BATCH_SIZE)
        self.encoder = network.load_encoder().to(device).eval()
        self.head = network.head
        self.instance_head = network.finder
        self.tracking_head = network.follower
        self.propagator = load_propagator().to(device)

    def get_sam_predictor(self) -> SamPredictor:
        with _sam_load_lock:
            return _load_sam_predictor(self.device)

    def map_batched[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return self.batcher.map_batched(function, items)

    def encode_view(self, view: View, *, run_head: bool = True) -> EncodedView:
        return self.batcher.call_batched(
            self._encode_batch, (run_head, view.pixels.shape), (view, run_head), is_expensive=True
        )

    def decode_mask(
        self, encoded_view: EncodedView, window: Sequence[EncodedView]
    ) -> tuple[FloatArray, float]:
        return self.batcher.call_batched(
            self._decode_batch, encoded_view.view.pixels.shape, (encoded_view, window)
        )

    def get_patch_predictions(self, encoded_view: EncodedView) -> PatchPredictions:
        return PatchPredictions(
            *(
                tensor.float().cpu().numpy()
                for tensor in (*encoded_view.appearance[2:], encoded_view.centre_logits)
            )
        )

    def track_mask(
        self, encoded_view: EncodedView, prior: FloatArray, references: Sequence[ReferenceView]
    ) -> MaskPrediction:
        return self.batcher.call_batched(
            self._track_batch, prior.shape, (encoded_view, prior, references)
        )

    def refine_mask(
        self, encoded_view: EncodedView, prediction: MaskPrediction, patch_box: BoxXYXY
    ) -> FloatArray:
        # Refine the full view and crop afterwards. Views have few distinct shapes and so batch
        # well, whereas `patch_box` has many.
        grid_box = BoxXYXY(
            0, 0, prediction.hidden_features.shape[2], prediction.hidden_features.shape[1]
        )
        logits = self.batcher.call_batched(
            self._refine_batch, grid_box, build_refiner_inputs(encoded_view, prediction, grid_box)
        )
        return patch_box.rescale_edges(grid_box, BoxXYXY.from_image(logits)).crop_image(logits)

    def propagate_mask(self, warped_masks: WarpedMasks) -> FloatArray:
        return self.batcher.call_batched(
            self._propagate_batch, warped_masks.pixels.shape, warped_masks
        )

    def _encode_batch(self, requests: list[tuple[View, bool]]) -> list[EncodedView]:
        views = [view for view, _ in requests]
        run_head = requests[0][1]
        with _enter_inference_mode(self.device):
            features = self.encoder(self._stack_attribute(views, "pixels"))
            head_outputs = list[Tensor]()
            if run_head:
                encoding = self.head.encode_features(
                    features, self._stack_attribute(views, "motion")
                )
                head_outputs = [encoding.state, encoding.memory, encoding.centre_logits]
            appearance = self.instance_head(features) if self.instance_head else ()
            # Clone each slice, so that a retained view does not keep its whole batch in memory.
            return [
                EncodedView(
                    view,
                    tuple(tensor[index].clone() for tensor in appearance),
                    *(tensor[index].clone() for tensor in head_outputs),
                )
                for index, view in enumerate(views)
            ]

    def _track_batch(
        self, requests: list[tuple[EncodedView, FloatArray, Sequence[ReferenceView]]]
    ) -> list[MaskPrediction]:
        assert self.tracking_head
        encoded_views, priors, references = zip(*requests, strict=True)
        with _enter_inference_mode(self.device):
            tensors_by_field = zip(*(view.appearance for view in encoded_views), strict=True)
            appearance = Appearance(*map(torch.stack, tensors_by_field))
            padded_references = []
            for reference_batch in zip(*references, strict=True):
                keys = pad_sequence(
                    [reference.encoded_view.appearance[1] for reference in reference_batch],
                    batch_first=True,
                )
                patch_coverage = pad_sequence(
                    [torch.tensor(reference.patch_coverage) for reference in reference_batch],
                    batch_first=True,
                )
                padded_references.append((keys, patch_coverage.to(self.device)))
            hidden, logits, scores = self.tracking_head(
                appearance, self._stack_arrays(priors), padded_references
            )
            outputs = zip(hidden, _to_arrays(logits[:, 0]), scores.sigmoid().tolist(), strict=True)
            return [
                MaskPrediction(hidden_features.clone(), mask_logits, *mask_scores)
                for hidden_features, mask_logits, mask_scores in outputs
            ]

    def _refine_batch(self, requests: list[dict[str, Any]]) -> list[FloatArray]:
        assert self.tracking_head
        with _enter_inference_mode(self.device):
            hidden = torch.stack([request["hidden"] for request in requests])
            logits_and_pixels = (
                self._stack_arrays([request[name] for request in requests])
                for name in ("logits", "pixels")
            )
            return _to_arrays(self.tracking_head.refine_mask(hidden, *logits_and_pixels))

    def _decode_batch(
        self, requests: list[tuple[EncodedView, Sequence[EncodedView]]]
    ) -> list[tuple[FloatArray, float]]:
        # The window graphs are merged into one graph with a block-diagonal adjacency matrix.
        graphs = [build_window_graph(*request) for request in requests]
        offsets = np.cumsum([0, *(len(edges) for _, edges, _ in graphs)])
        node_indices = [
            int(offset) + node_index
            for offset, (_, _, node_index) in zip(offsets, graphs, strict=False)
        ]
        views = [encoded_view.view for encoded_view, _ in requests]
        with _enter_inference_mode(self.device):
            memories = torch.stack([memory for nodes, _, _ in graphs for memory in nodes])
            edges = torch.block_diag(*(torch.from_numpy(edges) for _, edges, _ in graphs))
            logits, presence = self.head.decode_mask(
                torch.stack([encoded_view.state for encoded_view, _ in requests]),
                self.head.compute_context(memories, edges.to(self.device))[node_indices],
                self._stack_attribute(views, "pixels"),
                self._stack_attribute(views, "norm_xyxy"),
            )
            return list(zip(_to_arrays(logits), presence.sigmoid().tolist(), strict=True))

    def _propagate_batch(self, requests: list[WarpedMasks]) -> list[FloatArray]:
        with _enter_inference_mode(self.device):
            inputs = (self._stack_attribute(requests, name) for name in WarpedMasks.__slots__)
            return _to_arrays(self.propagator(*inputs))

    def _stack_attribute(self, items: list[Any], name: str) -> Tensor:
        return self._stack_arrays([getattr(item, name) for item in items])

    def _stack_arrays(self, arrays: Sequence[Any]) -> Tensor:
        """Stack `arrays` along a new batch axis, and return the tensor on `self.device`."""
        batch = torch.from_numpy(np.stack(arrays))
        if self.device.type == "cuda":
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)


@cache
def _load_sam_predictor(device: torch.device) -> SamPredictor:
    from uvos_stream.models.sam import Sam

    @torch.inference_mode()
    def call_with_arrays(
        method: Callable[..., Sequence[Tensor]], **arrays: Any
    ) -> list[FloatArray]:
        inputs = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
        return [output.cpu().numpy() for output in method(**inputs)]

    sam = Sam().to(device)
    return SamPredictor(
        partial(call_with_arrays, sam.encode_image), partial(call_with_arrays, sam.decode_masks)
    )


def load_torch_encoder(architecture: Architecture, device: str) -> Callable[[Pixels], FloatArray]:
    """Return a function that maps uint8 pixels (H, W, 3) to encoder features (h, w, C)."""
    encoder = Dinov2(architecture.encoder).to(device).eval()

    def encode_pixels(pixels: Pixels) -> FloatArray:
        with _enter_inference_mode(torch.device(device)):
            return _to_arrays(encoder(torch.tensor(pixels[None], device=device)))[0]

    return encode_pixels


@contextmanager
def _enter_inference_mode(device: torch.device) -> Iterator[None]:
    """Disable autograd, and enable float16 autocast unless `device` is the CPU."""
    autocast = torch.autocast(device.type, torch.float16, enabled=device.type != "cpu")
    with torch.inference_mode(), autocast:
        yield


def _to_arrays(batch: Tensor) -> list[FloatArray]:
    """Split `batch` (B, ...) into B float32 arrays that do not share memory."""
    return [array.copy() for array in batch.float().cpu().numpy()]
