"""The model deployment, and the gateway's client for its replicas."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from uvos_stream.actors.live.base import prepare_replica
from uvos_stream.actors.live.client import DeploymentClient
from uvos_stream.errors import InputError
from uvos_stream.live.request import FrameRequest, FrameResponse
from uvos_stream.live.server.scheduler import ReplicaLostError
from uvos_stream.models.file import ModelFile
from uvos_stream.settings import Settings

FRAME_TIMEOUT_S = 60

type _FrameProcessor = Callable[[str, str, FrameRequest], Awaitable[FrameResponse | Exception]]


class ModelReplica:
    """Segments up to `slot_count` frames concurrently. On a GPU, the runtime batches them."""

    def __init__(self, model: ModelFile, settings: Settings, slot_count: int) -> None:
        # Imported here, so that the gateway does not load the model's libraries.
        from uvos_stream.live.server.segmenter import StreamSegmenter

        prepare_replica()
        self._replica_id: str = serve.get_replica_context().replica_id.unique_id
        self._segmenter = StreamSegmenter(model, settings, slot_count)
        self._slot_count = slot_count
        self._executor = ThreadPoolExecutor(slot_count)

    async def process_frame(
        self, replica_id: str, tracker_id: str, request: FrameRequest
    ) -> FrameResponse | Exception:
        """Segment the frame of `request` with the tracker `tracker_id`, if this is `replica_id`.

        Expected errors are returned, because Serve logs a traceback for each one that is raised.
        """
        if replica_id != self._replica_id:
            return ReplicaLostError()
        try:
            return await asyncio.wrap_future(
                self._executor.submit(self._segmenter.process_frame, tracker_id, request)
            )
        except InputError as error:
            return error

    async def retain_trackers(self, tracker_ids: set[str]) -> tuple[str, int]:
        """Retain the trackers in `tracker_ids`, and return the replica's id and slot count."""
        self._segmenter.retain_trackers(tracker_ids)
        return self._replica_id, self._slot_count

    async def record_autoscaling_stats(self) -> dict[str, int]:
        return {"streams": len(self._segmenter)}


class ServeReplicaPool:
    """The `ReplicaPool` that is backed by a `ModelReplica` deployment."""

    def __init__(self, client: DeploymentClient[ModelReplica]) -> None:
        self._client = client
        self._frame_processors: dict[str, _FrameProcessor] = {}

    async def poll_replicas(self, tracker_ids: set[str]) -> dict[str, int]:
        try:
            broadcast = self._client.broadcast_call(ModelReplica.retain_trackers, tracker_ids)
            results = await broadcast.results_async(timeout_s=5, return_exceptions=True)
        except RayError, RayServeException:  # No replica is running.
            results = []
        slot_counts = dict(result for result in results if isinstance(result, tuple))
        self._frame_processors = {
            replica_id: self._frame_processors.get(replica_id)
            or self._client.bind_method(ModelReplica.process_frame, session_id=replica_id)
            for replica_id in slot_counts
        }
        return slot_counts

    async def process_frame(
        self, replica: str, tracker_id: str, request: FrameRequest
    ) -> FrameResponse:
        try:
            async with asyncio.timeout(FRAME_TIMEOUT_S):
                response = await self._frame_processors[replica](replica, tracker_id, request)
        except RayTaskError:
            raise
        except (RayError, RayServeException, TimeoutError) as error:
            raise ReplicaLostError from error
        if isinstance(response, Exception):
            raise response
        return response
