"""The pool of a job's worker slots, which starts and assigns those that fit in node memory."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache

import ray
from ray.exceptions import RayError, RayTaskError

from uvos_stream.actors.calls import put_object
from uvos_stream.actors.node_budget import NodeBudget
from uvos_stream.actors.node_memory import NodeMemory
from uvos_stream.actors.nodes import fetch_node_memory, get_declared_memory, log_gpu_fallback
from uvos_stream.actors.placement import Placement
from uvos_stream.actors.worker_slots import WorkerGroup, WorkerSlot
from uvos_stream.actors.workers import JobContext
from uvos_stream.errors import InputError, UvosError
from uvos_stream.job.memory_estimate import MemoryEstimator, VideoShape, format_bytes
from uvos_stream.job.retries import WorkerError
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import ModelFile
from uvos_stream.storage.files import get_forwarded_variables

log = logging.getLogger(__name__)

_MAX_REPORTS_PER_S = 10  # Summed over all slots, in addition to one report for each shard.
_IDLE_TIMEOUT_S = 10
_MAX_THREAD_COUNT = 4
_MAX_FAILED_STARTS = 3
_DEFAULT_VIDEO_SHAPE = VideoShape(1080, 1920, frame_rate=30, frame_count=1000)
"""The shape that determines how many slots start before the first video is open."""


@dataclass(eq=False)
class _SlotRequest:
    shape: VideoShape | None
    """None for a request to open a video, which needs no memory for a span."""
    span_bytes: int
    future: asyncio.Future[WorkerSlot] = field(default_factory=asyncio.Future)


class SlotPool:
    """Reserves worker groups, and starts, stops and assigns their slots.

    Its background tasks run in `tasks`, so an error in one of them stops the job.
    """

    def __init__(
        self,
        model: ModelFile,
        settings: JobSettings,
        placement: Placement,
        tasks: asyncio.TaskGroup,
    ) -> None:
        settings = settings.model_copy(update={"device": placement.device})
        self._job_ref = put_object(JobContext(model, settings, get_forwarded_variables()))
        self._placement = placement
        self._hang_s = settings.workers.hang_s
        self._tasks = tasks
        self.estimator = MemoryEstimator(model, settings, placement.device)
        self._memory_probes: dict[str, asyncio.Task[NodeMemory | None]] = {}
        self._budgets: dict[str, NodeBudget[WorkerSlot]] = {}
        self._requests: list[_SlotRequest] = []
        self._idle_slots: dict[WorkerSlot, asyncio.Event] = {}
        """Ordered by when each became idle. The event is set when it is released or stopped."""
        self._acquired_slots: dict[WorkerSlot, asyncio.Event] = {}
        self._span_last_seen: dict[int, float] = {}
        """For each span size in bytes, the last time at which a video of that size was open."""
        self._span_sizes = {0, self.estimator.estimate_span_bytes(_DEFAULT_VIDEO_SHAPE)}
        self._target_group_count = 0
        self._failed_start_count = 0
        self._has_warned_of_memory = False
        self._lost_node_ids = set[str | None]()
        self._gpu_warning_node_ids = set[str]()
        self.groups: list[WorkerGroup] = []
        self.slots_per_video = 1
        self.frames_per_slot = 0.0
        self.report_interval_s = 1.0
        self.thread_count = 1
        self.hint_thread_count = 1

    @property
    def ready_slots(self) -> list[WorkerSlot]:
        """The slots whose actors have loaded, whether idle or in use."""
        slots = (slot for group in self.groups for slot in group.slots)
        return [slot for slot in slots if slot.is_started and slot.node_id]

    @property
    def pending_request_count(self) -> int:
        return len(self._requests)

    def has_placed_group(self) -> bool:
        """Return True if Ray has placed at least one group on a node."""
        states = (
            ray.util.placement_group_table(group.placement_group)["state"] for group in self.groups
        )
        return bool(self.ready_slots) or "CREATED" in states

    def check_memory(self, shape: VideoShape | None) -> None:
        """Raise `InputError` if the cluster has nodes and a span of `shape` fits on none."""
        span_bytes = self.estimator.estimate_span_bytes(shape) if shape else 0
        if any(
            budget.slots and budget.can_fit_span(span_bytes) for budget in self._budgets.values()
        ):
            return
        if memory := self._placement.private_memory:
            limits = [memory.limit_bytes]
        else:
            limits = [
                (self._budgets[node_id].memory if node_id in self._budgets else memory).limit_bytes
                for node_id, memory in get_declared_memory(self._placement.resource).items()
            ]
        if limits and self.estimator.estimate_worker_bytes(span_bytes) > max(limits):
            location = self._placement.memory_location
            raise InputError(self.estimator.describe_shortage(shape, max(limits), location))

    @asynccontextmanager
    async def acquire_slot(self, shape: VideoShape | None = None) -> AsyncIterator[WorkerSlot]:
        """Wait for an idle slot whose node has the memory for a span of `shape`, and yield it."""
        request = _SlotRequest(shape, self.estimator.estimate_span_bytes(shape) if shape else 0)
        self._requests.append(request)
        self._dispatch_requests()
        try:
            # Shielded, so that a slot that is assigned during a cancellation is still released.
            yield await asyncio.shield(request.future)
        except WorkerError as error:
            if error.node and error.node not in self._lost_node_ids:
                self._lost_node_ids.add(error.node)
                log.warning("A node was lost. Its frames are rescheduled on other nodes.")
                for group in self.groups:
                    if group.node_id == error.node:
                        self._close_group(group)
            raise
        finally:
            if not request.future.done():
                self._requests.remove(request)
            elif not request.future.exception():
                self._acquired_slots.pop(request.future.result()).set()

    def update_quotas(
        self, slot_count: int, video_count: int, block_count: int, frame_count: int
    ) -> None:
        """Divide `slot_count` slots, less those that lack memory, among the remaining work.

        `video_count`, `block_count` and `frame_count` are the amounts that remain in the job.
        """
        placed_slots = [slot for budget in self._budgets.values() for slot in budget.slots]
        started_count = sum(slot.is_started for slot in placed_slots)
        stopped_count = len(placed_slots) - started_count
        usable_count = max(slot_count - stopped_count, min(started_count, slot_count), 1)

        def compute_thread_count(task_count: int) -> int:
            cores_per_task = slot_count // max(min(task_count, usable_count), 1)
            return min(max(cores_per_task, 1), _MAX_THREAD_COUNT)

        if self._placement.is_private and self._placement.device == "cpu":
            # Cores that no slot can use become model threads. Hints use one slot for each video.
            self.thread_count = compute_thread_count(block_count)
            self.hint_thread_count = compute_thread_count(video_count)
        self.slots_per_video = math.ceil(usable_count / max(video_count, 1))
        self.frames_per_slot = frame_count / usable_count
        self.report_interval_s = max(1, usable_count / _MAX_REPORTS_PER_S)

    def scale_groups(
        self, group_count: int, resource_count: int, span_sizes: Collection[int]
    ) -> None:
        """Request `group_count` groups. Those that Ray cannot place are demand for its autoscaler.

        `resource_count` is the number of CPUs or GPUs in the cluster, and `span_sizes` contains
        the size in bytes of one span of each open video.
        """
        self._target_group_count = group_count
        self._update_span_sizes(span_sizes)
        self.groups = [group for group in self.groups if not group.is_closed]
        group_count += self._count_replacements(resource_count)
        while len(self.groups) < group_count:
            self.groups.append(group := WorkerGroup(self._placement, self._hang_s))
            self._tasks.create_task(self._place_group(group))
        if surplus_count := len(self.groups) - group_count:
            groups = sorted(self.groups, key=lambda group: (group.is_active, group.idle_start_time))
            for group in groups[:surplus_count]:
                if time.monotonic() - group.idle_start_time > _IDLE_TIMEOUT_S:
                    self._close_group(group)
        self._reject_oversized_requests()
        self._dispatch_requests()
        for budget in self._budgets.values():
            self._start_slots(budget)

    def _count_replacements(self, resource_count: int) -> int:
        """Return the number of extra groups to request for those on nodes that lack memory.

        The unusable groups stay reserved, so that Ray places their replacements on other nodes.
        """
        active_count = sum(group.is_active for group in self.groups)
        is_capped = self._placement.max_group_count < resource_count
        required_count = 1 if is_capped else self._target_group_count
        if self._placement.is_private or active_count >= required_count:
            return 0
        empty_count = sum(bool(group.node_id) for group in self.groups) - active_count
        return max(min(empty_count, resource_count - self._target_group_count), 0)

    def _update_span_sizes(self, span_sizes: Collection[int]) -> None:
        """Record `span_sizes`, retaining recent sizes so that slots do not restart per video."""
        if span_sizes:
            now = time.monotonic()
            last_seen = self._span_last_seen | dict.fromkeys(span_sizes, now)
            self._span_last_seen = {
                size: timestamp
                for size, timestamp in last_seen.items()
                if now - timestamp < _IDLE_TIMEOUT_S
            }
            self._span_sizes = set(self._span_last_seen)
        else:
            self._span_sizes.add(0)

    def _get_expected_span_bytes(self, budget: NodeBudget[WorkerSlot]) -> int | None:
        """Return the largest recent span size that fits in `budget`, or None if none fits."""
        return max(filter(budget.can_fit_span, self._span_sizes), default=None)

    def _start_slots(self, budget: NodeBudget[WorkerSlot]) -> None:
        stopped_slots = [slot for slot in budget.slots if not slot.is_started]
        if not stopped_slots or (span_bytes := self._get_expected_span_bytes(budget)) is None:
            return
        active_count = sum(group.is_active for group in self.groups)
        # Sorting by index interleaves the groups, so that slots are spread over the node's GPUs.
        for slot in sorted(stopped_slots, key=lambda slot: slot.index):
            if not slot.group.is_active and active_count >= self._target_group_count:
                continue
            if budget.can_start_slot(slot, span_bytes):
                active_count += not slot.group.is_active
                slot.group.start_slot(slot)
                self._tasks.create_task(self._run_slot(slot))
            elif self._span_last_seen and not self._has_warned_of_memory:
                self._has_warned_of_memory = True
                log.warning(
                    "Memory limits concurrency: a worker needs %s, and its node has %s available. "
                    "A lower decode.side lets more run at once.",
                    format_bytes(self.estimator.estimate_worker_bytes(span_bytes)),
                    format_bytes(budget.memory.available_bytes),
                )

    def _reject_oversized_requests(self) -> None:
        """Fail the requests that fit on no node, for example after the largest node is lost."""
        for request in sorted(self._requests, key=lambda request: -request.span_bytes):
            try:
                return self.check_memory(request.shape)
            except InputError as error:
                self._requests.remove(request)
                request.future.set_exception(error)
        return None

    def _dispatch_requests(self) -> None:
        """Assign idle slots to requests in their order of arrival.

        A request that must wait blocks the nodes that it fits on, or small spans would starve it.
        """
        idle_by_node = defaultdict[NodeBudget[WorkerSlot], list[WorkerSlot]](list)
        get_expected_span_bytes = cache(self._get_expected_span_bytes)
        # LIFO order lets the groups of the least recently used slots reach `_IDLE_TIMEOUT_S`.
        for slot in reversed(list(self._idle_slots)):
            budget = self._budgets[str(slot.group.node_id)]
            span_bytes = get_expected_span_bytes(budget)
            if span_bytes is None or budget.is_oversized(slot, span_bytes):
                self._stop_slot(slot)
            else:
                idle_by_node[budget].append(slot)
        for request in list(self._requests):
            if not idle_by_node:
                return
            budgets = [budget for budget in idle_by_node if budget.can_fit_span(request.span_bytes)]
            if not any(
                self._assign_slot(request, budget, idle_by_node[budget]) for budget in budgets
            ):
                for budget in budgets:
                    del idle_by_node[budget]

    def _assign_slot(
        self, request: _SlotRequest, budget: NodeBudget[WorkerSlot], idle_slots: list[WorkerSlot]
    ) -> bool:
        """Assign one of `idle_slots` to `request` and return True, if its span fits in `budget`.

        The assigned slot and any evicted slots are removed from `idle_slots`.
        """
        if not idle_slots:
            return False
        slot = idle_slots[0]
        evicted_slots = budget.plan_evictions(slot, request.span_bytes, idle_slots)
        if evicted_slots != []:  # The slot with the highest peak needs the least additional memory.
            slot = max(idle_slots, key=lambda slot: slot.peak_span_bytes)
            evicted_slots = budget.plan_evictions(slot, request.span_bytes, idle_slots)
        if evicted_slots is None:
            return False
        for evicted_slot in evicted_slots:
            self._stop_slot(evicted_slot)
            idle_slots.remove(evicted_slot)
        idle_slots.remove(slot)
        self._acquired_slots[slot] = self._idle_slots.pop(slot)
        slot.idle_start_time = math.inf
        slot.peak_span_bytes = max(slot.peak_span_bytes, request.span_bytes)
        slot.max_pixel_count = request.shape.pixel_count if request.shape else None
        self._requests.remove(request)
        request.future.set_result(slot)
        return True

    def _stop_slot(self, slot: WorkerSlot) -> None:
        slot.group.stop_slot(slot)
        self._idle_slots.pop(slot).set()

    def _close_group(self, group: WorkerGroup) -> None:
        group.close()
        if group.node_id:
            budget = self._budgets[group.node_id]
            budget.slots = [slot for slot in budget.slots if slot.group is not group]
        for slot in group.slots:
            if slot in self._idle_slots:
                self._idle_slots.pop(slot).set()

    async def _place_group(self, group: WorkerGroup) -> None:
        """Wait for Ray to place `group`, and add its slots to their node's budget."""
        try:
            await group.placement_group.ready()
        except RayError:
            return self._close_group(group)
        node_id = ray.util.placement_group_table(group.placement_group)["bundles_to_node_id"].get(0)
        memory = self._placement.private_memory
        if node_id and not memory:
            if node_id not in self._memory_probes:
                self._memory_probes[node_id] = self._tasks.create_task(fetch_node_memory(node_id))
            if not (memory := await self._memory_probes[node_id]):
                self._memory_probes.pop(node_id, None)
        if group.is_closed or not node_id or not memory or node_id in self._lost_node_ids:
            return self._close_group(group)
        new_budget = NodeBudget[WorkerSlot](
            memory, self.estimator.model_bytes, self.estimator.slot_bytes
        )
        budget = self._budgets.setdefault(node_id, new_budget)
        budget.slots += group.slots
        group.node_id = node_id
        return self._start_slots(budget)

    async def _run_slot(self, slot: WorkerSlot) -> None:
        """Mark `slot` idle whenever its actors are loaded and no call runs, until it is stopped."""
        decoder = slot.decoder  # A slot that is stopped and restarted gets new actors and a task.
        slot.node_id = None
        while slot.is_started and slot.decoder is decoder:
            if not slot.node_id:
                slot.idle_start_time = -math.inf
                await self._load_slot(slot)
                continue
            slot.idle_start_time = time.monotonic()
            release_event = self._idle_slots[slot] = asyncio.Event()
            self._dispatch_requests()
            await release_event.wait()
            await asyncio.gather(*filter(None, [slot.call_task]), return_exceptions=True)

    async def _load_slot(self, slot: WorkerSlot) -> None:
        """Load the actors of `slot` and set its `node_id`, or close its group if that fails."""
        should_check_gpu = self._placement.device == "auto"
        try:
            node_id = await slot.load_actors(self._job_ref, self.thread_count)
            report = await slot.inspect_node(self._placement.required_paths, should_check_gpu)
        except RayError as error:
            self._failed_start_count += not slot.group.is_closed
            self._close_group(slot.group)
            cause = error.cause if isinstance(error, RayTaskError) else None
            if isinstance(cause, UvosError):
                raise UvosError(f"A model actor cannot start. {cause}") from error
            if self._failed_start_count > _MAX_FAILED_STARTS + len(self.groups):
                raise UvosError(
                    f"Actors cannot start: {repr(cause) if cause else 'they crash'}. Check that "
                    "each node has enough memory, and this version of uvos-stream."
                ) from error
            return
        # Ray moves a group from a lost node to another node, which has a different budget.
        if node_id != slot.group.node_id:
            self._close_group(slot.group)
            return
        report.check_paths(UvosError)
        if report.gpu_error and node_id not in self._gpu_warning_node_ids:
            self._gpu_warning_node_ids.add(node_id)
            log_gpu_fallback(report.hostname, report.gpu_error)
        slot.node_id = node_id
        self._failed_start_count = 0


@dataclass(eq=False)
class VideoSlotProvider:
    """The `SlotProvider` of one video. Each slot it acquires has memory for a span of `shape`."""

    pool: SlotPool
    shape: VideoShape

    def __post_init__(self) -> None:
        self.span_bytes = self.pool.estimator.estimate_span_bytes(self.shape)

    @property
    def slots_per_video(self) -> int:
        return self.pool.slots_per_video

    @property
    def frames_per_slot(self) -> float:
        return self.pool.frames_per_slot

    @property
    def report_interval_s(self) -> float:
        return self.pool.report_interval_s

    @property
    def thread_count(self) -> int:
        return self.pool.thread_count

    def acquire_slot(self) -> AbstractAsyncContextManager[WorkerSlot]:
        return self.pool.acquire_slot(self.shape)
