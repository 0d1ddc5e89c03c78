"""The inputs, intermediate results and outputs of a model runtime.

In shapes, (H, W) is the size of a view in pixels, and (h, w) is its size in patches.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uvos_stream.structures.box import BoxXYXY
from uvos_stream.structures.image import FloatArray, Pixels, compute_iou


@dataclass(frozen=True, slots=True)
class View:
    """The network input of one inference pass: a scaled crop of a frame, and its motion cue."""

    box: BoxXYXY
    pixels: Pixels
    """The RGB crop, of shape (H, W, 3)."""
    motion: NDArray[np.uint8]
    """The motion cue, of shape (H / 2, W / 2, 2)."""
    norm_xyxy: FloatArray
    """The edges of `box` as fractions of the frame size, of shape (4,)."""


@dataclass(frozen=True, slots=True)
class EncodedView:
    """The features of a view from the encoder and the first step of the selection head.

    The arrays stay on the device that computed them.
    """

    view: View
    appearance: tuple[Any, ...]
    """The `Appearance` from the instance head, if the model has one."""
    state: Any = None
    memory: Any = None
    centre_logits: Any = None
    """With `state` and `memory`, an output of the selection head. All three are None in the crop
    pass of a model with an instance head."""


def compute_kernel_centres(kernels: Any) -> Any:
    """Return the (..., 2) instance centres of (..., D) `kernels`, relative to the view's centre.

    The last five elements of a kernel are -b (two values), 2b times its centre (two values), and
    a constant.
    """
    return kernels[..., -3:-1] / (-2 * kernels[..., -5:-3])


@dataclass(frozen=True, slots=True)
class PatchPredictions:
    """The instance prediction of each patch in a detection pass.

    `kernels`, `embedding` and `scores` are the fields of `Appearance` without the batch axis.
    """

    kernels: FloatArray
    """The mask kernel of each patch, of shape (h * w, D)."""
    embedding: FloatArray
    """The mask embedding, of shape (D, 2h, 2w)."""
    scores: FloatArray
    """The score logits of each patch, of shape (h * w, 4)."""
    centre_logits: FloatArray
    """The logit that each patch is the centre of an instance, of shape (h, w)."""

    @property
    def centres(self) -> FloatArray:
        """The centre that each patch predicts, as fractions of the view, of shape (h * w, 2)."""
        return compute_kernel_centres(self.kernels) + 0.5


@dataclass(frozen=True, slots=True)
class ReferenceView:
    """A view in which the mask of an instance is known."""

    encoded_view: EncodedView
    patch_coverage: FloatArray
    """The foreground and background fractions of each patch, of shape (h * w, 2)."""


@dataclass(frozen=True, slots=True)
class MaskPrediction:
    """The predicted mask of one instance in one view, before boundary refinement."""

    hidden_features: Any
    logits: FloatArray
    """The mask logits, of shape (2h, 2w)."""
    quality: float
    """The predicted IoU of the mask."""
    presence: float


@dataclass(frozen=True, slots=True)
class WarpedMasks:
    """The propagator's inputs: a frame's view, and its two adjacent keyframes warped onto it."""

    pixels: Pixels
    """The RGB view of the frame, of shape (H, W, 3)."""
    warped: Pixels
    """The warped RGB views of the keyframes, of shape (2, H, W, 3)."""
    logits: FloatArray
    """The warped mask logits of the keyframes, of shape (2, H, W)."""
    fraction: FloatArray
    """The frame's relative position from the first keyframe (0) to the second (1), as a scalar."""

    @property
    def agreement(self) -> float:
        """The IoU of the two warped masks, which is low if optical flow fails on the subject."""
        first_mask, second_mask = self.logits[:, ::2, ::2] > 0
        return compute_iou(first_mask, second_mask)
