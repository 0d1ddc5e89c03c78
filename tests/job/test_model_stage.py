"""Tests that late overlap masks give the same result as overlap masks known from the start."""

import numpy as np
import pytest

from tests.trackers import InMemoryReader, load_cockatoo_frames, load_tracker_components
from uvos_stream.job.crf_stage import refine_estimates
from uvos_stream.job.decode_stage import Chunk
from uvos_stream.job.model_stage import SpanTracker
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.seam import Seam

START_POSITION = 48
FRAME_COUNT = 72


def create_span_tracker(overlap_masks):
    runtime, model, settings = load_tracker_components(
        {"looks.per_second": 1, "looks.wide_per_second": 1}
    )
    reader = InMemoryReader(load_cockatoo_frames()[:FRAME_COUNT], frame_rate=8)
    schedule = LookSchedule(model, settings, reader.frame_rate)
    chunks = iter([Chunk(list(schedule.read(reader, START_POSITION, FRAME_COUNT)), True, None)])
    tracker = BatchTracker(
        runtime, schedule, START_POSITION, FRAME_COUNT, FRAME_COUNT, handover=overlap_masks
    )
    return SpanTracker(tracker, chunks), runtime, settings


@pytest.mark.parametrize("has_missed_subject", [False, True])
def test_late_overlap_masks_give_same_rows_without_reencoding_views(has_missed_subject):
    late_tracker, late_runtime, settings = create_span_tracker(None)
    masks = late_tracker.keyframe_pass.opening.masks()
    masks_by_position = next(iter(masks.values()))
    if has_missed_subject:
        corner_mask = np.zeros_like(next(iter(masks_by_position.values())))
        corner_mask[:30, :30] = True
        masks[99] = dict.fromkeys(masks_by_position, corner_mask)
    overlap_masks = Seam.of(masks)
    speculative_pass = late_tracker.keyframe_pass
    late_tracker.set_overlap_masks(overlap_masks)
    reference_tracker, runtime, _ = create_span_tracker(overlap_masks)

    assert late_tracker.keyframe_pass == reference_tracker.keyframe_pass
    assert (late_tracker.keyframe_pass.opening != speculative_pass.opening) == has_missed_subject
    rows = [
        refine_estimates(
            [estimate for _, estimates in tracker.iter_estimates() for estimate in estimates],
            "a",
            settings.crf,
        )
        for tracker in (late_tracker, reference_tracker)
    ]
    assert len(rows[0]) == FRAME_COUNT - START_POSITION
    assert rows[0].equals(rows[1])
    assert late_runtime.encode_counts == runtime.encode_counts
