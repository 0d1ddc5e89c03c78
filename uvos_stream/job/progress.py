"""Progress tracking and display for a batch job."""

import sys
import time
from collections import deque

from tqdm import tqdm

from uvos_stream.job.input_queue import InputQueue

_RATE_WINDOW_S = 30
_LOG_INTERVAL_S = 10


class Progress:
    """A job's frame counters. The frame counts of unopened videos are estimated from file size."""

    def __init__(self, input_queue: InputQueue) -> None:
        self._input_queue = input_queue
        self.joined_row_count = 0
        """The number of rows that have their final ids, whether committed or not."""
        self.pending_frame_count = 0
        """The number of frames in open videos that have no joined row yet."""
        self.buffered_row_count = 0
        """The number of computed rows that are not joined yet. The driver sets it."""
        self._opened_frame_count = self._opened_bytes = self._dequeued_bytes = 0
        self._samples: deque[tuple[float, int]] = deque()

    def record_video(self, size_bytes: int, frame_count: int | None) -> None:
        """Count a dequeued video of `size_bytes` that has `frame_count` frames to process.

        `frame_count` is None if the video was not opened.
        """
        self._dequeued_bytes += size_bytes
        if frame_count is not None:
            self.pending_frame_count += frame_count
            self._opened_frame_count += frame_count
            self._opened_bytes += size_bytes

    def record_rows(self, position_count: int, row_count: int) -> None:
        self.pending_frame_count -= position_count
        self.joined_row_count += row_count

    @property
    def completed_row_count(self) -> int:
        return self.joined_row_count + self.buffered_row_count

    def record_sample(self) -> None:
        """Append the current row count to the throughput window, once the first row is joined."""
        if self.joined_row_count:
            self._samples.append((time.monotonic(), self.completed_row_count))
            while self._samples[-1][0] - self._samples[0][0] > _RATE_WINDOW_S:
                self._samples.popleft()

    @property
    def frames_per_second(self) -> float:
        """The throughput over the last `_RATE_WINDOW_S` seconds."""
        if len(self._samples) < 2:
            return 0
        (start_s, start_count) = self._samples[0]
        (end_s, end_count) = self._samples[-1]
        return max(end_count - start_count, 0) / (end_s - start_s) if end_s - start_s > 1 else 0

    @property
    def remaining_frame_count(self) -> int:
        """The estimated number of unprocessed frames in the inputs that are listed so far."""
        unopened_bytes = self._input_queue.enqueued_bytes - self._dequeued_bytes
        open_frame_count = max(self.pending_frame_count - self.buffered_row_count, 0)
        return open_frame_count + unopened_bytes * self._opened_frame_count // max(
            self._opened_bytes, 1
        )

    def __str__(self) -> str:
        completed_count = self.completed_row_count
        frames_per_second = self.frames_per_second
        if not self._input_queue.is_listing_complete:
            return f"{completed_count:,} frames, {frames_per_second:,.1f} frames/s, still listing"
        estimate_prefix = "~" if self._input_queue.enqueued_bytes > self._dequeued_bytes else ""
        remaining_time = (
            tqdm.format_interval(self.remaining_frame_count / frames_per_second)
            if frames_per_second
            else "?"
        )
        return (
            f"{completed_count:,}/{estimate_prefix}"
            f"{completed_count + self.remaining_frame_count:,} frames, "
            f"{frames_per_second:,.1f} frames/s, {remaining_time} left"
        )


class ProgressBar:
    """A progress display on standard error: a bar on a terminal, or else periodic log lines."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = tqdm(
            total=1,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            leave=False,
            dynamic_ncols=True,
            disable=None,
        )
        self._next_log_time_s = 0.0

    def refresh_display(self) -> None:
        completed_count = self._progress.completed_row_count
        if not self._bar.disable:
            self._bar.n = completed_count
            self._bar.total = max(1, completed_count + self._progress.remaining_frame_count)
            self._bar.set_description_str(str(self._progress))
        elif self._progress.frames_per_second and time.monotonic() > self._next_log_time_s:
            self._next_log_time_s = time.monotonic() + _LOG_INTERVAL_S
            print(self._progress, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
