"""WebSocket handlers: frames and replies of a client stream, and rows of a pulled camera."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect

from uvos_stream.errors import InputError
from uvos_stream.live.limits import LimitSettings, validate_image_header
from uvos_stream.live.protocol import NAME_PATTERN, NAME_RULE
from uvos_stream.live.server.gateway import Gateway
from uvos_stream.live.server.stream import Reply, Stream
from uvos_stream.web.guard import HttpError

CloseStatus = tuple[int, str]
"""A WebSocket close code and reason."""
NORMAL_CLOSURE = 1000
GOING_AWAY = 1001
POLICY_VIOLATION = 1008
TRY_AGAIN_LATER = 1013
MAX_TEXT_LENGTH = 8192
SEND_TIMEOUT_S = 20
"""The maximum time that a reply can stay queued before its socket is disconnected."""
SEND_BUFFER_BYTES = 128 << 10
"""The socket send buffer size. The kernel's default would mask megabytes of backlog."""


class _ReplyQueue:
    """The outgoing replies of one socket. None is the end-of-stream sentinel."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[tuple[float, Reply | None]] = asyncio.Queue()

    def put_reply(self, reply: Reply | None) -> None:
        self._queue.put_nowait((asyncio.get_running_loop().time() + SEND_TIMEOUT_S, reply))

    async def send_replies(self, socket: WebSocket) -> CloseStatus:
        while True:
            deadline, reply = await self._queue.get()
            if reply is None:
                return NORMAL_CLOSURE, "The camera was removed."
            try:
                async with asyncio.timeout_at(deadline):
                    await socket.send_json(reply)
            except TimeoutError:  # Serve's proxy applies no backpressure: see `proxy_guard`.
                raise WebSocketDisconnect from None


class _ControlMessage(BaseModel):
    """A client's text message: the next frame's metadata, or a hint. A valid one gets no reply."""

    model_config = ConfigDict(extra="forbid", strict=True)
    time_s: float | None = Field(None, gt=-1e10, lt=1e10)
    frame: int | None = Field(None, ge=0, lt=10**9)
    hint: dict[str, Any] | None = None


async def serve_stream_socket(socket: WebSocket, gateway: Gateway, name: str) -> None:
    """Serve `/v1/stream` on `socket` as the stream `name`, until either side closes it."""
    replies = _ReplyQueue()
    async with _accept_socket(socket):
        if not NAME_PATTERN.fullmatch(name):
            raise HttpError(400, NAME_RULE)
        limits = gateway.settings.limits
        with (
            gateway.reserve_connection("streams"),
            gateway.open_stream(name, replies.put_reply) as stream,
        ):
            await _run_socket_tasks(
                socket,
                _receive_frames(socket, stream, limits),
                replies.send_replies(socket),
                _wait_for_idle_timeout(stream, limits.idle_s),
                _wait_for_shutdown(gateway),
            )


async def serve_camera_socket(socket: WebSocket, gateway: Gateway, name: str) -> None:
    """Serve `/v1/cameras/{name}/rows` on `socket`, until either side closes it."""
    rows = _ReplyQueue()
    async with _accept_socket(socket):
        with (
            gateway.reserve_connection("subscribers"),
            gateway.get_camera(name).subscribe_to_rows(rows.put_reply),
        ):
            await _run_socket_tasks(
                socket,
                _discard_messages(socket),
                _wait_for_shutdown(gateway),
                rows.send_replies(socket),
            )


@contextlib.asynccontextmanager
async def _accept_socket(socket: WebSocket) -> AsyncIterator[None]:
    """Accept `socket`, and convert an `HttpError` in the context to a close code and reason."""
    # Accept first, because a rejected handshake cannot include a reason.
    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        try:
            yield
        except HttpError as error:
            await socket.close(
                TRY_AGAIN_LATER if error.status == 503 else POLICY_VIOLATION, str(error)
            )


async def _run_socket_tasks(
    socket: WebSocket, *coroutines: Coroutine[Any, Any, CloseStatus]
) -> None:
    """Run `coroutines` until the first completes, and close `socket` with its result."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await socket.close(*next(task for task in tasks if task.done()).result())
    finally:
        for task in tasks:
            task.cancel()


async def _receive_message(socket: WebSocket) -> bytes | str:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    return message["text"] if message.get("bytes") is None else message["bytes"]


async def _receive_frames(socket: WebSocket, stream: Stream, limits: LimitSettings) -> CloseStatus:
    time_s = None
    while True:
        message = await _receive_message(socket)
        try:
            if isinstance(message, str):
                control_message = _ControlMessage.model_validate_json(message[:MAX_TEXT_LENGTH])
                if control_message.hint is not None:
                    stream.submit_hint(control_message.hint)
                    await asyncio.sleep(0)
                    continue
                if control_message.frame is not None:
                    stream.set_next_frame_number(control_message.frame)
                time_s = control_message.time_s
                continue
            validate_image_header(message, limits)
            stream.submit_frame(message, time_s)
        except ValidationError:
            stream.reject_frame(
                "Send each frame as a binary message. A text message must be "
                '{"time_s": T, "frame": N} or {"hint": {...}}.'
            )
        except InputError as error:
            stream.reject_frame(str(error))
        time_s = None
        await asyncio.sleep(0)  # Yield to the event loop, so one client cannot starve the others.


async def _discard_messages(socket: WebSocket) -> CloseStatus:
    while True:
        await _receive_message(socket)


async def _wait_for_idle_timeout(stream: Stream, timeout_s: float) -> CloseStatus:
    while (remaining_s := timeout_s - stream.get_idle_time_s()) > 0:
        await asyncio.sleep(remaining_s)
    return POLICY_VIOLATION, f"No frame was received for {timeout_s:g} s (limits.idle_s)."


async def _wait_for_shutdown(gateway: Gateway) -> CloseStatus:
    await gateway.shutdown_event.wait()
    return GOING_AWAY, "The server is stopping."
