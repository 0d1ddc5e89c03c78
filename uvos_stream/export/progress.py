"""Progress reporting for exports."""

import sys
import time
from collections.abc import Callable

from tqdm import tqdm

ProgressCallback = Callable[[int, int, str], None]
"""Receives the completed count, the total count and their unit. Raising cancels the export."""
_LOG_INTERVAL_S = 10


class ProgressDisplay:
    """A `ProgressCallback` that draws a bar if stderr is a terminal, and otherwise prints lines."""

    def __init__(self) -> None:
        self._bar = tqdm(
            total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", leave=False, disable=None
        )
        self._start_time = self._last_update_time = time.monotonic()

    def __call__(self, completed_count: int, total_count: int, unit: str) -> None:
        now = time.monotonic()
        if now - self._last_update_time < (_LOG_INTERVAL_S if self._bar.disable else 0.1):
            return
        self._last_update_time = now
        rate = completed_count / (now - self._start_time)
        eta = tqdm.format_interval((total_count - completed_count) / rate) if rate else "?"
        line = f"{completed_count:,}/{total_count:,} {unit}s, {rate:,.1f} {unit}s/s, {eta} left"
        if self._bar.disable:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.n = completed_count
            self._bar.total = total_count
            self._bar.set_description_str(line)

    def close(self) -> None:
        self._bar.close()
