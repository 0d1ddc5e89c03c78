"""The WebSocket client of the live server. It requires neither Ray nor a model."""

import http.client
import json
import logging
import os
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any
from urllib.parse import urlencode, urlsplit

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.errors import InputError, UsageError, UvosError
from uvos_stream.extras import require_extra
from uvos_stream.live.protocol import (
    DEFAULT_SERVER_URL,
    MAX_MESSAGE_BYTES,
    NAME_PATTERN,
    NAME_RULE,
    TOKEN_VARIABLE,
)
from uvos_stream.masks.row import MaskRow
from uvos_stream.video.alpha import encode_png_if_transparent

require_extra("Live streaming", "serve", "websockets")
from websockets.exceptions import ConnectionClosed, WebSocketException  # noqa: E402
from websockets.sync.client import connect  # noqa: E402

log = logging.getLogger(__name__)

TIMEOUT_S = 15
JPEG_QUALITY = 95
ImageInput = bytes | NDArray[np.uint8]


class ConnectionLost(UvosError):
    """The server is unreachable or has closed the stream. Create a new `Client` to retry."""


class Client(AbstractContextManager["Client"]):
    """A connection to a live server (`uvos serve`). Each connection is one video.

    Use it as a context manager, or call `close`.

    Args:
        server: The server's base URL, with the scheme `http` (the default), `https`, `ws` or `wss`.
        name: The stream name, which is part of each row's `video`: a letter or digit, followed by
            up to 63 letters, digits, `_`, `.` or `-`.
        token: The server's access token. Defaults to the environment variable `UVOS_TOKEN`.

    Attributes:
        left_out: Whether any frame so far had more subjects than the server's `subjects.most`.
        server_info: The response of `/v1/info`: the server's `limits`, the `metadata` of its rows,
            and the id of the `table` that it records to.

    Raises:
        UsageError: `server` or `name` is invalid, or the server rejects the token or host name.
        ConnectionLost: The server is unreachable.

    Example:
        >>> import cv2
        >>> from uvos_stream import Client
        >>> rgb = cv2.cvtColor(cv2.VideoCapture("clip.mp4").read()[1], cv2.COLOR_BGR2RGB)
        >>> with Client(server_url, name="door") as client:
        ...     row = client.segment(rgb, time_s=0.0)
        >>> row.video, row.mask().shape
        ('live://door/...', (720, 1280))
    """

    def __init__(
        self, server: str = DEFAULT_SERVER_URL, *, name: str = "stream", token: str | None = None
    ) -> None:
        if not NAME_PATTERN.fullmatch(name):
            raise UsageError(f"Invalid stream name {name!r}. {NAME_RULE}")
        use_tls, netloc, path_prefix = _parse_server_url(server)
        token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._netloc = netloc
        self._exit_stack = ExitStack()
        self.left_out = False
        try:
            self.server_info = _fetch_server_info(use_tls, netloc, path_prefix, headers)
            url = f"{'wss' if use_tls else 'ws'}://{netloc}{path_prefix}/v1/stream"
            self._socket = self._exit_stack.enter_context(
                connect(
                    f"{url}?{urlencode({'name': name})}",
                    additional_headers=headers,
                    compression=None,  # JPEG data is already compressed.
                    proxy=None,
                    max_size=None,
                    open_timeout=TIMEOUT_S,
                    close_timeout=2,
                )
            )
        except (OSError, http.client.HTTPException, WebSocketException, ValueError) as error:
            raise ConnectionLost(
                f"Cannot stream to {netloc}: {error}. Is `uvos serve` running at that address?"
            ) from error

    def segment(self, image: ImageInput, *, time_s: float | None = None) -> MaskRow:
        """Send `image` as the next frame, and wait for its row.

        If the server drops the frame, it is sent again with the same frame number.

        Args:
            image: The bytes of a JPEG or PNG file, or a uint8 array of shape (height, width, 3)
                for RGB or (height, width, 4) for RGBA.
            time_s: The capture time in seconds, on any clock. The row's `time_s` is relative to the
                first frame. Defaults to the time of arrival at the server.

        Returns:
            The frame's `MaskRow`, with masks of shape (height, width).

        Raises:
            InputError: `image` cannot be decoded, or exceeds a size limit.
            UsageError: The server rejected an earlier `hint`. This frame's row is not returned.
            ConnectionLost: The connection has closed.

        Example:
            >>> import numpy as np
            >>> from uvos_stream import Client
            >>> image = np.zeros((360, 640, 3), np.uint8)
            >>> with Client(server_url) as client:
            ...     rows = [client.segment(image, time_s=time_s) for time_s in (10.0, 10.5)]
            >>> [(row.frame, row.time_s) for row in rows]
            [(0, 0.0), (1, 0.5)]
        """
        frame_number = None
        while True:
            self.send(image, time_s=time_s, frame=frame_number)
            hint_errors = []
            while "hint" in (reply := self.receive()):
                hint_errors.append(reply["error"])
            if hint_errors:
                raise UsageError(" ".join(hint_errors))
            if "error" in reply:
                raise InputError(f"Frame {reply['frame']}: {reply['error']}")
            # With one frame in flight, the server drops it only if its replica dies.
            if "dropped" not in reply:
                return MaskRow.from_dict(reply)
            frame_number = reply["frame"]

    def send(
        self, image: ImageInput, *, time_s: float | None = None, frame: int | None = None
    ) -> None:
        """Send `image` as the next frame without waiting. Call `receive` to read the reply.

        Args:
            image: The bytes of a JPEG or PNG file, or a uint8 array of shape (height, width, 3)
                for RGB or (height, width, 4) for RGBA. An array is encoded as JPEG, or as PNG if
                it has transparent pixels.
            time_s: The capture time in seconds, on any clock.
            frame: The frame number, which must increase. If it is set, the row has exactly this
                `frame` and `time_s`. By default, frames are numbered consecutively from 0.

        Raises:
            InputError: The encoded image exceeds 16 MiB.
            ConnectionLost: The connection has closed.

        Example:
            >>> import numpy as np
            >>> from uvos_stream import Client
            >>> with Client(server_url) as client:
            ...     client.send(np.zeros((360, 640, 3), np.uint8), time_s=12.5, frame=300)
            ...     reply = client.receive()
            >>> reply["frame"], reply["time_s"]
            (300, 12.5)
        """
        if not isinstance(image, bytes):  # JPEG has no alpha, and would expose transparent pixels.
            image = encode_png_if_transparent(image, MAX_MESSAGE_BYTES) or image
        if not isinstance(image, bytes):
            bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
            image = cv2.imencode(".jpg", bgr, (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY))[1].tobytes()
        if len(image) > MAX_MESSAGE_BYTES:
            raise InputError(
                f"A frame of {len(image):,} bytes is too large. Send at most "
                f"{MAX_MESSAGE_BYTES:,} bytes."
            )
        frame_metadata = {} if time_s is None else {"time_s": float(time_s)}
        frame_metadata |= {} if frame is None else {"frame": int(frame)}
        try:
            if frame_metadata:
                self._socket.send(json.dumps(frame_metadata))
            self._socket.send(image)
        except ConnectionClosed as error:
            raise self._build_connection_error(error) from error

    def hint(self, id: int | None = None, **fields: Any) -> None:
        """Select, correct, label or remove a subject, starting with the next row.

        The call does not wait. If the hint is invalid, the next `segment` raises `UsageError`, or
        `receive` returns `{"hint": id, "error": message}`.

        Args:
            id: The subject id. By default, the server assigns an unused id.
            **fields: The hint's fields: `points` and `not_points` (each of shape (n, 2), as x, y),
                `box` (x, y, width, height), `label`, `remove`, `automatic`, and `frame`, which
                defaults to the last frame sent. Coordinates are in pixels of the frame as sent.

        Raises:
            ConnectionLost: The connection has closed.

        Example:
            >>> import cv2
            >>> from uvos_stream import Client
            >>> rgb = cv2.cvtColor(cv2.VideoCapture("clip.mp4").read()[1], cv2.COLOR_BGR2RGB)
            >>> with Client(server_url) as client:
            ...     first_row = client.segment(rgb)
            ...     client.hint(1, points=[(640, 400)], label="bird")
            ...     row = client.segment(rgb)
            >>> [subject.id for subject in row.subjects]
            [1]
        """
        hint = {key: value for key, value in {"id": id, **fields}.items() if value is not None}
        try:
            self._socket.send(json.dumps({"hint": hint}, default=lambda array: array.tolist()))
        except ConnectionClosed as error:
            raise self._build_connection_error(error) from error

    def receive(self, timeout_s: float | None = None) -> dict[str, Any]:
        """Wait for the next reply and return it. Each frame gets one reply, in the order sent.

        Args:
            timeout_s: The maximum time to wait, in seconds. None waits indefinitely.

        Returns:
            A dict with the columns of a `MaskRow` and `wall_time`, or
            `{"frame": n, "dropped": True}`, or `{"frame": n, "error": message}`. An invalid hint
            gets an additional reply, `{"hint": id, "error": message}`.

        Raises:
            TimeoutError: No reply arrived within `timeout_s`.
            ConnectionLost: The connection has closed.

        Example:
            >>> from uvos_stream import Client
            >>> with Client(server_url) as client:
            ...     client.send(b"not an image")
            ...     client.receive(timeout_s=60)
            {'frame': 0, 'error': 'The message is not a JPEG or PNG image. ...'}
        """
        try:
            reply = json.loads(self._socket.recv(timeout_s))
        except ConnectionClosed as error:
            raise self._build_connection_error(error) from error
        if reply.get("left_out") and not self.left_out:
            self.left_out = True
            log.warning("Some subjects are omitted. Increase the server's subjects.most.")
        return reply

    def close(self) -> None:
        """Close the connection, which ends the video. Repeated calls have no effect."""
        self._exit_stack.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_connection_error(self, error: ConnectionClosed) -> ConnectionLost:
        reason = error.rcvd.reason if error.rcvd else ""
        return ConnectionLost(f"The stream to {self._netloc} has closed. {reason}".strip())


