"""The segmentation result of a clip, and the metrics that several benchmarks compute from it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

import numpy as np

from benchmarks.subjects.clips import Clip
from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.masks.row import MaskRow
from uvos_stream.metrics.frame import compute_boundary_f
from uvos_stream.metrics.objects import score_sequence
from uvos_stream.structures import compute_iou

MIN_MATCH_IOU = 0.5
MIN_VISIBLE_AREA_RATIO = 1 / 3
"""A subject below this fraction of its median area counts as entering, leaving or occluded."""


@dataclass(frozen=True)
class Check:
    """The outcome of one benchmark check. `has_passed` is None if the value has no target."""

    name: str
    measurement: str
    has_passed: bool | None

    def __str__(self):
        status = "    " if self.has_passed is None else "pass" if self.has_passed else "FAIL"
        return f"{status}  {self.name}: {self.measurement}"


def check_minimum(name, value, target):
    """Return a `Check` that passes if `value` is at least `target`."""
    return Check(name, f"{value:.1f} (target {target})", bool(value >= target))


@dataclass(eq=False)
class ClipResult:
    clip: Clip
    rows: list[MaskRow]
    cpu_s: float

    def iter_labelled_rows(self):
        """Yield each row that has ground truth, with its ground-truth id map (H, W)."""
        ground_truth = self.clip.ground_truth
        return (
            (row, ground_truth[row.frame]) for row in self.rows if row.frame in ground_truth.paths
        )

    @cached_property
    def subject_ids(self):
        return sorted({subject.id for row in self.rows for subject in row.subjects})

    @cached_property
    def union_scores(self):
        """J and F of the union of the subjects, from 0 to 100, by labelled frame number."""
        scores = {}
        for row, id_map in self.iter_labelled_rows():
            masks = np.ascontiguousarray(row.mask()), id_map > 0, id_map != VOID_ID
            scores[row.frame] = 100 * compute_iou(*masks), 100 * compute_boundary_f(*masks)
        return scores

    @property
    def mean_j(self):
        return fmean(j for j, _ in self.union_scores.values())

    @property
    def mean_jf(self):
        """The mean J&F of the union, excluding the first and last frames as DAVIS 2016 does."""
        excluded_frames = self.rows[0].frame, self.rows[-1].frame
        return fmean(
            fmean(scores)
            for frame, scores in self.union_scores.items()
            if frame not in excluded_frames
        )

    @cached_property
    def sequence_score(self):
        """The per-object scores under the DAVIS 2017 unsupervised protocol."""
        return score_sequence((row.id_map(), id_map) for row, id_map in self.iter_labelled_rows())

    @property
    def object_jf_scores(self):
        return [score.metrics["jf_mean"] for score in self.sequence_score.objects.values()]

    @cached_property
    def matched_ids(self):
        """By ground-truth id, the matching predicted id or 0 in each frame where it is visible."""
        observations = defaultdict(list)
        for row, id_map in self.iter_labelled_rows():
            masks = {subject.id: np.ascontiguousarray(subject.mask()) for subject in row.subjects}
            for gt_id in sorted(set(np.unique(id_map).tolist()) - {0, VOID_ID}):
                gt_mask = id_map == gt_id
                valid_mask = id_map != VOID_ID
                candidates = [
                    (compute_iou(mask, gt_mask, valid_mask), subject_id)
                    for subject_id, mask in masks.items()
                ]
                best_iou, best_id = max(candidates, default=(0, 0))
                observations[gt_id].append(
                    (gt_mask.sum(), best_id if best_iou >= MIN_MATCH_IOU else 0)
                )
        min_areas = {
            gt_id: MIN_VISIBLE_AREA_RATIO * median(area for area, _ in frames)
            for gt_id, frames in observations.items()
        }
        return {
            gt_id: [best_id for area, best_id in observations[gt_id] if area >= min_areas[gt_id]]
            for gt_id in sorted(observations)
        }

    @property
    def recall_percent(self):
        """The percentage of visible ground-truth masks that a predicted mask matches."""
        return 100 * fmean(
            subject_id > 0 for frame_ids in self.matched_ids.values() for subject_id in frame_ids
        )

    @property
    def distinct_matched_ids(self):
        """For each ground-truth subject, its distinct predicted ids in order of first match."""
        return [list(dict.fromkeys(filter(None, ids))) for ids in self.matched_ids.values()]

    @property
    def has_stable_ids(self):
        """Whether each ground-truth subject has exactly one predicted id, which no other shares."""
        id_lists = self.distinct_matched_ids
        return all(len(ids) == 1 for ids in id_lists) and len({ids[0] for ids in id_lists}) == len(
            id_lists
        )

    def describe_tracks(self):
        """Return a line with J, the id count, and each ground-truth subject's ids and recall."""
        descriptions = (
            f"{'+'.join(map(str, ids)) or '-'}:{100 * fmean(map(bool, frame_ids)):.0f}%"
            for ids, frame_ids in zip(
                self.distinct_matched_ids, self.matched_ids.values(), strict=True
            )
        )
        return (
            f"J {self.mean_j:.1f}, {len(self.subject_ids)} ids; "
            f"by ground-truth subject: {' '.join(descriptions)}"
        )
