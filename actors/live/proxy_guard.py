"""Disconnects WebSocket clients that stop reading, which only Serve's proxy can detect."""

import asyncio
import socket
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from starlette.types import Message, Receive, Scope, Send

from uvos_stream.live.server.sockets import SEND_BUFFER_BYTES, SEND_TIMEOUT_S

_PROXY_POLL_INTERVAL_S = 5


async def guard_proxies() -> None:
    """Install a send timeout in each of Serve's proxies, polling for new ones until cancelled.

    A replica gets no back-pressure from a client that has stopped reading, because the proxy
    buffers every message. The proxy's ping timeout closes the socket only after that buffer has
    drained, which never happens. The guard also suppresses the traceback that the proxy prints when
    a send fails because the client has disconnected.
    """

    # These functions are nested so that they are pickled by value, because the proxies of an
    # existing cluster may not have this package installed.
    def wrap_send(send: Any) -> Send:
        transport = send.__self__.transport
        lag_s = 0.0
        last_send_time = time.monotonic()
        with suppress(OSError):
            raw_socket = transport.get_extra_info("socket")
            raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)

        async def send_with_timeout(message: Message) -> None:
            nonlocal lag_s, last_send_time
            # `lag_s` grows while `send` blocks and shrinks while there is nothing to send, so a
            # client that reads too slowly is disconnected too.
            start_time = time.monotonic()
            lag_s = max(0, lag_s - (start_time - last_send_time))
            try:
                async with asyncio.timeout(SEND_TIMEOUT_S - lag_s):
                    await send(message)
            except OSError, RuntimeError:  # The send timed out, or the socket is closed.
                transport.abort()
            last_send_time = time.monotonic()
            lag_s += last_send_time - start_time

        return send_with_timeout

    def install_guard(_: object) -> None:
        # This is uvicorn's outermost middleware, so it receives the socket's unwrapped `send`.
        from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

        middleware: Any = ProxyHeadersMiddleware
        if hasattr(middleware, "unguarded"):
            return

        async def handle_connection(self: Any, scope: Scope, receive: Receive, send: Send) -> None:
            paths = ("/v1/stream", "/v1/cameras/")
            is_stream = scope["type"] == "websocket" and any(
                path in scope["path"] for path in paths
            )
            await self.unguarded(scope, receive, wrap_send(send) if is_stream else send)

        middleware.unguarded = middleware.__call__
        middleware.__call__ = handle_connection

    while True:
        with suppress(RayError, ValueError):  # Serve restarts a dead proxy.
            proxies = await asyncio.to_thread(_list_proxies)
            await asyncio.gather(*(proxy.__ray_call__.remote(install_guard) for proxy in proxies))
        await asyncio.sleep(_PROXY_POLL_INTERVAL_S)


def _list_proxies() -> list[ray.actor.ActorHandle]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [ray.get_actor(**actor) for actor in actors if "SERVE_PROXY_ACTOR" in actor["name"]]
