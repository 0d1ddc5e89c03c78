"""The state of the live server: streams, cameras and the recorder. It runs no model."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping

from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.metrics import LiveMetrics
from uvos_stream.live.recording.recorder import Recorder
from uvos_stream.live.server.pulled_camera import PulledCamera
from uvos_stream.live.server.scheduler import ReplicaPool, StreamScheduler
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.live.server.stream import Reply, Stream
from uvos_stream.web.guard import HttpError


class Gateway:
    """The owner of all streams and cameras. Create, use and close it on a single event loop.

    `metadata` is written to each recorded file. `save_cameras` is called with all cameras whenever
    they change, so that a restarted gateway can receive them as `cameras`.
    """

    def __init__(
        self,
        settings: ServeSettings,
        metadata: dict[str, str],
        replicas: ReplicaPool,
        cameras: Mapping[str, RtspAddress],
        save_cameras: Callable[[dict[str, RtspAddress]], None],
    ) -> None:
        self.settings = settings
        self.metadata = metadata
        self.scheduler = StreamScheduler(replicas)
        self.metrics = LiveMetrics()
        self.shutdown_event = asyncio.Event()
        self._shutdown_task: asyncio.Task[None] | None = None
        self._save_cameras = save_cameras
        self._connection_counts = {"streams": 0, "subscribers": 0}
        self._stream_tasks: set[asyncio.Task[None]] = set()
        output_uri = settings.record.out
        self._recorder = (
            Recorder(output_uri, settings.record.every_s, self.metrics) if output_uri else None
        )
        self._watch_task = asyncio.create_task(self.scheduler.watch_replicas())
        self.cameras = {
            name: self._start_camera(name, address) for name, address in cameras.items()
        }

    @contextlib.contextmanager
    def reserve_connection(self, kind: str) -> Iterator[None]:
        """Count one connection of `kind` (`streams` or `subscribers`) while the context is open.

        Raises `HttpError` if the server is stopping or `limits.streams` is reached.
        """
        self._check_capacity(kind)
        self._connection_counts[kind] += 1
        try:
            yield
        finally:
            self._connection_counts[kind] -= 1

    @contextlib.contextmanager
    def open_stream(self, name: str, send_reply: Callable[[Reply], None]) -> Iterator[Stream]:
        """Yield a new stream called `name`, and serve it while the context is open.

        Each row is recorded before it is passed to `send_reply`.
        """

        def record_and_send_reply(reply: Reply) -> None:
            if self._recorder and "video" in reply:
                try:
                    self._recorder.add_row(reply, self.metadata)
                except OSError as error:  # Clients rely on every delivered row being recorded.
                    self.metrics.record_failures.inc()
                    reply = {"frame": reply["frame"], "error": f"Cannot record: {error.strerror}."}
            send_reply(reply)

        limits = self.settings.limits
        roi = self.settings.roi
        stream = Stream(name, self.scheduler, self.metrics, limits, record_and_send_reply, roi)
        stream_task = asyncio.create_task(stream.serve_frames())
        self._stream_tasks.add(stream_task)
        try:
            with self.metrics.streams.track_inprogress():
                yield stream
        finally:
            stream_task.cancel()
            self._stream_tasks.remove(stream_task)

    def add_camera(self, name: str, address: RtspAddress) -> PulledCamera:
        """Start pulling `address` as the camera `name` and return it, or raise `HttpError`."""
        if not address.is_allowed(self.settings.cameras.allow):
            raise HttpError(
                403,
                "The camera's host is not allowed. "
                "The operator can allow it with --allow-camera HOST, or cameras.allow.",
            )
        if name in self.cameras:
            raise HttpError(409, f"A camera named {name} already exists. Remove it first.")
        self._check_capacity("streams")
        self.cameras[name] = self._start_camera(name, address)
        self._save_camera_addresses()
        return self.cameras[name]

    def get_camera(self, name: str) -> PulledCamera:
        """Return the camera `name`, or raise `HttpError` with status 404."""
        if name not in self.cameras:
            raise HttpError(404, "Unknown camera name. GET /v1/cameras lists the cameras.")
        return self.cameras[name]

    async def remove_camera(self, name: str) -> None:
        camera = self.get_camera(name)
        del self.cameras[name]
        self._save_camera_addresses()
        await camera.close()

    async def close(self) -> None:
        """Close all streams and commit the spooled rows. Every caller waits for completion."""
        self._shutdown_task = self._shutdown_task or asyncio.create_task(self._run_shutdown())
        await self._shutdown_task

    async def _run_shutdown(self) -> None:
        self.shutdown_event.set()
        for task in (self._watch_task, *self._stream_tasks):
            task.cancel()
        await asyncio.gather(*(camera.close() for camera in self.cameras.values()))
        recorder = self._recorder
        self._recorder = None
        if recorder:
            await asyncio.to_thread(recorder.close)

    def _check_capacity(self, kind: str) -> None:
        if self.shutdown_event.is_set():
            raise HttpError(503, "The server is stopping.")
        max_count = self.settings.limits.streams
        camera_count = len(self.cameras) if kind == "streams" else 0
        if self._connection_counts[kind] + camera_count >= max_count:
            raise HttpError(
                503, f"The server has reached its limit of {max_count} {kind} (limits.streams)."
            )

    def _start_camera(self, name: str, address: RtspAddress) -> PulledCamera:
        return PulledCamera(name, address, self.settings, self.open_stream)

    def _save_camera_addresses(self) -> None:
        self._save_cameras({name: camera.address for name, camera in self.cameras.items()})
