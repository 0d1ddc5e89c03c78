"""The batch driver, which plans each video, commits its shards and retries failed work."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import aclosing, nullcontext

from uvos_stream.actors.calls import put_object
from uvos_stream.actors.capacity import CapacityMonitor
from uvos_stream.actors.metrics import JobMetrics
from uvos_stream.actors.placement import Placement
from uvos_stream.actors.slot_pool import SlotPool, VideoSlotProvider
from uvos_stream.errors import InputError
from uvos_stream.job.active_video import ActiveVideo
from uvos_stream.job.assembler import compute_shard_edges, open_assembler
from uvos_stream.job.input_queue import InputQueue
from uvos_stream.job.memory_estimate import FrameSizeError, VideoShape
from uvos_stream.job.progress import Progress
from uvos_stream.job.resume import ResumeDecision, format_cause
from uvos_stream.job.retries import MAX_LOST_NODES, RetryBudget, WorkerError
from uvos_stream.job.settings import JobSettings
from uvos_stream.job.summary import Outcome
from uvos_stream.models.file import ModelFile
from uvos_stream.video.source import Source

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.1
_VIDEOS_PER_SLOT = 2  # One video can be segmented while the other is being planned or written.


class Driver:
    """Runs an asyncio task for each video in flight, and sizes the slot pool to the workload."""

    def __init__(
        self,
        input_queue: InputQueue,
        progress: Progress,
        model: ModelFile,
        settings: JobSettings,
        placement: Placement,
    ) -> None:
        self._input_queue = input_queue
        self._progress = progress
        self._settings = settings
        self._tasks = asyncio.TaskGroup()
        self._pool = SlotPool(model, settings, placement, self._tasks)
        self._capacity = CapacityMonitor(placement)
        self._metrics = JobMetrics()
        self._in_flight_count = 0
        """The number of videos that are active or being opened."""
        self._active_videos: dict[ActiveVideo, VideoSlotProvider] = {}
        self._isolation_lock = asyncio.Lock()

    async def run_job(self, stop_event: threading.Event) -> None:
        """Process inputs until every input is closed or `stop_event` is set."""
        queue = self._input_queue
        is_first_video = True
        try:
            async with self._tasks:
                while not stop_event.is_set() and (self._in_flight_count or not queue.is_exhausted):
                    max_count = _VIDEOS_PER_SLOT * max(1, len(self._pool.ready_slots))
                    while self._in_flight_count < max_count and (decision := queue.pop_decision()):
                        self._tasks.create_task(self._segment_video(decision, is_first_video))
                        self._in_flight_count += 1
                        is_first_video = False
                    self._scale_pool()
                    await asyncio.sleep(_POLL_INTERVAL_S)
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        finally:
            for group in self._pool.groups:
                group.close()

    def _scale_pool(self) -> None:
        """Resize the pool for the remaining work, and update the progress and the metrics."""
        progress = self._progress
        pool = self._pool
        capacity = self._capacity
        progress.buffered_row_count = sum(video.buffered_row_count for video in self._active_videos)
        progress.record_sample()
        capacity.poll_cluster(pool.has_placed_group)
        queued_count = self._input_queue.queued_count
        opening_count = self._in_flight_count - len(self._active_videos)
        remaining_s = (
            progress.remaining_frame_count / progress.frames_per_second
            if progress.frames_per_second
            else 0
        )
        self._update_slot_quotas()
        span_sizes = {provider.span_bytes for provider in self._active_videos.values()}
        group_count = capacity.compute_group_count(self._count_remaining_blocks(), remaining_s)
        pool.scale_groups(group_count, capacity.resource_count, span_sizes)
        queue_depths = {
            "listed": queued_count,
            "open": opening_count,
            "waiting": pool.pending_request_count,
        }
        self._metrics.update_gauges(progress, pool.ready_slots, queue_depths)

    def _update_slot_quotas(self) -> None:
        video_count = self._in_flight_count + self._input_queue.queued_count
        self._pool.update_quotas(
            self._capacity.max_slot_count,
            video_count,
            self._count_remaining_blocks(),
            self._progress.remaining_frame_count,
        )

    def _count_remaining_blocks(self) -> int:
        """Return a lower bound on the remaining blocks, counting an unopened video as one."""
        opening_count = self._in_flight_count - len(self._active_videos)
        unopened_count = opening_count + self._input_queue.queued_count
        return unopened_count + sum(len(video.joiner.blocks) for video in self._active_videos)

    async def _segment_video(self, decision: ResumeDecision, is_first_video: bool) -> None:
        """Index and track the video of `decision`, commit its shards and report its outcome."""
        source = decision.source
        budget = RetryBudget(self._settings.shard.retries)
        try:
            open_result = await self._run_with_retries(
                source, budget, lambda: self._open_video(decision, is_first_video)
            )
        except InputError as error:
            cause = format_cause(error, source)
            open_result = ResumeDecision(source, decision.record, "fail", cause)
        if isinstance(open_result, ResumeDecision):
            self._progress.record_video(source.size, None)
            outcome = await asyncio.to_thread(self._input_queue.close_without_work, open_result)
        else:
            video = open_result
            self._progress.record_video(source.size, video.assembler.remaining_frame_count)
            self._active_videos[video] = VideoSlotProvider(
                self._pool, VideoShape.from_video(video.indexed_video)
            )
            self._update_slot_quotas()
            failure_cause = None
            try:
                await self._run_with_retries(
                    source, budget, lambda: self._track_video(video), video.get_next_shard_index
                )
            except InputError as error:
                failure_cause = format_cause(error, source)
            self._progress.record_rows(video.assembler.remaining_frame_count, 0)
            outcome = await asyncio.to_thread(video.close, failure_cause)
            del self._active_videos[video]
            if video.joiner.has_omitted_subjects:
                self._input_queue.summary.left_out.append(source.video)
            self._input_queue.report_outcome(outcome)
        self._metrics.video_counter.inc(tags={"status": outcome.status})
        self._in_flight_count -= 1

    async def _open_video(
        self, decision: ResumeDecision, is_first_video: bool
    ) -> ActiveVideo | ResumeDecision:
        """Index and plan the video. Return a `ResumeDecision` if it is not to be segmented."""
        source = decision.source
        record = decision.record
        output = self._input_queue.output
        plan = record.plan if record and decision.action == "resume" else None
        async with self._pool.acquire_slot() as slot:
            hints = output.resolve_hints(source.video, record)
            indexed_video = await slot.open_video(source, hints, plan)
        self._pool.check_memory(VideoShape.from_video(indexed_video))
        shard_edges = compute_shard_edges(
            len(indexed_video.sampled_frames), self._settings.shard.frames, is_first_video
        )
        open_result = await asyncio.to_thread(
            open_assembler, output, indexed_video, self._input_queue.root, shard_edges
        )
        if isinstance(open_result, ResumeDecision):
            return open_result
        return await asyncio.to_thread(ActiveVideo, indexed_video, open_result)

    async def _track_video(self, video: ActiveVideo) -> None:
        """Track `video`, restarting its spans with more memory when a larger frame is decoded.

        The video's index contains only the size of its first frame.
        """
        while True:
            try:
                return await self._track_spans(video, self._active_videos[video])
            except FrameSizeError as error:
                shape = self._active_videos[video].shape.grow_to_size(error.height, error.width)
                self._active_videos[video] = VideoSlotProvider(self._pool, shape)

    async def _track_spans(self, video: ActiveVideo, slot_provider: VideoSlotProvider) -> None:
        """Track the hints and then the remaining spans of `video`, and commit each shard."""
        assembler = video.assembler
        video_ref = put_object(video.indexed_video)
        if video.indexed_video.hints and video.joiner.blocks and not video.prompted_tracks:
            async with slot_provider.acquire_slot() as slot:
                thread_count = self._pool.hint_thread_count
                video.prompted_tracks = await slot.track_hints(video_ref, thread_count)
        remaining_count = assembler.remaining_frame_count
        added_count = assembler.added_row_count
        async with aclosing(video.iter_completed_shards(slot_provider, video_ref)) as shard_batches:
            async for shards in shard_batches:
                self._progress.record_rows(
                    remaining_count - assembler.remaining_frame_count,
                    assembler.added_row_count - added_count,
                )
                if assembler.added_row_count > added_count:
                    self._metrics.frame_counter.inc(assembler.added_row_count - added_count)
                remaining_count = assembler.remaining_frame_count
                added_count = assembler.added_row_count
                for shard in shards:
                    await asyncio.to_thread(assembler.commit_shard, shard)
                    self._metrics.shard_counter.inc()

    async def _run_with_retries[T](
        self,
        source: Source,
        budget: RetryBudget,
        run_attempt: Callable[[], Awaitable[T]],
        get_shard_index: Callable[[], int] = lambda: -1,
    ) -> T:
        """Return the result of `run_attempt`, or raise `InputError` once `budget` is exhausted."""
        while True:
            try:
                # Videos that are suspected of crashing nodes run one at a time, so that only the
                # video that causes the crashes fails.
                is_suspect = budget.is_suspect(get_shard_index())
                async with self._isolation_lock if is_suspect else nullcontext():
                    return await run_attempt()
            except WorkerError as error:
                self._metrics.failure_counter.inc(tags={"kind": error.kind})
                if not budget.record_failure(get_shard_index(), error):
                    node_loss_cause = f"{MAX_LOST_NODES} nodes were lost while processing it"
                    raise InputError(node_loss_cause if error.node else str(error)) from error
                self._input_queue.summary.retries += 1
                if not error.node:
                    log.warning(
                        "%s", Outcome(source.video, "retrying", format_cause(error, source))
                    )
