from itertools import cycle

import numpy as np
import pytest

from uvos_stream.live.limits import LimitSettings
from uvos_stream.live.server.backlog import MAX_FRAMES, Backlog

TIMEOUT_S = LimitSettings().backlog_s


def simulate_backlog(arrivals, processing_times_s):
    """Simulate one worker on `arrivals`, and return the delay by frame and the dropped frames."""
    backlog = Backlog(TIMEOUT_S)
    future_arrivals = list(enumerate(arrivals))
    processing_times_s = cycle(processing_times_s)
    now = 0
    delays = {}
    dropped_frames = []
    while future_arrivals or backlog:
        if not backlog and now < future_arrivals[0][1]:
            backlog.mark_drained()
            now = future_arrivals[0][1]
        while future_arrivals and future_arrivals[0][1] <= now:
            dropped_frames += backlog.put_frame(*future_arrivals.pop(0))
            assert len(backlog) <= MAX_FRAMES
        frame, stale_frames = backlog.pop_frame(now)
        dropped_frames += stale_frames
        delays[frame] = now - arrivals[frame]
        now += next(processing_times_s)
    return delays, dropped_frames


def test_backlog_drops_nothing_when_average_throughput_suffices():
    _, dropped_frames = simulate_backlog(np.arange(500) / 24, [0.13] + [0.02] * 5)
    assert dropped_frames == []


@pytest.mark.parametrize("processing_time_s", [0.07, 0.4])
def test_overloaded_backlog_returns_newest_frame(processing_time_s):
    delays, _ = simulate_backlog(np.arange(500) / 30, [processing_time_s])
    assert max(list(delays.values())[10:-1]) <= 1 / 30 + 1e-9


def test_single_stall_drops_only_delayed_frames():
    _, dropped_frames = simulate_backlog(
        np.arange(200) / 24, [1.0] + [0.02, 0.02, 0.02, 0.02, 0.02, 0.13] * 50
    )
    assert dropped_frames
    assert max(dropped_frames) < 24


@pytest.mark.parametrize("seed", range(20))
def test_every_frame_is_served_or_dropped_and_only_newest_exceeds_timeout(seed):
    rng = np.random.default_rng(seed)
    arrivals = rng.exponential(rng.choice([0.002, 0.03, 0.2]), 300).cumsum()
    delays, dropped_frames = simulate_backlog(arrivals, rng.exponential(0.05, 50))
    assert sorted([*delays, *dropped_frames]) == list(range(300))
    assert list(delays) == sorted(delays)
    assert 299 in delays
    for frame, delay_s in delays.items():
        assert (
            delay_s <= TIMEOUT_S or frame == 299 or arrivals[frame + 1] > arrivals[frame] + delay_s
        )
