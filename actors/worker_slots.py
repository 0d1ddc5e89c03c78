"""Worker slots and their actors. Ray colocates the actors of each group and restarts dead ones."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from uvos_stream.actors.calls import (
    ActorClient,
    ActorRole,
    HeartbeatActor,
    ObjectRef,
    to_call_argument,
    wait_for_result,
)
from uvos_stream.actors.nodes import NodeReport, is_node_lost
from uvos_stream.actors.placement import Placement
from uvos_stream.actors.workers import CrfActor, DecodeActor, JobContext, ModelActor, SlotActors
from uvos_stream.job.retries import WorkerError
from uvos_stream.job.span import Span, SpanRows

if TYPE_CHECKING:
    from uvos_stream.hints import Hint
    from uvos_stream.job.indexed_video import IndexedVideo
    from uvos_stream.looks.guide import Guide
    from uvos_stream.looks.seam import Seam, Survey
    from uvos_stream.masks.records import ShardPlan
    from uvos_stream.video.source import Source

_MODEL_CPU_FRACTION = 0.8
"""The fraction of a group's CPUs that its model actors reserve."""
_STAGE_CPU_FRACTION = 0.1
"""The fraction that its decode actors reserve. Its CRF actors reserve the same fraction."""


class WorkerGroup:
    """The worker slots of one CPU or GPU, in a single-bundle placement group.

    A single bundle keeps decoded frames on one node. The group has no actors until the pool
    determines that the node has enough memory to start a slot.
    """

    def __init__(self, placement: Placement, hang_s: float) -> None:
        self.placement_group = ray.util.placement_group([placement.bundle])
        self.is_closed = False
        self.node_id: str | None = None
        """None until Ray has placed the group and the node's memory has been measured."""
        self._placement = placement
        self._model_actors: dict[int, ActorClient[ModelActor]] = {}
        self.slots = [
            WorkerSlot(self, index, index % placement.models_per_group, hang_s)
            for index in range(placement.slots_per_group)
        ]

    @property
    def is_active(self) -> bool:
        return bool(self._model_actors)

    @property
    def idle_start_time(self) -> float:
        """The latest `idle_start_time` among the group's slots."""
        return max(slot.idle_start_time for slot in self.slots)

    def get_started_slots(self, model_index: int) -> list[WorkerSlot]:
        return [slot for slot in self.slots if slot.is_started and slot.model_index == model_index]

    def start_slot(self, slot: WorkerSlot) -> None:
        """Create the decode and CRF actors of `slot`, and its model actor if none exists yet."""
        model_count = self._placement.models_per_group
        slot_count = self._placement.slots_per_group
        if slot.model_index not in self._model_actors:
            self._model_actors[slot.model_index] = self._create_actor(
                ModelActor,
                _MODEL_CPU_FRACTION / model_count,
                gpu_count=self._placement.bundle.get("GPU", 0) / model_count,
                thread_count=len(range(slot.model_index, slot_count, model_count)),
            )
        slot.model = self._model_actors[slot.model_index]
        slot.decoder = self._create_actor(DecodeActor, _STAGE_CPU_FRACTION / slot_count)
        slot.crf = self._create_actor(CrfActor, _STAGE_CPU_FRACTION / slot_count)
        slot.is_started = True

    def stop_slot(self, slot: WorkerSlot) -> None:
        """Kill the actors of the idle `slot`, except a model actor that another slot uses."""
        slot.mark_stopped()
        ray.kill(slot.decoder.handle)
        ray.kill(slot.crf.handle)
        if self.get_started_slots(slot.model_index):
            slot.model.submit_call(ModelActor.discard_span, slot.index)
        else:
            ray.kill(self._model_actors.pop(slot.model_index).handle)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._model_actors.clear()
            for slot in self.slots:
                slot.mark_stopped()
            ray.util.remove_placement_group(self.placement_group)

    def _create_actor[A](
        self, actor_class: type[A], cpu_fraction: float, gpu_count: float = 0, thread_count: int = 1
    ) -> ActorClient[A]:
        cpu_count = cpu_fraction * self._placement.bundle["CPU"]
        # Round down to Ray's resolution of 1e-4, so that the total does not exceed the bundle.
        remote_class = actor_class.options(  # type: ignore[attr-defined]  # `ray.remote` adds it.
            scheduling_strategy=PlacementGroupSchedulingStrategy(self.placement_group),
            num_cpus=math.floor(cpu_count * 1e4) / 1e4,
            num_gpus=math.floor(gpu_count * 1e4) / 1e4,
            max_concurrency=thread_count,
        )
        return ActorClient(remote_class.remote())


