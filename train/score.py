"""Evaluation of a model on the held-out data of a run, with the tracker that batch jobs use."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from uvos_stream.job.rows import iter_rows
from uvos_stream.labels.mask_file import VOID_ID, read_ids
from uvos_stream.metrics.objects import score_sequence
from uvos_stream.train.labelled_image import LabelledImage, read_instance_info
from uvos_stream.train.sequences import TrainSequence
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_source

MAX_STILLS = 40
MAX_VIDEOS = 8
MAX_FRAMES = 150
"""The maximum number of frames that are scored in each video, from its first held-out mask."""
LEAD_IN_FRAMES = 24


@dataclass(frozen=True)
class ValidationScore:
    """J&F scores from 0 to 100. `subject_jf` is None unless the masks have instance ids."""

    union_jf: float
    subject_jf: float | None
    mask_count: int

    def __str__(self) -> str:
        suffix = "" if self.subject_jf is None else f", and {self.subject_jf:.1f} by subject"
        return f"J&F {self.union_jf:.1f} on {self.mask_count} held-out masks{suffix}"


def score_model(model: str, val_sequences: Sequence[TrainSequence]) -> ValidationScore:
    """Segment `val_sequences` with `model`, a name or a path, and return its mean J&F scores."""
    stills = [sequence for sequence in val_sequences if sequence.is_still][:MAX_STILLS]
    videos = [sequence for sequence in val_sequences if not sequence.is_still][:MAX_VIDEOS]
    union_scores = []
    subject_scores = []
    mask_count = 0
    for sequence in stills + videos:
        first_frame = sequence.labelled_frames[0]
        scored_frames = [
            number for number in sequence.labelled_frames if number < first_frame + MAX_FRAMES
        ]
        times_s = index_video(find_source(sequence.source)).times_s
        start_s = times_s[max(first_frame - LEAD_IN_FRAMES, 0)]
        end_s = times_s[scored_frames[-1]] + 1e-4
        rows = iter_rows(
            sequence.source, model=model, start=max(float(start_s) - 1e-4, 0), end=float(end_s)
        )
        id_map_pairs = []
        has_instance_ids = True
        for row in (row for row in rows if row.frame in scored_frames):
            ids = read_ids(sequence.masks[row.frame])
            instances = read_instance_info(sequence.masks[row.frame])
            image = LabelledImage(ids, ids, instances)
            has_instance_ids &= not image.get_instance(1).is_merged
            merged_ids = image.merge_subjects().instance_ids
            id_map_pairs.append((row.id_map(), np.where(merged_ids == 1, ids, merged_ids)))
        union_pairs = [
            (np.sign(prediction), np.where(target == VOID_ID, target, target > 0))
            for prediction, target in id_map_pairs
        ]
        union_metrics = score_sequence(union_pairs, match_ids=False).metrics
        union_scores.append(
            union_metrics.get(
                "jf_mean", 100 * fmean(not prediction.any() for prediction, _ in id_map_pairs)
            )
        )
        if has_instance_ids:
            subject_scores += [
                object_score.metrics["jf_mean"]
                for object_score in score_sequence(id_map_pairs).objects.values()
            ]
        mask_count += len(id_map_pairs)
    return ValidationScore(
        fmean(union_scores), fmean(subject_scores) if subject_scores else None, mask_count
    )
