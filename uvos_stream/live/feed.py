"""Streaming of a video file or camera through a `Client`, with automatic reconnection."""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from uvos_stream.backoff import iter_backoff_delays
from uvos_stream.live.client.capture import Capture, CapturedFrame, open_capture
from uvos_stream.live.client.connection import Client, ConnectionLost
from uvos_stream.live.protocol import DEFAULT_SERVER_URL
from uvos_stream.live.recording.recorder import Recorder, compute_table_id, validate_output_uri

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 8
"""Above this count the client drops camera frames, so that a slow link accumulates no latency."""
FILE_RETRY_TIMEOUT_S = 120
"""The reconnection timeout for a file source. Camera sources retry indefinitely."""
POLL_INTERVAL_S = 0.005

_open_streams: WeakSet[Generator[dict[str, Any]]] = WeakSet()


def stream(
    source: str | Path | int,
    server: str = DEFAULT_SERVER_URL,
    *,
    name: str | None = None,
    token: str | None = None,
    out: str | Path | None = None,
) -> Generator[dict[str, Any]]:
    """Send the frames of `source` to a live server, and return a generator of its replies.

    A file is sent one frame at a time, so every frame gets a row with the file's frame number and
    timestamp. A webcam or RTSP camera sets its own frame rate, and frames may be dropped.

    After a lost connection, the stream reconnects and continues as a new video. It retries for 120
    seconds with a file, and indefinitely with a camera. The source and the connection are opened,
    and errors are raised, during iteration. Close the generator to stop early.

    Args:
        source: A video file or frame directory (on disk or in a bucket), a webcam (`0` or
            `/dev/video0`), or an `rtsp://` URL.
        server: The base URL of `uvos serve`.
        name: The stream name, which is part of each row's `video`. Defaults to the file's stem,
            the camera's host, or `webcam`.
        token: The server's access token. Defaults to the environment variable `UVOS_TOKEN`.
        out: A directory or bucket URI in which the client records the rows as a mask table.

    Returns:
        A generator of replies, in frame order. Each is a dict with the columns of a `MaskRow` and
        `wall_time`, or `{"frame": n, "dropped": True}`, or `{"frame": n, "error": message}`.

    Raises:
        InputError: `source` cannot be read.
        UsageError: `server`, `name`, `token` or the RTSP URL is invalid, or `out` is not writable.
        ConnectionLost: The connection failed before the first reply, or a file's retries timed out.
        UvosError: The remaining rows could not be written to `out`.

    Example:
        >>> from contextlib import closing
        >>> from itertools import islice
        >>> from uvos_stream.live.feed import stream
        >>> with closing(stream("clip.mp4", server_url)) as replies:
        ...     for reply in islice(replies, 3):
        ...         print(reply["frame"], reply["width"], reply["height"])
        0 1280 720
        1 1280 720
        2 1280 720
    """
    _open_streams.add(replies := _iter_replies(source, server, name, token, out))
    return replies


@atexit.register
def _close_streams() -> None:
    """Close all open reply generators before the interpreter shuts down.

    Python would finalise them only after stopping the threads that they join, and would hang.
    """
    for replies in list(_open_streams):
        with suppress(ValueError):  # The generator is executing on another thread.
            replies.close()


def _iter_replies(
    source: str | Path | int,
    server: str,
    name: str | None,
    token: str | None,
    output_uri: str | Path | None,
) -> Generator[dict[str, Any]]:
    capture = open_capture(str(source))
    name = name or capture.name
    output_uri = None if output_uri is None else validate_output_uri(output_uri)
    table_id = output_uri and compute_table_id(output_uri)
    with ExitStack() as stack:
        recorder = None if output_uri is None else stack.enter_context(Recorder(output_uri))
        client = Client(server, name=name, token=token)
        stack.callback(lambda: client.close())
        sender = _FrameSender(capture)
        stack.callback(sender.close)
        delays = iter_backoff_delays()
        last_reply_time = None
        while True:
            try:
                for reply in sender.iter_replies(client):
                    # If the server records to the same table, rows would be written twice.
                    if recorder and "video" in reply and client.server_info["table"] != table_id:
                        recorder.add_row(reply, client.server_info["metadata"])
                    yield reply
                    delays = iter_backoff_delays()
                    last_reply_time = time.monotonic()
                return
            except ConnectionLost as error:
                client.close()
                elapsed_s = time.monotonic() - (last_reply_time or 0)
                if last_reply_time is None or (
                    elapsed_s > FILE_RETRY_TIMEOUT_S and not capture.is_live
                ):
                    raise
                log.warning("%s Reconnecting.", error)
                time.sleep(next(delays))
                with suppress(ConnectionLost):
                    client = Client(server, name=name, token=token)


class _FrameSender:
    """A sender that reads its capture on a thread, to drain a camera while replies are pending."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._frame_queue: queue.Queue[CapturedFrame] = queue.Queue(2)
        self._pending_frame: CapturedFrame | None = None
        self._read_error: Exception | None = None
        self._is_closed = False
        self._reader_thread = threading.Thread(target=self._read_frames, daemon=True)
        self._reader_thread.start()

    def iter_replies(self, client: Client) -> Iterator[dict[str, Any]]:
        """Send frames through `client` and yield replies until the capture or connection ends."""
        max_in_flight = MAX_IN_FLIGHT if self._capture.is_live else 1
        in_flight_count = 0
        while (
            self._reader_thread.is_alive()
            or self._frame_queue.qsize()
            or self._pending_frame
            or in_flight_count
        ):
            if in_flight_count < max_in_flight and (frame := self._get_next_frame()):
                client.send(frame.pixels, time_s=frame.time_s, frame=frame.frame_number)
                in_flight_count += 1
            try:
                reply = client.receive(POLL_INTERVAL_S)
            except TimeoutError:
                continue
            in_flight_count -= 1
            if "dropped" not in reply:
                self._pending_frame = None
            if not self._pending_frame:
                yield reply
        if self._read_error:
            raise self._read_error

    def close(self) -> None:
        self._is_closed = True
        self._pop_frame()
        self._reader_thread.join(2)

    def _get_next_frame(self) -> CapturedFrame | None:
        """Return the next frame to send, or None if none is ready.

        A frame of a file stays pending, and is resent, until it gets a row or an error.
        """
        frame = self._pending_frame or self._pop_frame()
        if not self._capture.is_live:
            self._pending_frame = frame
        return frame

    def _pop_frame(self) -> CapturedFrame | None:
        try:
            return self._frame_queue.get_nowait()
        except queue.Empty:
            return None

    def _read_frames(self) -> None:
        try:
            for frame in self._capture.frames:
                if self._is_closed:
                    break
                if self._capture.is_live and self._frame_queue.full():
                    self._pop_frame()
                self._frame_queue.put(frame)
        except Exception as error:
            self._read_error = error
        finally:
            self._capture.frames.close()
