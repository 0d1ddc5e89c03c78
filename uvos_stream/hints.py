"""Hints, which select an object as a subject with points, a box or a mask on one frame."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    Field,
    StrictBool,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from uvos_stream.config import Section, format_validation_error
from uvos_stream.errors import UsageError
from uvos_stream.structures import MAX_PIXELS, BoxXYXY, Mask
from uvos_stream.structures.rle import (
    compute_rle_area,
    decode_rle,
    encode_rle,
    encode_run_lengths,
    iter_run_lengths,
    validate_run_lengths,
)

MAX_ID = 1_000_000
MAX_POINTS = 64
MAX_LABEL_LENGTH = 200
Points = Annotated[tuple[tuple[float, float], ...], Field(max_length=MAX_POINTS, fail_fast=True)]


class Rle(Section):
    """A mask in COCO RLE format. On input, `counts` may also be a list of run lengths."""

    size: tuple[int, int]
    counts: str

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: tuple[int, int]) -> tuple[int, int]:
        if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
            raise ValueError(f"expected [height, width], with 1 to {MAX_PIXELS:,} pixels")
        return size

    @field_validator("counts", mode="before")
    @classmethod
    def _compress_counts(cls, counts: Any, info: ValidationInfo) -> Any:
        if not isinstance(counts, list):
            return counts
        if not (size := info.data.get("size")):
            raise ValueError("run lengths need a valid size")
        validate_run_lengths(counts, *size)
        return encode_run_lengths(counts, *size)

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        validate_run_lengths(iter_run_lengths(self.counts), *self.size)
        return self

    @classmethod
    def from_mask(cls, mask: Mask) -> Rle:
        """Encode `mask`, a bool array of shape (height, width), without validation."""
        return cls.model_construct(size=(mask.shape[0], mask.shape[1]), counts=encode_rle(mask))

    def to_mask(self) -> Mask:
        """Return the mask as a C-contiguous bool array of shape (height, width)."""
        return np.ascontiguousarray(decode_rle(self.counts, *self.size))


class Hint(Section):
    """A user's prompt for one subject. Coordinates are in pixels of the full upright frame."""

    id: int | None = Field(None, ge=1, le=MAX_ID)
    frame: int | None = Field(None, ge=0)
    points: Points = ()
    not_points: Points = ()
    box: tuple[float, float, float, float] | None = None
    mask: Rle | None = None
    label: str | None = Field(
        None, min_length=1, max_length=MAX_LABEL_LENGTH, pattern=r"^[^\x00]*$"
    )
    remove: StrictBool = False
    automatic: StrictBool | None = None

    @model_validator(mode="after")
    def _validate_field_combination(self) -> Self:
        if self.box and min(self.box[2:]) <= 0:
            raise ValueError("a box is x, y, w, h, and needs a width and a height")
        if self.mask and (self.points or self.box):
            raise ValueError("give a mask, or points and a box, but not both")
        if (
            self.id is None
            and (self.not_points or self.label or self.remove)
            and not self.has_selection
        ):
            raise ValueError("it needs an id, or points, a box or a mask")
        if not (self.targets_subject or self.automatic is not None):
            raise ValueError("it needs points, a box or a mask")
        return self

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], error_prefix: str) -> Self:
        """Validate `fields`, or raise a `UsageError` whose message starts with `error_prefix`."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise UsageError(f"{error_prefix}: {format_validation_error(error)}.") from error

    @property
    def has_selection(self) -> bool:
        """Whether the hint identifies an object by itself, with points, a box or a mask."""
        return bool(self.points or self.box or self.mask)

    @property
    def targets_subject(self) -> bool:
        """Whether the hint applies to one subject, as opposed to only setting `automatic`."""
        return bool(self.has_selection or self.not_points or self.label or self.remove)

    @property
    def xyxy(self) -> BoxXYXY | None:
        return self.box and BoxXYXY.from_xywh(*self.box)

    def merge_previous(self, previous: Hint) -> Hint:
        """Return this hint merged with `previous`, an earlier hint with the same id and frame."""
        merged_points = {
            "points": (
                *(point for point in previous.points if point not in self.not_points),
                *self.points,
            ),
            "not_points": (
                *(point for point in previous.not_points if point not in self.points),
                *self.not_points,
            ),
        }
        updates = {name: points[-MAX_POINTS:] for name, points in merged_points.items()}
        updates |= {"box": self.box or previous.box, "mask": previous.mask}  # type: ignore[dict-item]
        return self.model_copy(update={} if self.mask else updates)

    def find_frame_error(
        self, width: int, height: int, roi: tuple[float, ...] | None = None
    ) -> str | None:
        """Return why the hint does not fit a `width` x `height` frame and its `roi`, or None."""
        frame_description = f"the frame, which is {width}x{height}"
        if self.mask and self.mask.size != (height, width):
            return "its mask is {1}x{0}, but the frame is {2}x{3}".format(
                *self.mask.size, width, height
            )
        if self.mask and not compute_rle_area(self.mask.counts, *self.mask.size):
            return "its mask is empty"
        x, y, w, h = np.multiply(roi or (0, 0, 1, 1), (width, height) * 2)
        region_description = f"the roi of {frame_description}" if roi else frame_description
        for point_x, point_y in (*self.points, *self.not_points):
            if not (x <= point_x < x + w and y <= point_y < y + h):
                return f"the point {point_x:g},{point_y:g} is outside {region_description}"
        if self.box:
            left, top, box_width, box_height = self.box
            # A detector's box may extend slightly beyond the frame. A box that was mistakenly
            # passed as (x1, y1, x2, y2) often extends far beyond it.
            width_fraction = max(min(left + box_width, x + w) - max(left, x), 0) / box_width
            height_fraction = max(min(top + box_height, y + h) - max(top, y), 0) / box_height
            if min(width_fraction, height_fraction) < 0.8:
                box_text = ",".join(f"{value:g}" for value in self.box)
                return f"the box {box_text} is not inside {region_description}. A box is x, y, w, h"
        return None


def has_automatic_subjects(hints: Iterable[Hint]) -> bool:
    """Return True if a video with `hints` retains its automatic subjects or text prompt matches."""
    hints = list(hints)
    return any(hint.automatic for hint in hints) or not hints
