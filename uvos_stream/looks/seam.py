"""Subjects as one block sees them in the frames that it shares with its neighbour."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from uvos_stream.structures.image import Mask
from uvos_stream.structures.rle import compute_rle_ious, decode_rle, encode_rle

MIN_IOU = 0.3
"""Under this mean IoU, over the positions at which both are seen, two subjects are not one."""

Rle = tuple[int, int, str]
"""A mask's height, width and COCO counts."""


@dataclass(frozen=True)
class Seam:
    """Small masks of the whole decoded frame, by subject's key and then by position.

    >>> seam = Seam.of({1: {0: np.eye(2, dtype=bool), 12: np.zeros((2, 2), bool)}, 2: {}})
    >>> seam.masks()[1][0].tolist(), list(seam.subjects), list(seam.subjects[1])
    ([[True, False], [False, True]], [1], [0])
    """

    subjects: dict[int, dict[int, Rle]] = field(default_factory=dict)

    @classmethod
    def of(cls, masks: Mapping[int, Mapping[int, Mask]]) -> Self:
        """Empty masks are left out, and so are subjects that have no other."""
        subjects = {
            int(key): {int(n): _encode(mask) for n, mask in sorted(seen.items()) if mask.any()}
            for key, seen in sorted(masks.items())
        }
        return cls({key: seen for key, seen in subjects.items() if seen})

    def masks(self) -> dict[int, dict[int, Mask]]:
        """The inverse of `of`."""
        return {
            key: {n: np.ascontiguousarray(decode_rle(rle[2], *rle[:2])) for n, rle in seen.items()}
            for key, seen in self.subjects.items()
        }


@dataclass(frozen=True, slots=True)
class Survey:
    """What a block's wide looks show. It is known long before the block's estimates are."""

    block: range
    opening: Seam
    closing: Seam
    left_out: bool
    speculative: bool
    """Whether the block was tracked without its handover."""


def match(closing: Seam, opening: Seam) -> dict[int, int]:
    """For each key of `opening` that has a partner in `closing`, that partner's key.

    Pairs are taken one to one, those with the most IoU summed over positions first.
    """
    pairs = []
    for old, before in closing.subjects.items():
        for new, after in opening.subjects.items():
            # One side may have found the thing later, which is no evidence against the pair.
            ious = [_iou(before[n], after[n]) for n in sorted(before.keys() & after.keys())]
            if ious and sum(ious) >= MIN_IOU * len(ious):
                pairs.append((-sum(ious), old, new))
    partners: dict[int, int] = {}
    for _, old, new in sorted(pairs):
        if new not in partners and old not in partners.values():
            partners[new] = old
    return partners


def covers(closing: Seam, opening: Seam) -> bool:
    """Whether every subject of `closing` has a partner in `opening`."""
    return len(match(closing, opening)) == len(closing.subjects)


def _encode(mask: Mask) -> Rle:
    return mask.shape[0], mask.shape[1], encode_rle(mask)


def _iou(one: Rle, other: Rle) -> float:
    if one[:2] != other[:2]:
        return 0.0
    return float(compute_rle_ious([one[2]], [other[2]], *one[:2])[0, 0])
