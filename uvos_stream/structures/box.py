"""Axis-aligned boxes in pixel coordinates."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray


class BoxXYXY(NamedTuple):
    """A box with integer edges, of which `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def from_image(cls, image: NDArray[np.generic]) -> Self:
        """Return the box that covers `image`, an array of shape (H, W, ...)."""
        return cls(0, 0, image.shape[1], image.shape[0])

    @classmethod
    def from_xywh(cls, x: float, y: float, w: float, h: float) -> Self:
        return cls(round(x), round(y), round(x + w), round(y + h))

    @classmethod
    def from_mask(cls, mask: NDArray[np.bool_]) -> Self | None:
        """Return the bounding box of `mask`, of shape (H, W), or None if `mask` is empty."""
        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
        return cls(x, y, x + width, y + height) if width else None

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def crop_image[T: np.generic](self, image: NDArray[T]) -> NDArray[T]:
        """Return the slice of `image`, of shape (H, W, ...), inside this box, without copying."""
        return image[self.top : self.bottom, self.left : self.right]

    def expand_edges(self, left: float, top: float, right: float, bottom: float) -> BoxXYXY:
        """Return this box padded by `left`, `top`, `right` and `bottom` pixels."""
        return _round_edges(
            self.left - left, self.top - top, self.right + right, self.bottom + bottom
        )

    def shift_edges(self, dx: float, dy: float) -> BoxXYXY:
        return self.expand_edges(-dx, -dy, dx, dy)

    def clamp_edges(self, bounds: BoxXYXY) -> BoxXYXY:
        """Return this box clamped to `bounds`, with a minimum size of one pixel."""
        left = min(max(self.left, bounds.left), bounds.right - 1)
        top = min(max(self.top, bounds.top), bounds.bottom - 1)
        right = max(min(self.right, bounds.right), left + 1)
        return BoxXYXY(left, top, right, max(min(self.bottom, bounds.bottom), top + 1))

    def compute_union(self, other: BoxXYXY) -> BoxXYXY:
        """Return the smallest box that contains this box and `other`."""
        return BoxXYXY(
            *map(min, self[:2], other[:2], strict=True),
            *map(max, self[2:], other[2:], strict=False),
        )

    def has_overlap(self, other: BoxXYXY) -> bool:
        has_x_overlap = self.left < other.right and other.left < self.right
        return has_x_overlap and self.top < other.bottom and other.top < self.bottom

    def interpolate_edges(self, other: BoxXYXY, fraction: float) -> BoxXYXY:
        """Return the linear interpolation from this box to `other` at `fraction`, in [0, 1]."""
        return _round_edges(
            *(start + fraction * (end - start) for start, end in zip(self, other, strict=True))
        )

    def rescale_edges(self, source: BoxXYXY, target: BoxXYXY) -> BoxXYXY:
        """Return this box mapped from `source` to `target` coordinates, clamped to `target`."""
        scale_x, scale_y = target.width / source.width, target.height / source.height
        return _round_edges(
            target.left + (self.left - source.left) * scale_x,
            target.top + (self.top - source.top) * scale_y,
            target.left + (self.right - source.left) * scale_x,
            target.top + (self.bottom - source.top) * scale_y,
        ).clamp_edges(target)

    def to_normalised_xyxy(self, bounds: BoxXYXY) -> NDArray[np.float32]:
        """Return the edges as an array of shape (4,), normalised so that `bounds` spans [0, 1]."""
        origin = np.tile(bounds[:2], 2)
        size = np.tile((bounds.width, bounds.height), 2)
        return ((np.array(self) - origin) / size).astype(np.float32)


def group_boxes(
    boxes: Sequence[BoxXYXY], should_merge: Callable[[BoxXYXY, BoxXYXY], bool]
) -> list[list[int]]:
    """Cluster `boxes`, and return the list of indices of each group.

    Groups are merged until `should_merge` is False for the bounding boxes of every pair of groups.

    >>> boxes = [BoxXYXY(0, 0, 4, 4), BoxXYXY(8, 0, 9, 4), BoxXYXY(3, 3, 5, 5)]
    >>> group_boxes(boxes, BoxXYXY.has_overlap)
    [[0, 2], [1]]
    """
    bounds = list(boxes)
    groups = [[index] for index in range(len(boxes))]
    while True:
        pairs = combinations(range(len(bounds)), 2)
        pair = next(((i, j) for i, j in pairs if should_merge(bounds[i], bounds[j])), None)
        if not pair:
            return groups
        bounds[pair[0]] = bounds[pair[0]].compute_union(bounds.pop(pair[1]))
        groups[pair[0]] += groups.pop(pair[1])


def _round_edges(*edges: float) -> BoxXYXY:
    return BoxXYXY(*map(round, edges))
