"""How long a real-time stream's looks take, and so what it can afford."""

import time
from collections.abc import Callable

QUICK_S = 0.11
"""A frame waits so long for a look, as a mask of something fast soon goes out of date."""
WAITING_SHARE = 0.6
"""Of the stream's time. The rest is for the frames that queue meanwhile."""
SLOW_S, SLOW_PART = 0.2, 0.42
"""Where a wide look takes longer, frames wait for no look, and close looks get that part of their
budget: a small new one beats a large old one."""
WIDE_SHARE, LEAST_WIDE_PER_S = 0.3, 1
"""Of the stream's time. Or wide looks would be due back to back, and close ones never."""


class LookCosts:
    def __init__(self) -> None:
        self._wide_s = self._close_s = self._last_s = 0.0

    def timed[T](self, look: Callable[[], T], *, wide: bool) -> T:
        start = time.monotonic()
        result = look()
        self._last_s = time.monotonic() - start
        if wide:
            self._wide_s = self._last_s
        else:
            self._close_s = self._last_s
        return result

    @property
    def part(self) -> float:
        """Of their usual budget, for close looks."""
        return SLOW_PART if self._wide_s > SLOW_S else 1

    def is_quick(self, *, wide: bool) -> bool:
        return self._wide_s <= SLOW_S and (self._wide_s if wide else self._close_s) <= QUICK_S

    def has_caught_up(self, since_s: float) -> bool:
        """Whether frames can wait for another look, so long after that of the last."""
        return WAITING_SHARE * since_s >= self._last_s

    def wide_rate(self, gap_s: float) -> float:
        """The most wide looks a second, where the frames that are served are `gap_s` apart."""
        return max(WIDE_SHARE / max(self._wide_s, gap_s, 1e-3), LEAST_WIDE_PER_S)
