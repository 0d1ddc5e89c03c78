import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.clips import iter_numbered_frames, write_video
from uvos_stream.actors.memory_check import check_worker_fits
from uvos_stream.errors import UsageError
from uvos_stream.job.memory_estimate import MB, MemoryEstimator, VideoShape, count_buffered_frames
from uvos_stream.job.settings import JobSettings
from uvos_stream.looks import batch_tracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.models.file import find_model
from uvos_stream.settings import PRESETS
from uvos_stream.structures import Frame, FrameInfo
from uvos_stream.video.inputs import find_inputs

MODEL = find_model("rgbl")
FULL_HD = VideoShape(1080, 1920, 30, 360)


def create_estimator(device="cpu", **settings):
    return MemoryEstimator(MODEL, JobSettings.from_options(None, settings), device)


class BlankReader:
    def __init__(self, shape):
        self.shape = shape

    def __len__(self):
        return self.shape.frame_count

    def iter_frames(self, start, stop):
        for position in range(start, stop):
            info = FrameInfo(position, position, 0, 0, 1, 1, self.shape.is_every_frame_a_shot)
            yield Frame(info, np.zeros((1, 1, 3), np.uint8))


@pytest.mark.parametrize("seed", range(40))
def test_count_buffered_frames_matches_tracker_peak(seed, monkeypatch):
    rng = random.Random(seed)
    frame_rate = rng.choice([0.5, 4, 12, 24, 29.97, 60, 240])
    shape = VideoShape(1, 1, frame_rate, rng.randint(1, 1500), is_every_frame_a_shot=seed % 5 == 0)
    schedule = LookSchedule(
        MODEL, JobSettings.from_options(None, {}, preset=rng.choice(PRESETS)), frame_rate
    )
    block_tracker = SimpleNamespace(
        estimates=lambda: iter(()), opening=None, closing=None, left_out=False
    )
    monkeypatch.setattr(batch_tracker, "BlockTracker", lambda *_: block_tracker)
    frame_count = shape.frame_count
    tracker = batch_tracker.BatchTracker(None, schedule, 0, frame_count, frame_count)
    peak_count = 0
    for frame in schedule.read(BlankReader(shape), 0, frame_count):
        peak_count = max(peak_count, len(tracker.frames) + 1)
        tracker.push([frame])
    assert peak_count <= count_buffered_frames(schedule, shape)[0] <= peak_count + 1


@pytest.mark.parametrize(
    ("settings", "shape", "measured_mb"),
    [
        ({"preset": "best"}, FULL_HD, 3062),
        ({}, VideoShape(1080, 1920, 30, 460), 1205),
        ({"find": "person"}, VideoShape(1080, 1920, 30, 30), 849),
        ({"find": "person"}, VideoShape(2160, 3840, 30, 60, has_hints=True), 1817),
        ({}, VideoShape(360, 640, 24, 5), 445),
    ],
)
def test_estimate_exceeds_measured_peak_by_at_most_40_percent(settings, shape, measured_mb):
    """Compare the estimate with `measured_mb`, which is taken from docs/benchmarks.md."""
    estimator = create_estimator(**settings)
    estimated_bytes = estimator.estimate_worker_bytes(estimator.estimate_span_bytes(shape))
    assert measured_mb <= estimated_bytes / MB <= 1.4 * measured_mb


@pytest.mark.parametrize(
    ("device", "limit_mb", "expected"),
    [
        ("cpu", 2500, "use --set decode.side=720, which needs"),
        ("cpu", 1800, "use --set decode.side=540, which needs"),
        ("cuda", 2000, "use --set device=cpu --set decode.side=540, which needs"),
        ("cpu", 500, "a lower decode.side would not be enough"),
    ],
)
def test_describe_shortage_suggests_largest_setting_that_fits(device, limit_mb, expected):
    estimator = create_estimator(device, preset="best")
    assert expected in estimator.describe_shortage(FULL_HD, limit_mb * MB, "this machine")


def test_geometric_shape_growth_bounds_restart_count():
    shape = VideoShape(100, 100, 24, 1000)
    restart_count = 0
    for side in range(100, 1100):
        if side * side > shape.pixel_count:
            shape = shape.grow_to_size(side, side)
            restart_count += 1
        assert shape.pixel_count >= side * side
    assert restart_count < 25


def test_check_worker_fits_rejects_8k_video_with_4k_memory_limit(tmp_path, monkeypatch):
    clip_path = write_video(tmp_path / "a.mp4", iter_numbered_frames(2))
    estimator = create_estimator(**{"decode.side": 4320})
    span_bytes = estimator.estimate_span_bytes(VideoShape(2160, 4096, 60, 1000))
    limit_bytes = estimator.estimate_worker_bytes(span_bytes)
    check_worker_fits(estimator, find_inputs([clip_path]), limit_bytes, "this machine")
    monkeypatch.setattr(VideoShape, "from_index", lambda *_: VideoShape(4320, 7680, 30, 1000))
    with pytest.raises(UsageError, match="7680x4320"):
        check_worker_fits(estimator, find_inputs([clip_path]), limit_bytes, "this machine")