class WorkerSlot:
    """A decode actor, one thread of a model actor and a CRF actor, which process one span.

    The methods that forward a call to an actor are documented on the actor's class.
    """

    model: ActorClient[ModelActor]
    decoder: ActorClient[DecodeActor]
    crf: ActorClient[CrfActor]

    def __init__(self, group: WorkerGroup, index: int, model_index: int, hang_s: float) -> None:
        self.group = group
        self.index = index
        self.model_index = model_index
        self._hang_s = hang_s
        self.is_started = False
        self.peak_span_bytes = 0
        self.max_pixel_count: int | None = None
        """The pixel count of the largest frame that memory is reserved for."""
        self.node_id: str | None = None
        """None until the slot's actors have loaded, and after a `WorkerError`."""
        self.idle_start_time = -math.inf
        """A `time.monotonic()` value; `inf` while in use, and `-inf` while stopped or loading."""
        self.call_task: asyncio.Task[Any] | None = None

    @property
    def model_key(self) -> tuple[WorkerGroup, int]:
        return self.group, self.model_index

    def mark_stopped(self) -> None:
        self.is_started = False
        self.peak_span_bytes = 0
        self.idle_start_time = -math.inf

    async def load_actors(self, job_ref: ObjectRef[JobContext], thread_count: int) -> str:
        """Wait for Ray to start or restart the slot's actors, and return their node's id."""
        slots = self.group.get_started_slots(self.model_index)
        slot_actors = {slot.index: SlotActors(slot.decoder, slot.crf) for slot in slots}
        job = to_call_argument(job_ref)
        node_ids = await asyncio.gather(
            self.model.submit_call(ModelActor.load_stage, job, slot_actors, thread_count),
            self.decoder.submit_call(DecodeActor.load_stage, job),
            self.crf.submit_call(CrfActor.load_stage, job),
        )
        return node_ids[0]

    async def inspect_node(self, paths: list[str], should_check_gpu: bool) -> NodeReport:
        return await self.model.submit_call(ModelActor.inspect_node, paths, should_check_gpu)

    async def open_video(
        self, source: Source, hints: Sequence[Hint], plan: ShardPlan | None
    ) -> IndexedVideo:
        result_ref = self.decoder.submit_call(DecodeActor.open_video, source, hints, plan)
        return await self._wait_for_actor("decoder", self.decoder, result_ref)

    async def track_hints(self, video_ref: ObjectRef[IndexedVideo], thread_count: int) -> Guide:
        video = to_call_argument(video_ref)
        return await self._wait_for_model(
            self.model.submit_call(ModelActor.track_hints, self.index, video, thread_count)
        )

    async def begin_span(
        self, video_ref: ObjectRef[IndexedVideo], span: Span, shard_edges: Sequence[int]
    ) -> Survey:
        video = to_call_argument(video_ref)
        span = replace(span, max_pixel_count=self.max_pixel_count)
        return await self._wait_for_model(
            self.model.submit_call(ModelActor.begin_span, self.index, video, span, shard_edges)
        )

    async def set_overlap_masks(self, overlap_masks: Seam) -> Survey:
        return await self._wait_for_model(
            self.model.submit_call(ModelActor.set_overlap_masks, self.index, overlap_masks)
        )

    async def advance_span(self, duration_s: float) -> SpanRows:
        return await self._wait_for_model(
            self.model.submit_call(ModelActor.advance_span, self.index, duration_s)
        )

    async def _wait_for_model[T](self, result_ref: ObjectRef[T]) -> T:
        return await self._wait_for_actor("model", self.model, result_ref, self.index)

    async def _wait_for_actor[T](
        self,
        role: ActorRole,
        actor: ActorClient[HeartbeatActor],
        result_ref: ObjectRef[T],
        slot_index: int = 0,
    ) -> T:
        """Return the value of `result_ref`. A failure on a lost node is reported as node loss."""

        async def monitor_call() -> T:
            try:
                return await wait_for_result(role, actor, result_ref, self._hang_s, slot_index)
            except WorkerError:
                node_id = self.node_id
                self.node_id = None
                if node_id and await is_node_lost(node_id):
                    raise WorkerError("node", "its node was lost", node_id) from None
                raise

        self.call_task = asyncio.create_task(monitor_call())
        # Unlike a direct `await`, `asyncio.wait` does not propagate cancellation to the task.
        await asyncio.wait([self.call_task])
        return self.call_task.result()
