"""Exponential backoff for retries."""

import random
from collections.abc import Iterator


def iter_backoff_delays(initial_delay_s: float = 0.5, max_delay_s: float = 10) -> Iterator[float]:
    """Yield delays in seconds that double from `initial_delay_s` up to `max_delay_s`.

    Each delay has random jitter, so that callers that failed together do not retry together.

    >>> 0.25 <= next(iter_backoff_delays()) <= 0.5
    True
    """
    delay_s = initial_delay_s
    while True:
        yield random.uniform(delay_s / 2, delay_s)
        delay_s = min(2 * delay_s, max_delay_s)
