from concurrent.futures import Executor, Future
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest

from tests.clips import read_first_frames
from tests.trackers import (
    InMemoryReader,
    create_passing_subject_frames,
    load_cockatoo_frames,
    load_tracker_components,
    match_ground_truth,
    run_batch_tracker,
    run_live_tracker,
)
from uvos_stream.crf.postprocess import to_row
from uvos_stream.looks import look_costs
from uvos_stream.looks.live_tracker import LiveTracker
from uvos_stream.structures import compute_iou

VIEW_SETTINGS = {"looks.close_patches": 240, "looks.wide_patches": 240}


def compute_row_ious(rows, reference_rows):
    return [
        compute_iou(row.mask(), reference_row.mask())
        for row, reference_row in zip(rows, reference_rows, strict=True)
    ]


@pytest.mark.parametrize("overrides", [{}, {"model": "manet"}, {"preset": "fast"}], ids=str)
def test_live_masks_approximate_batch_masks(overrides):
    reader = InMemoryReader(load_cockatoo_frames()[:10])
    live_rows = run_live_tracker(reader, VIEW_SETTINGS | overrides)[0]
    batch_rows = run_batch_tracker(reader, VIEW_SETTINGS | overrides)[0]
    assert all(row.area for row in live_rows)
    assert np.mean(compute_row_ious(live_rows, batch_rows)) > 0.8


def test_cut_resets_tracker_state():
    frames = load_cockatoo_frames()
    first_rows, _ = run_live_tracker(InMemoryReader(frames[:4] + frames[50:55], cuts=[4]), {})
    second_rows, _ = run_live_tracker(InMemoryReader(frames[80:84] + frames[50:55], cuts=[4]), {})
    assert [row.rle for row in first_rows[4:]] == [row.rle for row in second_rows[4:]]
    assert first_rows[3].subjects[0].id != first_rows[4].subjects[0].id


def test_static_stream_runs_inference_once_per_second():
    rows, runtime = run_live_tracker(InMemoryReader([load_cockatoo_frames()[0]] * 48), {})
    assert all(row.area for row in rows)
    assert 2 <= runtime.encode_counts.total() <= 8


def test_empty_static_stream_backs_off_inference_and_detects_new_subject_immediately():
    images = create_passing_subject_frames(100, range(96, 100))
    rows, runtime = run_live_tracker(InMemoryReader(images[:96], frame_rate=4))
    assert runtime.encode_counts.total() <= 9
    rows, _ = run_live_tracker(InMemoryReader(images, frame_rate=4))
    assert [bool(row.area) for row in rows[95:]] == [False, True, True, True, True]


class DelayedExecutor(Executor):
    """An executor whose tasks start after `queue_frames` frames and run for `run_frames` frames."""

    def __init__(self, queue_frames, run_frames):
        self.queue_frames = queue_frames
        self.run_frames = run_frames
        self.frame_index = 0
        self.callbacks_by_frame = {}

    def submit(self, function):
        future = Future()
        results = []

        def finish_task(timeout=None):
            if not future.done():
                future.set_result(results[0])
            return results[0]

        def start_task():
            if future.set_running_or_notify_cancel():
                results.append(function())
                self.callbacks_by_frame.setdefault(self.frame_index + self.run_frames, []).append(
                    finish_task
                )

        future.result = finish_task
        self.callbacks_by_frame.setdefault(self.frame_index + self.queue_frames, []).append(
            start_task
        )
        return future

    def advance_frame(self):
        while callbacks := self.callbacks_by_frame.pop(self.frame_index, None):
            for callback in callbacks:
                callback()
        self.frame_index += 1


@pytest.fixture
def real_time_runner(monkeypatch):
    """A function that runs a live tracker with a background `executor` and a mock clock."""

    def run_tracker(reader, executor, inference_s):
        monkeypatch.setattr(look_costs, "time", Mock(monotonic=count(0, inference_s).__next__))
        runtime, model, settings = load_tracker_components(VIEW_SETTINGS)
        tracker = LiveTracker(runtime, model, settings)
        rows = []
        for frame in reader.frames:
            rows.append(to_row(tracker.step(frame, executor), "video", settings.crf))
            executor.advance_frame()
        return rows, runtime

    return run_tracker


@pytest.mark.parametrize("delays", [(0, 3), (3, 2)], ids=str)
def test_subject_ids_are_stable_during_background_inference(
    delays, real_time_runner, two_subject_scene
):
    rows, runtime = real_time_runner(
        InMemoryReader(two_subject_scene[0]), DelayedExecutor(*delays), 0.3
    )
    first_matches, *later_matches = (
        match_ground_truth(*pair) for pair in zip(rows, two_subject_scene[1], strict=True)
    )
    assert sorted(first_matches.values()) == [1, 2]
    assert later_matches == [first_matches] * 15
    assert 3 < runtime.encode_counts.total() < 16


def test_fast_inference_runs_synchronously_within_time_budget(real_time_runner):
    reader = InMemoryReader(load_cockatoo_frames()[:12])
    executor = DelayedExecutor(1000, 0)
    expected_rows, baseline_runtime = run_live_tracker(reader, VIEW_SETTINGS)
    assert real_time_runner(reader, executor, 0.01)[0] == expected_rows
    rows, runtime = real_time_runner(reader, executor, 0.07)
    assert not executor.callbacks_by_frame
    assert 4 <= runtime.encode_counts.total() < baseline_runtime.encode_counts.total() / 2
    assert all(iou > 0.8 for iou in compute_row_ious(rows, expected_rows))


def test_fast_motion_triggers_inference_instead_of_propagation(real_time_runner, davis_directory):
    reader = InMemoryReader(
        read_first_frames(davis_directory / "train/dog-agility.mp4", 12, 240, 426)
    )
    rows = real_time_runner(reader, DelayedExecutor(0, 8), 0.3)[0]
    expected_rows = run_live_tracker(reader, VIEW_SETTINGS)[0]
    assert np.mean(compute_row_ious(rows, expected_rows)) > 0.75
    assert all(row.area for row in expected_rows)


def test_cut_discards_pending_background_inference(real_time_runner):
    frames = load_cockatoo_frames()
    executor = DelayedExecutor(0, 3)
    rows, _ = real_time_runner(InMemoryReader(frames[:3] + frames[50:56], cuts=[3]), executor, 0.3)
    ids_before_cut, *ids_after_cut = ([subject.id for subject in row.subjects] for row in rows[2:])
    assert ids_after_cut == [ids_after_cut[0]] * 6
    assert ids_after_cut[0] not in ([], ids_before_cut)


@pytest.mark.parametrize("queue_frames", [0, 1000])
def test_tracker_blocks_on_inference_when_keyframe_is_stale(queue_frames, real_time_runner):
    rows, runtime = real_time_runner(
        InMemoryReader(load_cockatoo_frames()[:96:6], frame_rate=4),
        DelayedExecutor(queue_frames, 1000),
        0.3,
    )
    assert all(row.area for row in rows)
    assert runtime.encode_counts.total() >= 3
