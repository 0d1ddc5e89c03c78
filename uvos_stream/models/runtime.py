"""The device-independent inference interface that the trackers call with NumPy arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from uvos_stream.models.sam_predictor import SamPredictor
from uvos_stream.models.text_matcher import TextPromptMatcher
from uvos_stream.models.window import build_window_edges
from uvos_stream.structures import (
    BoxXYXY,
    EncodedView,
    FloatArray,
    MaskPrediction,
    PatchPredictions,
    ReferenceView,
    View,
    WarpedMasks,
)


class Runtime(Protocol):
    """A loaded model. All methods are thread-safe. A view is H by W pixels, or h by w patches."""

    text_matcher: TextPromptMatcher | None
    """The matcher for the text prompts in the `find` setting, or None if there are none."""

    def get_sam_predictor(self) -> SamPredictor:
        """Return the predictor for click and box hints. The first call downloads and loads it."""

    def map_batched[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield `function(item)` for `items` in order.

        The items must be independent, because they may run concurrently to batch their inference.
        """

    def encode_view(self, view: View, *, run_head: bool = True) -> EncodedView:
        """Run the encoder, the instance head and the selection head's first step on `view`.

        If `run_head` is false, the selection head is skipped, and the result supports only mask
        tracking.
        """

    def decode_mask(
        self, encoded_view: EncodedView, window: Sequence[EncodedView]
    ) -> tuple[FloatArray, float]:
        """Return the selection head's logits and presence probability for `encoded_view`.

        The view attends to `window`, which may include it. The logits are (2, h, w) in an instance
        model, and (H, W) otherwise.
        """

    def get_patch_predictions(self, encoded_view: EncodedView) -> PatchPredictions:
        """Return the per-patch outputs of `encoded_view`, from which instances are detected."""

    def track_mask(
        self, encoded_view: EncodedView, prior: FloatArray, references: Sequence[ReferenceView]
    ) -> MaskPrediction:
        """Predict one instance's mask in `encoded_view` with `MaskTrackingHead`.

        `prior` is (2, 2h, 2w), and `references` has two elements.
        """

    def refine_mask(
        self, encoded_view: EncodedView, prediction: MaskPrediction, patch_box: BoxXYXY
    ) -> FloatArray:
        """Return the logits of `prediction` at pixel resolution, inside `patch_box`.

        `patch_box` is in patch coordinates.
        """

    def propagate_mask(self, warped_masks: WarpedMasks) -> FloatArray:
        """Return the mask logits (H, W) of a frame between two keyframes, from `warped_masks`."""


def build_refiner_inputs(
    encoded_view: EncodedView, prediction: MaskPrediction, patch_box: BoxXYXY
) -> dict[str, Any]:
    """Return the inputs of `MaskTrackingHead.refine_mask`, cropped to `patch_box`.

    For a box of h by w patches, `hidden` is (C, h, w), `logits` is (1, 2h, 2w), and `pixels` is
    (H, W, 3). They have no batch axis.
    """
    patch_size = encoded_view.view.pixels.shape[0] // prediction.hidden_features.shape[1]
    logit_box, pixel_box = (
        BoxXYXY(*(scale * edge for edge in patch_box)) for scale in (2, patch_size)
    )
    return {
        "hidden": prediction.hidden_features[
            :, patch_box.top : patch_box.bottom, patch_box.left : patch_box.right
        ],
        "logits": logit_box.crop_image(prediction.logits)[None],
        "pixels": pixel_box.crop_image(encoded_view.view.pixels),
    }


def build_window_graph(
    encoded_view: EncodedView, window: Sequence[EncodedView]
) -> tuple[list[Any], FloatArray, int]:
    """Return the T memories and edges (T, T) for `Head.compute_context`, and a node index.

    The index is that of `encoded_view`, which is appended to `window` unless it is already in it.
    """
    nodes = (
        list(window) if any(node is encoded_view for node in window) else [*window, encoded_view]
    )
    node_index = next(index for index, node in enumerate(nodes) if node is encoded_view)
    return [node.memory for node in nodes], build_window_edges(len(nodes), len(window)), node_index
