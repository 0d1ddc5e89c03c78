"""Find: the things in one wide look, from what its patches say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from uvos_stream.looks.prediction import sigmoid
from uvos_stream.structures import (
    FloatArray,
    Mask,
    PatchPredictions,
    compute_overlap_ratio,
    dilate_mask,
    resize_image,
)

MIN_SEED = 0.3
MIN_CELLS = 2
MAX_THINGS = 96
MAX_WORN = 0.06
MIN_VOTERS, MIN_VOTES = 4, 0.15
SEPARATION, MIN_GAP = 14, 0.9
"""Two clusters of centres are two things if the square of their distance is so many times their
variance, and that distance so many times the radius of the patches that vote for them."""

Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Detection:
    logits: FloatArray
    """(2h, 2w). The detections of a look do not overlap."""
    confidence: float
    by_centre: bool = False
    """Whether only its centre tells it from a neighbour, which is the weaker evidence."""
    animate: bool = False
    """Whether it is a person or an animal."""

    @cached_property
    def mask(self) -> Mask:
        return self.logits > 0


def find_things(
    patches: PatchPredictions,
    salience: FloatArray,
    on_overflow: Callable[[float], object] = lambda _: None,
) -> list[Detection]:
    """The surest first. Patches that put each other in their masks lie on one thing, and vote.

    `salience` (h, w) has seen motion, and gives a hint where a thing is too small to know.
    `on_overflow` is called with the confidence of each candidate past `MAX_THINGS`.
    """
    size, (depth, *grid) = salience.shape[::-1], patches.embedding.shape
    thing, quality = sigmoid(patches.scores[:, :2]).T
    thing = np.maximum(thing, salience.ravel())
    seeds = np.flatnonzero(thing > MIN_SEED)
    embedding, kernels = patches.embedding.reshape(depth, -1), patches.kernels[seeds]
    rows, columns = np.divmod(seeds, size[0])
    # A patch lies in a mask if any of its four cells does.
    cells = 2 * rows * grid[1] + 2 * columns + np.array([[0], [1], [grid[1]], [grid[1] + 1]])
    holds = np.max([kernels @ embedding[:, corner] for corner in cells], 0) > 0
    mutual, weight = holds & holds.T, (thing * quality)[seeds]
    consensus = (mutual.sum(1) + 0.5) / ((holds | holds.T).sum(1) + 0.5)
    rank = weight * consensus * (1 + sigmoid(patches.centre_logits).ravel()[seeds])
    places, centres = np.column_stack([columns, rows]), patches.centres[seeds] * size

    def vote(voters: Indices, by_centre: bool = False) -> Detection:
        votes = weight[voters] ** 2 / np.sum(weight[voters] ** 2)
        logits = (votes @ kernels[voters] @ embedding).reshape(grid)
        return Detection(logits, float(votes @ weight[voters]), by_centre)

    free, taken = np.ones(len(seeds), bool), np.zeros(grid, bool)
    found: list[tuple[Detection, list[Detection]]] = []
    for seed in np.argsort(-rank, kind="stable"):
        if not free[seed]:
            continue
        if len(found) >= MAX_THINGS:
            on_overflow(float(weight[seed]))
            continue
        voters = np.union1d(np.flatnonzero(mutual[seed] & free), [seed])
        mask = (whole := vote(voters)).mask
        covered = resize_image(mask.astype(np.float32), size).ravel()[seeds] >= 0.6
        if np.count_nonzero(mask & ~taken) >= max(MIN_CELLS, 0.5 * np.count_nonzero(mask)):
            inside = np.union1d(voters, np.flatnonzero(covered & free))
            parts = list(_by_centre(inside, centres, places, weight))
            found.append((whole, [vote(part, True) for part in parts] if len(parts) > 1 else []))
            taken, free = taken | mask, free & ~covered
        free[voters] = False
    wholes, things = _exclusive([whole for whole, _ in found]), list[Detection]()
    for (whole, pieces), own in zip(found, wholes, strict=True):
        others = [one for one in wholes if one is not own]
        things += pieces if pieces and not _occluded(_exclusive(pieces), others) else [whole]
    animate = resize_image(
        sigmoid(patches.scores[:, 2]).reshape(salience.shape), (grid[1], grid[0])
    )
    return _with_what_is_worn(
        [
            replace(one, animate=bool(animate[one.mask].mean() > 0.5))
            for one in _exclusive(things)
            if one.mask.sum() >= MIN_CELLS
        ]
    )


def affinity(patches: PatchPredictions, one: Mask, other: Mask) -> float:
    """How much of each of two masks the patches of the other take for their own thing, at least."""
    size, claims = (one.shape[1] // 2, one.shape[0] // 2), []
    for own, claimed in ((one, other), (other, one)):
        votes = resize_image(own.astype(np.float32), size).ravel() ** 2
        kernel = votes @ patches.kernels / votes.sum()
        claims.append(float(sigmoid(kernel @ patches.embedding[:, claimed]).mean()))
    return min(claims)


def _exclusive(things: list[Detection]) -> list[Detection]:
    shares = exclusive([one.logits for one in things])
    return [replace(one, logits=logits) for logits, one in zip(shares, things, strict=True)]


def _occluded(parts: list[Detection], others: list[Detection]) -> bool:
    """Whether two parts are only parted by a thing before them, as a bicycle is by its rider."""
    if len(parts) != 2 or not all(part.mask.any() for part in parts):
        return False
    first, second = (np.argwhere(part.mask).mean(0) for part in parts)
    rows, columns = np.linspace(first, second, 9).round().astype(int).T
    return any(one.mask[rows, columns].sum() >= 2 for one in others)


def _with_what_is_worn(things: list[Detection]) -> list[Detection]:
    """A small thing that a person or an animal surrounds, such as a badge, is a part of them."""
    kept: list[Detection] = []
    for thing in sorted(things, key=lambda one: -one.mask.sum()):
        ring = dilate_mask(thing.mask) & ~thing.mask
        for n, host in enumerate(kept):
            small = thing.mask.sum() < MAX_WORN * host.mask.sum()
            if small and compute_overlap_ratio(ring, host.mask) > 0.75 and host.animate:
                kept[n] = replace(host, logits=np.maximum(host.logits, thing.logits))
                break
        else:
            kept.append(thing)
    return sorted(kept, key=lambda one: -one.confidence)


def _by_centre(
    voters: Indices, centres: FloatArray, places: NDArray[np.intp], weight: FloatArray
) -> Iterator[Indices]:
    """Things of one kind that touch get one mask, but their patches point to two centres."""
    points, votes = centres[voters], weight[voters] ** 2
    if len(voters) >= 2 * MIN_VOTERS:
        spread = points - np.average(points, 0, votes)
        side = spread @ np.linalg.eigh(spread.T * votes @ spread)[1][:, -1] > 0
        for _ in range(4):  # 2-means
            if side.all() or not side.any():
                break
            means = np.array([np.average(points[half], 0, votes[half]) for half in (~side, side)])
            distances = np.square(points[:, None] - means).sum(2)
            side = distances[:, 1] < distances[:, 0]
        else:
            gap = np.square(means[1] - means[0]).sum()
            distinct = gap > SEPARATION * np.median(distances.min(1)) / 0.7
            apart = gap > MIN_GAP**2 * places[voters].var(0).sum()
            least = min((side, ~side), key=lambda half: votes[half].sum())
            weighty = least.sum() >= MIN_VOTERS and votes[least].sum() > MIN_VOTES * votes.sum()
            if distinct and apart and weighty:
                for half in (side, ~side):
                    yield from _by_centre(voters[half], centres, places, weight)
                return
    yield voters


def exclusive(layers: list[FloatArray]) -> list[FloatArray]:
    """The same logits, each below 0 wherever another's is higher."""
    if len(layers) < 2:
        return layers
    stack = np.stack(layers)
    lost = stack.argmax(0) != np.arange(len(stack))[:, None, None]
    return list(np.where(lost, np.minimum(stack, stack - stack.max(0) - 0.01), stack))
