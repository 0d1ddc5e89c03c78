"""Scheduling of one video's spans on worker slots, and in-order joining of their rows."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from uvos_stream.job.assembler import Shard, ShardAssembler
from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.joiner import BlockJoiner
from uvos_stream.job.resume import format_cause
from uvos_stream.job.span import Span, SpanRows
from uvos_stream.job.summary import Outcome
from uvos_stream.looks.guide import Guide
from uvos_stream.looks.seam import Seam, Survey

MAX_SPAN_BLOCKS = 16
"""The block limit of a span. Each span decodes a lead-in, so long spans have less overhead."""
MAX_PARALLEL_SPAN_BLOCKS = 8
"""The limit when a video's spans run in parallel, where a speculative span may be discarded."""


class WorkerSlot[VideoRef](Protocol):
    """The workers that process one span. `VideoRef` is their handle to an `IndexedVideo`."""

    async def begin_span(self, video: VideoRef, span: Span, edges: tuple[int, ...], /) -> Survey:
        """Start `span` of `video`, and return the keyframe pass of its first block.

        `edges` are the end positions of the shards that end within `span`.
        """

    async def set_overlap_masks(self, masks: Seam, /) -> Survey:
        """Apply `masks` to a span that began without them, and return its updated keyframe pass."""

    async def advance_span(self, duration_s: float, /) -> SpanRows:
        """Track up to the next shard edge or for about `duration_s`, and return the new rows."""


class SlotProvider[VideoRef](Protocol):
    """A pool of worker slots, with the scheduling parameters for one video."""

    @property
    def slots_per_video(self) -> int:
        """The maximum number of slots that one video uses concurrently."""

    @property
    def frames_per_slot(self) -> float:
        """The job's remaining frame count divided by its slot count."""

    @property
    def report_interval_s(self) -> float:
        """The target duration of one `advance_span` call."""

    @property
    def thread_count(self) -> int:
        """The number of inference threads for one span."""

    def acquire_slot(self) -> AbstractAsyncContextManager[WorkerSlot[VideoRef]]:
        """Return a context manager that waits for an idle slot and releases it on exit."""


class _RunningSpan:
    """The driver-side state of a scheduled span whose rows are not all joined yet."""

    def __init__(self, blocks: list[range]) -> None:
        self.blocks = blocks
        self.start, self.stop = blocks[0].start, blocks[-1].stop
        self.results = asyncio.Queue[SpanRows | Exception]()
        self.buffered_row_count = 0
        self.slot_acquired = asyncio.Event()
        self.closing_masks_ready = asyncio.Event()
        self.closing_masks: Seam | None = None
        self.task: asyncio.Task[None]

    def record_keyframe_pass(self, keyframe_pass: Survey) -> None:
        """Publish the closing overlap masks if `keyframe_pass` is that of the span's last block."""
        if keyframe_pass.block.stop == self.stop:
            self.closing_masks = keyframe_pass.closing
            self.closing_masks_ready.set()


