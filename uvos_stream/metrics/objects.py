"""The DAVIS 2017 metrics of one sequence: J and F for each ground-truth object, and id switches."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.metrics.davis import average_metrics, summarise_sequence
from uvos_stream.metrics.frame import BOUNDARY_TOLERANCE, compute_boundary_f
from uvos_stream.structures import BoxXYXY, Mask, compute_iou

IntegerIdMap = NDArray[np.integer]
MAX_PROPOSALS = 20
"""The maximum number of predicted ids per video in the unsupervised protocol."""


@dataclass(frozen=True)
class ObjectScore:
    """The scores of one ground-truth object."""

    predicted_id: int | None
    """The predicted id that is matched with the object, or None if its masks are all empty."""
    j_scores: list[float]
    """J in each frame, from 0 to 1."""
    f_scores: list[float]
    """F in each frame, from 0 to 1."""

    @property
    def metrics(self) -> dict[str, float]:
        """The percentages from `summarise_sequence`, such as `jf_mean` and `j_mean`."""
        return summarise_sequence(self.j_scores, self.f_scores)


@dataclass(frozen=True)
class SequenceScore:
    """The scores of one sequence. Data set metrics are means over objects, not over sequences."""

    objects: dict[int, ObjectScore]
    """The score of each object, by ground-truth id."""
    id_switches: int
    """The number of changes in the predicted id that covers an object with J above 0.5."""
    predicted_id_count: int
    """The number of distinct predicted ids, including those that were not scored."""

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric over `objects`. It is empty if there are no objects."""
        return average_metrics(score.metrics for score in self.objects.values())


@dataclass(frozen=True)
class _FrameScore:
    gt_ids: set[int]
    predicted_ids: set[int]
    pair_scores: dict[tuple[int, int], tuple[float, float]]
    """(J, F) by (ground-truth id, predicted id). Pairs too distant to score above 0 are omitted."""

    def get_scores(self, gt_id: int, predicted_id: int) -> tuple[float, float]:
        """Return (J, F) for `gt_id` and `predicted_id`. Two empty masks score 1."""
        are_both_empty = gt_id not in self.gt_ids and predicted_id not in self.predicted_ids
        return self.pair_scores.get(
            (gt_id, predicted_id), (1.0, 1.0) if are_both_empty else (0.0, 0.0)
        )


def score_sequence(
    maps: Iterable[tuple[IntegerIdMap, IntegerIdMap]],
    *,
    match_ids: bool = True,
    max_proposals: int | None = MAX_PROPOSALS,
) -> SequenceScore:
    """Score the predicted id maps of one sequence against its ground truth, as DAVIS 2017 does.

    Args:
        maps: A pair (predicted, ground truth) for each frame, both integer arrays of shape
            (height, width). 0 is background, and ground-truth pixels equal to `VOID_ID` (255) are
            ignored. The pairs are consumed one at a time, so `maps` may be a generator.
        match_ids: True for the unsupervised protocol, which matches predicted ids one to one with
            the ground-truth objects to maximise J&F. False for the semi-supervised protocol, which
            compares equal ids; the caller must then omit the first and last frame.
        max_proposals: The number of predicted ids that may be matched, from the lowest. None allows
            all. It is ignored unless `match_ids` is set.

    Returns:
        A `SequenceScore` with each ground-truth object's J and F, and the number of id switches.

    Example:
        >>> import numpy as np
        >>> from uvos_stream.metrics.objects import score_sequence
        >>> score = score_sequence([(np.array([[7, 0, 0]]), np.array([[1, 1, 0]]))])
        >>> score.objects[1].predicted_id, score.metrics["j_mean"]
        (7, 50.0)
    """
    frames = [_score_frame(prediction, ground_truth) for prediction, ground_truth in maps]
    gt_ids = sorted({gt_id for frame in frames for gt_id in frame.gt_ids})
    predicted_ids = sorted({id_ for frame in frames for id_ in frame.predicted_ids})
    if match_ids:
        assignment = _assign_proposals(frames, gt_ids, predicted_ids[:max_proposals])
    else:
        assignment = {gt_id: gt_id for gt_id in gt_ids}
    objects = {}
    for gt_id in gt_ids:
        j_scores, f_scores = zip(
            *(frame.get_scores(gt_id, assignment[gt_id]) for frame in frames), strict=True
        )
        predicted_id = assignment[gt_id] if assignment[gt_id] in predicted_ids else None
        objects[gt_id] = ObjectScore(predicted_id, list(j_scores), list(f_scores))
    return SequenceScore(objects, _count_id_switches(frames), len(predicted_ids))


def _score_frame(prediction: IntegerIdMap, ground_truth: IntegerIdMap) -> _FrameScore:
    """Return the pairwise scores of the objects in two id maps of shape (height, width)."""
    valid_mask = ground_truth != VOID_ID
    predicted_objects = _split_id_map(prediction * valid_mask)
    gt_objects = _split_id_map(ground_truth * valid_mask)
    max_gap = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*ground_truth.shape)) + 1
    pair_scores = {
        (gt_id, predicted_id): (compute_iou(mask, gt_mask), compute_boundary_f(mask, gt_mask))
        for gt_id, (gt_mask, gt_box) in gt_objects.items()
        for predicted_id, (mask, box) in predicted_objects.items()
        if _compute_box_gap(box, gt_box) <= max_gap
    }
    return _FrameScore(set(gt_objects), set(predicted_objects), pair_scores)


def _split_id_map(id_map: IntegerIdMap) -> dict[int, tuple[Mask, BoxXYXY]]:
    """Return the (height, width) mask and the bounding box of each positive id in `id_map`."""
    masks = {int(id_): np.ascontiguousarray(id_map == id_) for id_ in np.unique(id_map[id_map > 0])}
    return {id_: (mask, box) for id_, mask in masks.items() if (box := BoxXYXY.from_mask(mask))}


def _compute_box_gap(box_a: BoxXYXY, box_b: BoxXYXY) -> int:
    """Return the Chebyshev distance between `box_a` and `box_b`, negative if they overlap."""
    return max(
        box_a.left - box_b.right,
        box_b.left - box_a.right,
        box_a.top - box_b.bottom,
        box_b.top - box_a.bottom,
    )


def _assign_proposals(
    frames: Sequence[_FrameScore], gt_ids: list[int], proposals: list[int]
) -> dict[int, int]:
    """Return the one-to-one mapping from `gt_ids` to `proposals` that maximises the mean J&F."""
    # As in the official code, too few `proposals` are padded with empty masks, whose ids are <= 0.
    proposals = [*proposals, *range(0, len(proposals) - len(gt_ids), -1)]
    graph = nx.Graph()
    for gt_id, proposal in product(gt_ids, proposals):
        weight = fmean(sum(frame.get_scores(gt_id, proposal)) for frame in frames)
        graph.add_edge((0, gt_id), (1, proposal), weight=weight)
    matching = map(sorted, nx.max_weight_matching(graph, maxcardinality=True))
    return {gt_id: proposal for (_, gt_id), (_, proposal) in matching}


def _count_id_switches(frames: Sequence[_FrameScore]) -> int:
    """Return the number of id switches in `frames`, as the MOTS benchmark defines them.

    Masks do not overlap, so at most one predicted id has J above 0.5 with each object.
    """
    last_matches: dict[int, int] = {}
    switch_count = 0
    for frame in frames:
        for (gt_id, predicted_id), (iou, _) in frame.pair_scores.items():
            if iou > 0.5:
                switch_count += last_matches.get(gt_id, predicted_id) != predicted_id
                last_matches[gt_id] = predicted_id
    return switch_count
