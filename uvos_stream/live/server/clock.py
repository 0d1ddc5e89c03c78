"""Timestamps of live frames: the capture time, and the time that the tracker uses."""

import math

NOMINAL_INTERVAL_S = 1 / 24
MIN_PAUSE_S = 0.1


class FrameClock:
    """The clock of one stream, driven by the sender's timestamps or otherwise by arrival times.

    Arrival times would make masks depend on server load, because a sender that waits for each reply
    sends later when the server is busy. Without timestamps, the model time therefore advances by
    1/24 s per frame, unless the sender was idle for longer than `MIN_PAUSE_S`.

    >>> from uvos_stream.live.server.clock import FrameClock
    >>> clock = FrameClock()
    >>> clock.advance_time(arrival_s=50.0, idle_s=0, sender_time_s=None)
    (0.0, 0.0)
    >>> clock.advance_time(arrival_s=50.5, idle_s=0.5, sender_time_s=None)
    (0.5, 0.5)
    """

    def __init__(self) -> None:
        self._previous_times: tuple[float, float] | None = None  # (arrival_s, sender_time_s)
        self._time_s = self._model_time_s = 0.0

    def advance_time(
        self, arrival_s: float, idle_s: float, sender_time_s: float | None
    ) -> tuple[float, float]:
        """Return `(time_s, model_time_s)` for the frame that arrived at `arrival_s`.

        `idle_s` is how long the stream had no pending frame before it. `sender_time_s` is the
        sender's timestamp, if there is one.
        """
        if self._previous_times:
            previous_arrival_s, previous_sender_s = self._previous_times
            interval_s = math.nan if sender_time_s is None else sender_time_s - previous_sender_s
            if interval_s > 0:
                model_interval_s = interval_s
            else:  # The timestamp is missing, repeated or reset.
                interval_s = arrival_s - previous_arrival_s
                model_interval_s = idle_s if idle_s > MIN_PAUSE_S else NOMINAL_INTERVAL_S
            self._time_s += interval_s
            self._model_time_s += model_interval_s
        self._previous_times = arrival_s, math.nan if sender_time_s is None else sender_time_s
        return self._time_s, self._model_time_s