def _parse_server_url(server: str) -> tuple[bool, str, str]:
    """Return `(use_tls, netloc, path_prefix)` for the URL `server`, or raise `UsageError`."""
    try:
        url = urlsplit(server if "://" in server else f"http://{server}")
        if url.scheme in ("http", "https", "ws", "wss") and url.hostname and url.port != 0:
            path_prefix = url.path.rstrip("/").removesuffix("/v1/stream")
            return url.scheme in ("https", "wss"), url.netloc.rpartition("@")[2], path_prefix
    except ValueError:
        pass
    raise UsageError(f"Invalid server address. Expected a URL such as {DEFAULT_SERVER_URL}.")


def _fetch_server_info(
    use_tls: bool, netloc: str, path_prefix: str, headers: dict[str, str]
) -> dict[str, Any]:
    """Request `/v1/info` from `netloc` and return the parsed response.

    This precedes the WebSocket handshake, because only an HTTP rejection identifies its cause.
    """
    connection_class = http.client.HTTPSConnection if use_tls else http.client.HTTPConnection
    with closing(connection_class(netloc, timeout=TIMEOUT_S)) as connection:
        connection.request("GET", f"{path_prefix}/v1/info", headers=headers)
        response = connection.getresponse()
        if response.status == 401:
            raise UsageError(
                f"{netloc} requires a valid token. Pass --token, or set {TOKEN_VARIABLE}."
            )
        if response.status == 403:
            raise UsageError(
                f"The server rejects the host name {netloc}. Add it to the server's access.hosts."
            )
        if response.status != 200:
            raise ValueError(f"it responded with {response.status} {response.reason}")
        return json.load(response)
