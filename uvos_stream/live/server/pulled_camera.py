"""An RTSP camera that the server reads as a stream, with reconnection and row subscribers."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from uvos_stream.backoff import iter_backoff_delays
from uvos_stream.errors import InputError
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.cameras.rtsp import RtspSession
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.live.server.stream import Reply, Stream

log = logging.getLogger(__name__)

BACKOFF_RESET_FRAMES = 50  # A connection that delivers this many frames resets the backoff.
Subscriber = Callable[[Reply | None], None]
CameraState = Literal["connecting", "streaming", "reconnecting"]
StreamFactory = Callable[[str, Callable[[Reply], None]], contextlib.AbstractContextManager[Stream]]


class CameraStatus(BaseModel):
    name: str
    url: str = Field(description="The address, without credentials or parameters.")
    state: CameraState = "connecting"
    video: str | None = Field(None, description="The `video` of the latest connection's rows.")
    error: str | None = Field(None, description="The error that caused the reconnection.")
    rows: int = 0
    dropped: int = 0


class PulledCamera:
    """A camera that is read from construction until `close`. Each connection is a new video."""

    def __init__(
        self, name: str, address: RtspAddress, settings: ServeSettings, open_stream: StreamFactory
    ) -> None:
        self.address = address
        self.status = CameraStatus(name=name, url=str(address))
        self._settings = settings
        self._open_stream = open_stream
        self._subscribers: set[Subscriber] = set()
        self._task = asyncio.create_task(self._run_reconnect_loop())

    @contextlib.contextmanager
    def subscribe_to_rows(self, subscriber: Subscriber) -> Iterator[None]:
        """Call `subscriber` with each row while the context is open, and with None on `close`."""
        self._subscribers.add(subscriber)
        try:
            yield
        finally:
            self._subscribers.remove(subscriber)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        for subscriber in self._subscribers:
            subscriber(None)

    async def _run_reconnect_loop(self) -> None:
        delays = iter_backoff_delays()
        while True:
            initial_count = self.status.rows + self.status.dropped
            try:
                await self._run_session()
            except Exception as error:
                # A third-party exception message might include the URL and its password.
                cause = str(error) if isinstance(error, InputError) else type(error).__name__
                if cause != self.status.error:
                    log.warning("Camera %s: %s Reconnecting.", self.status.name, cause)
                self.status.state = "reconnecting"
                self.status.error = cause
            if self.status.rows + self.status.dropped - initial_count >= BACKOFF_RESET_FRAMES:
                delays = iter_backoff_delays()
            await asyncio.sleep(next(delays))

    async def _run_session(self) -> None:
        session = RtspSession(self.address, self._settings.limits, self._settings.decode.side)
        frames = session.iter_frames()
        # Each camera has a dedicated thread, because an unresponsive camera blocks for seconds.
        executor = ThreadPoolExecutor(1, "camera")
        read_frame = partial(asyncio.get_running_loop().run_in_executor, executor, frames.__next__)
        try:
            frame = await read_frame()
            with self._open_stream(self.status.name, self._publish_reply) as stream:
                self.status.state = "streaming"
                self.status.error = None
                self.status.video = stream.video
                while True:
                    stream.submit_frame(
                        partial(asyncio.to_thread, session.convert_frame, frame), frame.time
                    )
                    frame = await read_frame()
        finally:
            session.close()
            executor.submit(frames.close)
            executor.shutdown(wait=False)

    def _publish_reply(self, reply: Reply) -> None:
        if "video" not in reply:
            self.status.dropped += 1
            return
        self.status.rows += 1
        for subscriber in self._subscribers:
            subscriber(reply)
