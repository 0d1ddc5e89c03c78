"""The listening socket and web server for a gateway that binds its own port."""

import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from uvos_stream.live.protocol import MAX_MESSAGE_BYTES
from uvos_stream.live.server.sockets import SEND_BUFFER_BYTES, SEND_TIMEOUT_S


def create_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Connections inherit its options."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    if sys.platform == "linux":
        # Without this timeout, closing a socket blocks until its client reads the buffered data.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2000 * SEND_TIMEOUT_S)
    return listener


def create_web_server(api: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        api,
        lifespan="off",
        log_config=None,
        log_level="warning",  # Lower levels log URLs, which may contain the token.
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # Frames are already compressed.
    )
    return uvicorn.Server(config)
