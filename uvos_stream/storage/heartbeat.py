"""Per-thread heartbeats, which distinguish a slow read from a hung decoder."""

import threading
import time

_heartbeat_times: dict[int, float] = {}


def record_heartbeat() -> None:
    """Record that the current thread is making progress or is retrying during an outage."""
    _heartbeat_times[threading.get_ident()] = time.monotonic()


def get_last_heartbeat(thread_id: int) -> float:
    """Return the `time.monotonic()` of the last heartbeat of `thread_id`, or 0 if it has none.

    >>> import threading, time
    >>> record_heartbeat()
    >>> time.monotonic() - get_last_heartbeat(threading.get_ident()) < 60
    True
    """
    return _heartbeat_times.get(thread_id, 0)
