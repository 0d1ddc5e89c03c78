"""The output of the model stage, which is the input of the CRF stage."""

from dataclasses import dataclass

from uvos_stream.structures.box import BoxXYXY
from uvos_stream.structures.frame import FrameInfo
from uvos_stream.structures.image import FloatArray, Pixels


@dataclass(frozen=True, slots=True)
class SubjectLogits:
    """The mask logits of one subject in one frame."""

    key: int
    """The track key, unique within a tracker. The key of a hinted subject is its negated id."""
    box: BoxXYXY
    logits: FloatArray
    """The logits over `box`, of shape (H, W) at the resolution of the network's view."""
    score: float
    label: str | None = None


@dataclass(frozen=True, slots=True)
class CropLogits:
    """The crop of a decoded frame that contains the subjects, and their logits.

    All boxes are in the pixel coordinates of the decoded frame.
    """

    box: BoxXYXY
    frame_box: BoxXYXY
    """The bounds of the decoded frame, which may be smaller than the output mask."""
    pixels: Pixels
    """The RGB pixels inside `box`, of shape (box.height, box.width, 3)."""
    subjects: tuple[SubjectLogits, ...]


@dataclass(frozen=True, slots=True)
class MaskEstimate:
    """The model's prediction for one frame, before CRF refinement."""

    info: FrameInfo
    presence: float
    crop: CropLogits | None
    """None if the frame has no subject."""
    coverage: float = 1
    """The estimated fraction of the foreground that the selected subjects cover."""
