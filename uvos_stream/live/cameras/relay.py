"""A loopback TCP relay between FFmpeg and one camera, which blocks RTSP redirects.

FFmpeg's RTSP client follows every redirect and has no option to disable that. It therefore connects
to this relay, which parses each handshake response and closes the session on a redirect.
"""

import contextlib
import http.client
import io
import re
import socket
import threading
from email.message import Message

MAX_LINE_BYTES = 2**13
MAX_BODY_BYTES = 2**16


class RtspRelay:
    """A relay for one RTSP session over TCP."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self.error_message: str | None = None
        """The reason that the relay closed the session, or None if it did not."""
        self._camera_address = host, port
        self._timeout_s = timeout_s
        self._camera_socket: socket.socket | None = None

    def open_connection(self) -> int:
        """Connect to the camera, and return the loopback port that FFmpeg must connect to."""
        self._camera_socket = socket.create_connection(self._camera_address, self._timeout_s)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(self._timeout_s)
        port = listener.getsockname()[1]
        threading.Thread(
            target=self._forward_session, args=(listener, self._camera_socket), daemon=True
        ).start()
        return port

    def close(self) -> None:
        """Close the session, which unblocks any pending FFmpeg read. This is thread-safe."""
        if self._camera_socket:
            with contextlib.suppress(OSError):
                self._camera_socket.shutdown(socket.SHUT_RDWR)

    def _forward_session(self, listener: socket.socket, camera_socket: socket.socket) -> None:
        with contextlib.suppress(OSError), camera_socket:
            with listener:
                client_socket = listener.accept()[0]
            with (
                client_socket,
                client_socket.makefile("rb") as requests,
                camera_socket.makefile("rb") as responses,
            ):
                try:
                    self._forward_handshake(client_socket, requests, camera_socket, responses)
                    # After PLAY, FFmpeg only reads packets and ignores redirects.
                    threading.Thread(
                        target=_copy_stream, args=(requests, camera_socket), daemon=True
                    ).start()
                    _copy_stream(responses, client_socket)
                except TimeoutError:
                    self.error_message = "the connection timed out"
                except ValueError, http.client.HTTPException:
                    self.error_message = "its response is not valid RTSP"
                finally:
                    client_socket.shutdown(socket.SHUT_RDWR)

    def _forward_handshake(
        self,
        client_socket: socket.socket,
        requests: io.BufferedReader,
        camera_socket: socket.socket,
        responses: io.BufferedReader,
    ) -> None:
        """Forward `requests` and `responses` up to the PLAY request, and abort on a 3xx status."""
        while True:
            request_line, headers, body = _read_message(requests)
            camera_socket.sendall(_serialise_message(request_line, headers, body))
            if request_line.startswith("PLAY "):
                return
            status_line, headers, body = _read_message(responses)
            status_match = re.fullmatch(r"RTSP/1\.0 (\d\d\d)( .*)?", status_line)
            if not status_match:
                raise ValueError(status_line)
            if status_match[1].startswith("3"):
                self.error_message = (
                    "it redirects to another address, and redirects are not followed"
                )
                raise ConnectionAbortedError
            client_socket.sendall(_serialise_message(status_line, headers, body))


def _read_message(source: io.BufferedReader) -> tuple[str, Message, bytes]:
    """Read one RTSP message from `source`, and return its start line, headers and body."""
    start_line = source.readline(MAX_LINE_BYTES)
    if not start_line:
        raise ConnectionResetError
    headers = http.client.parse_headers(source)
    content_length = int(headers.get("Content-Length", 0))
    if not 0 <= content_length <= MAX_BODY_BYTES:
        raise ValueError(content_length)
    return start_line.decode("latin-1").strip(), headers, source.read(content_length)


def _serialise_message(start_line: str, headers: Message, body: bytes) -> bytes:
    """Return the message in normalised form, so that FFmpeg parses the same message boundaries."""
    del headers["Content-Length"], headers["Location"]
    lines = [start_line, *(f"{name}: {value}" for name, value in headers.items())]
    if body:
        lines.append(f"Content-Length: {len(body)}")
    # FFmpeg interprets a `$` at the start of a line as the start of an interleaved packet.
    text = "".join(f"{' '.join(line.split())}\r\n" for line in lines if line[0] != "$")
    return f"{text}\r\n".encode("latin-1") + body


def _copy_stream(source: io.BufferedReader, sink: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError):
        while data := source.read1(2**16):
            sink.sendall(data)