class ActiveVideo:
    """A video that a job is processing.

    For a resumed video, the constructor reads the resume state from committed shards.
    """

    def __init__(self, indexed_video: IndexedVideo, assembler: ShardAssembler) -> None:
        self.indexed_video = indexed_video
        self.assembler = assembler
        blocks, states = assembler.find_missing_blocks(indexed_video.blocks)
        self.joiner = BlockJoiner(indexed_video.sampled_frames, blocks, states, indexed_video.hints)
        self.prompted_tracks: Guide | None = None
        self._running_spans: deque[_RunningSpan] = deque()
        self._should_speculate = True

    @property
    def buffered_row_count(self) -> int:
        """The number of rows that are buffered until the preceding spans are joined."""
        return sum(span.buffered_row_count for span in self._running_spans)

    def get_next_shard_index(self) -> int:
        """Return the index of the shard that the next joined row belongs to."""
        blocks = self.joiner.blocks
        return self.assembler.get_shard_index(
            max(self.joiner.position, blocks[0].start if blocks else 0)
        )

    def close(self, failure: str | None = None) -> Outcome:
        """Finalize the video's record and return its outcome. `failure` marks it as failed."""
        record = self.assembler.close(failure)
        warning = None if self.assembler.plan.frame_count else "none of its frames is sampled"
        if self.indexed_video.source.has_grown():
            warning = "it is still being written. Run again for the remaining frames"
        hint_warnings = self.prompted_tracks.missed if self.prompted_tracks else []
        cause = "; ".join(filter(None, (record.cause, warning, *hint_warnings)))
        return Outcome(record.video, record.status, cause or None)

    async def iter_completed_shards[VideoRef](
        self, slots: SlotProvider[VideoRef], video_ref: VideoRef
    ) -> AsyncGenerator[list[Shard]]:
        """Run the remaining blocks on `slots`, and yield the shards that each result completes.

        The first error cancels all running spans and is raised. A new call resumes from the last
        joined block. `video_ref` is the slots' handle to `indexed_video`.
        """
        blocks = deque(self.joiner.blocks)
        running_spans = self._running_spans
        try:
            while self.joiner.blocks:
                while blocks and self._can_start_span(slots.slots_per_video):
                    span = _RunningSpan(self._pop_span_blocks(blocks, slots))
                    previous_span = running_spans[-1] if running_spans else None
                    span.task = asyncio.create_task(
                        self._run_span(span, previous_span, slots, video_ref)
                    )
                    running_spans.append(span)
                try:
                    result = await asyncio.wait_for(
                        running_spans[0].results.get(), slots.report_interval_s / 4
                    )
                except TimeoutError:  # `slots_per_video` may have increased.
                    continue
                if isinstance(result, Exception):
                    raise result
                if self.joiner.can_join(result.keyframe_passes[0]):
                    yield self._join_rows(result)
                else:
                    self._cancel_spans()
                    blocks = deque(self.joiner.blocks)
                    self._should_speculate = False
        finally:
            self._cancel_spans()

    def _can_start_span(self, slot_count: int) -> bool:
        """Return True if fewer than `slot_count` spans are unfinished and the buffer has capacity.

        The limit of `2 * slot_count` unjoined spans bounds the buffered rows while the first span
        is stalled.
        """
        unfinished_count = sum(not span.task.done() for span in self._running_spans)
        return unfinished_count < slot_count and len(self._running_spans) < 2 * slot_count

    def _pop_span_blocks[VideoRef](
        self, blocks: deque[range], slots: SlotProvider[VideoRef]
    ) -> list[range]:
        """Remove the consecutive blocks of the next span from `blocks`, and return them.

        Spans get shorter towards the end of the job, so that all slots finish at the same time.
        """
        max_block_count = (
            MAX_SPAN_BLOCKS
            if slots.slots_per_video == 1
            else MAX_PARALLEL_SPAN_BLOCKS
            if self._should_speculate
            else 1
        )
        block_count = min(round(slots.frames_per_slot / len(blocks[0])), max_block_count)
        span_blocks = [blocks.popleft()]
        while len(span_blocks) < block_count and blocks and blocks[0].start == span_blocks[-1].stop:
            span_blocks.append(blocks.popleft())
        return span_blocks

    async def _run_span[VideoRef](
        self,
        span: _RunningSpan,
        previous_span: _RunningSpan | None,
        slots: SlotProvider[VideoRef],
        video_ref: VideoRef,
    ) -> None:
        """Track `span` on a slot, and put its rows or its exception into `span.results`."""
        prompted_tracks = self.prompted_tracks and self.prompted_tracks.from_position(
            span.start - self.indexed_video.lead_in
        )
        edges = self.assembler.get_edges_in_range(span.start, span.stop)
        try:
            # Acquire slots in span order. Otherwise later spans could hold every slot while they
            # wait for `previous_span`, which is a deadlock.
            if previous_span:
                await previous_span.slot_acquired.wait()
            async with slots.acquire_slot() as slot:
                span.slot_acquired.set()
                overlap_masks = self.joiner.get_overlap_masks(span.start)
                if overlap_masks is None and previous_span:
                    overlap_masks = previous_span.closing_masks
                request = Span(
                    span.start, span.stop, overlap_masks, prompted_tracks, slots.thread_count
                )
                keyframe_pass = await slot.begin_span(video_ref, request, edges)
                if (
                    overlap_masks is None
                    and previous_span
                    and not (self._should_speculate and previous_span.blocks[1:])
                ):
                    await previous_span.closing_masks_ready.wait()
                    assert previous_span.closing_masks is not None
                    keyframe_pass = await slot.set_overlap_masks(previous_span.closing_masks)
                position = span.start
                while position < span.stop:
                    span.record_keyframe_pass(keyframe_pass)
                    span_rows = await slot.advance_span(slots.report_interval_s)
                    keyframe_pass = span_rows.keyframe_passes[-1]
                    position = span_rows.stop
                    span.buffered_row_count += len(span_rows.rows)
                    span.results.put_nowait(span_rows)
                span.record_keyframe_pass(keyframe_pass)
        except Exception as error:
            span.results.put_nowait(error)

    def _join_rows(self, span_rows: SpanRows) -> list[Shard]:
        """Join `span_rows` of the first running span, and return the shards that they complete."""
        first_span = self._running_spans[0]
        first_span.buffered_row_count -= len(span_rows.rows)
        if span_rows.stop == first_span.stop:
            self._running_spans.popleft()
        if span_rows.damage:
            self.assembler.record_damage(format_cause(span_rows.damage, self.indexed_video.source))
        joined_batches = self.joiner.add_rows(span_rows)
        return [shard for rows in joined_batches for shard in self.assembler.add_rows(rows)]

    def _cancel_spans(self) -> None:
        while self._running_spans:
            self._running_spans.pop().task.cancel()
