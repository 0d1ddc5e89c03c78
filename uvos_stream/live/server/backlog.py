"""The queue of a stream's pending frames, and its drop policy."""

from collections import deque

# Bounds memory use during a burst, which `max_wait_s` alone does not.
MAX_FRAMES = 16


class Backlog[T]:
    """A FIFO queue that keeps only its newest frame once the oldest has waited over `max_wait_s`.

    An inference pass costs several frame intervals, and a propagated frame much less than one, so a
    stream whose average throughput is sufficient must be allowed to lag briefly. Queueing does not
    help an overloaded stream, which therefore always gets its newest frame.

    >>> from uvos_stream.live.server.backlog import Backlog
    >>> backlog = Backlog(max_wait_s=0.1)
    >>> backlog.put_frame("a", now=0.0), backlog.put_frame("b", now=0.05)
    ([], [])
    >>> backlog.pop_frame(now=0.2)
    ('b', ['a'])
    """

    def __init__(self, max_wait_s: float) -> None:
        self._max_wait_s = max_wait_s
        self._queue: deque[tuple[float, T]] = deque()
        self._is_overloaded = False

    def __len__(self) -> int:
        return len(self._queue)

    def put_frame(self, frame: T, now: float) -> list[T]:
        """Enqueue `frame` at time `now`, and return the frames that were dropped as a result."""
        self._queue.append((now, frame))
        return self._drop_stale_frames(now)

    def pop_frame(self, now: float) -> tuple[T, list[T]]:
        """Return the frame to process at time `now`, and the frames that were dropped before it."""
        dropped_frames = self._drop_stale_frames(now)
        return self._queue.popleft()[1], dropped_frames

    def mark_drained(self) -> None:
        """Restore FIFO behaviour. Call this when every frame has received its reply."""
        self._is_overloaded = False

    def _drop_stale_frames(self, now: float) -> list[T]:
        self._is_overloaded |= now - self._queue[0][0] > self._max_wait_s or len(self) > MAX_FRAMES
        return (
            [self._queue.popleft()[1] for _ in range(len(self) - 1)] if self._is_overloaded else []
        )
