import pytest

from uvos_stream.live.server.clock import FrameClock


def test_model_time_is_independent_of_server_load():
    fast_clock = FrameClock()
    slow_clock = FrameClock()
    for frame in range(25):
        fast_times = fast_clock.advance_time(frame * 0.01, idle_s=0.002, sender_time_s=None)
        slow_times = slow_clock.advance_time(frame * 0.5, idle_s=0.03, sender_time_s=None)
    assert fast_times == pytest.approx((0.24, 1))
    assert slow_times == pytest.approx((12, 1))


def test_model_time_includes_sender_pauses():
    clock = FrameClock()
    assert [clock.advance_time(arrival_s, 2, None)[1] for arrival_s in (0, 2, 4)] == [0, 2, 4]


def test_time_stays_monotonic_when_sender_clock_resets():
    clock = FrameClock()
    times = [
        clock.advance_time(arrival_s, 0, sender_time_s)[0]
        for arrival_s, sender_time_s in enumerate([7, 7.5, 0, 0.25, None, 9])
    ]
    assert times == [0, 0.5, 1.5, 1.75, 2.75, 3.75]
