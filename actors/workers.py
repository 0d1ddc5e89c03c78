"""The decode, model and CRF actors of a batch job.

A model actor requests frames from decode actors and sends mask estimates to CRF actors. Each actor
imports its stage lazily, so that no process loads the libraries of another stage.
"""

import asyncio
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import ray

from uvos_stream.actors.calls import (
    ActorClient,
    ActorRole,
    HeartbeatActor,
    ObjectRef,
    create_crash_error,
    wait_for_result,
)
from uvos_stream.actors.nodes import NodeReport, inspect_node
from uvos_stream.storage import heartbeat

if TYPE_CHECKING:
    import pyarrow as pa

    from uvos_stream.hints import Hint
    from uvos_stream.job.decode_stage import Chunk
    from uvos_stream.job.indexed_video import IndexedVideo
    from uvos_stream.job.model_stage import ModelStage, SpanTracker
    from uvos_stream.job.settings import JobSettings
    from uvos_stream.job.span import Span, SpanRows
    from uvos_stream.looks.guide import Guide
    from uvos_stream.looks.seam import Seam, Survey
    from uvos_stream.masks.records import ShardPlan
    from uvos_stream.models.file import ModelFile
    from uvos_stream.models.runtime import Runtime
    from uvos_stream.structures import Frame, MaskEstimate
    from uvos_stream.video.source import Source

_MAX_PENDING_CRF_CALLS = 2
"""The number of CRF calls that a span may have in flight while the model continues."""
# `get_heartbeat_age` has a dedicated thread, so that it responds while all other threads are hung.
_restartable_actor = ray.remote(max_restarts=-1, concurrency_groups={"heartbeat": 1})


def _configure_method[F: Callable[..., object]](**options: object) -> Callable[[F], F]:
    """Return the decorator `ray.method(**options)`, typed to preserve the method's signature."""
    return ray.method(**options)


@dataclass(frozen=True)
class JobContext:
    """The job configuration that every actor receives."""

    model: "ModelFile"
    settings: "JobSettings"
    environment: dict[str, str]
    """The driver's environment variables that a decode actor needs to read a bucket."""


class _StageActor:
    """The base class of the actors, which implements lazy loading and heartbeats."""

    role: ActorRole

    def __init__(self) -> None:
        self._load_lock = threading.Lock()
        self._is_loaded = False
        self._thread_ids: dict[int, int] = {}
        """For each slot index, the thread that is running the slot's call."""

    def _ensure_loaded(self, job: JobContext, initialise_stage: Callable[[], object]) -> str:
        """Call `initialise_stage` once for each start or restart, and return the node's id."""
        with self._load_lock:
            if not self._is_loaded:
                import cv2

                cv2.setNumThreads(1)
                self._model = job.model
                self._settings = job.settings
                initialise_stage()
                self._is_loaded = True
        return ray.get_runtime_context().get_node_id()

    @_configure_method(concurrency_group="heartbeat")
    def get_heartbeat_age(self, slot_index: int) -> float:
        """Return the seconds since the slot's running call last made progress, or 0 if idle."""
        thread_id = self._thread_ids.get(slot_index)
        if thread_id is None:
            return 0
        return time.monotonic() - heartbeat.get_last_heartbeat(thread_id)

    @contextmanager
    def _monitor_call(self, slot_index: int = 0) -> Iterator[None]:
        """Register the current thread for `get_heartbeat_age` for the duration of the block."""
        if not self._is_loaded:  # Ray has restarted the actor since `load_stage`.
            raise create_crash_error(self.role)
        heartbeat.record_heartbeat()
        self._thread_ids[slot_index] = threading.get_ident()
        try:
            yield
        finally:
            del self._thread_ids[slot_index]


@_restartable_actor
class DecodeActor(_StageActor):
    """Indexes videos and decodes their frames for one worker slot."""

    role = "decoder"

    @_configure_method(max_task_retries=3)
    def load_stage(self, job: JobContext) -> str:
        """Load the decode stage if necessary, and return the node's id."""
        return self._ensure_loaded(job, lambda: self._import_stage(job.environment))

    def _import_stage(self, environment: dict[str, str]) -> None:
        from uvos_stream.job.decode_stage import DecodeStage, open_video

        os.environ.update(environment)
        self._open_video = open_video
        self._stage_class = DecodeStage

    def open_video(
        self, source: "Source", hints: "Sequence[Hint]", plan: "ShardPlan | None"
    ) -> "IndexedVideo":
        """Index `source`, validate `hints` against it and select its sampled frames."""
        with self._monitor_call():
            return self._open_video(source, self._model, self._settings, hints, plan)

    def read_chunk(
        self, video: "IndexedVideo | None" = None, start: int = 0, stop: int = 0
    ) -> "Chunk":
        """Return the next chunk of the span. Only a span's first call passes the arguments."""
        with self._monitor_call():
            if video:
                stage = self._stage_class(video, self._model, self._settings)
                self._chunks = stage.iter_chunks(start, stop)
            return next(self._chunks)

    def read_prompt_frames(self, video: "IndexedVideo | None", positions: range) -> "list[Frame]":
        """Return the frames at `positions` that hint tracking uses. Pass `video` only once."""
        with self._monitor_call():
            if video:
                self._stage = self._stage_class(video, self._model, self._settings)
            return self._stage.read_prompt_frames(positions)


@_restartable_actor
class CrfActor(_StageActor):
    """Converts mask estimates to rows for one worker slot."""

    role = "CRF"

    @_configure_method(max_task_retries=3)
    def load_stage(self, job: JobContext) -> str:
        """Load the CRF stage if necessary, and return the node's id."""
        return self._ensure_loaded(job, self._import_stage)

    def _import_stage(self) -> None:
        from uvos_stream.job.crf_stage import refine_estimates

        self._refine_estimates = refine_estimates

    def refine_estimates(
        self, estimates: "list[MaskEstimate]", video_name: str
    ) -> "pa.RecordBatch":
        with self._monitor_call():
            return self._refine_estimates(estimates, video_name, self._settings.crf)


@dataclass(frozen=True)
class SlotActors:
    """The actors that a model actor calls on behalf of one worker slot."""

    decoder: ActorClient[DecodeActor]
    crf: ActorClient[CrfActor]


class _HeartbeatRuntime:
    """A `Runtime` proxy that records a heartbeat on each use, so a slow pass is not a hang."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        heartbeat.record_heartbeat()
        return getattr(self._runtime, name)


@dataclass
class _SpanState:
    tracker: "SpanTracker"
    row_batches: "Iterator[SpanRows]"
    stop_positions: set[int]
    """The shard edges within the span, and the span's end."""


@_restartable_actor
class ModelActor(_StageActor):
    """Runs the model for several worker slots at once. The calls of one slot must be sequential."""

    role = "model"

    def __init__(self) -> None:
        super().__init__()
        self._slot_actors: dict[int, SlotActors] = {}
        self._span_states: dict[int, _SpanState] = {}
        self._get_stage = lru_cache(1)(self._create_stage)

    @_configure_method(max_task_retries=3)
    def load_stage(
        self, job: JobContext, slot_actors: dict[int, SlotActors], thread_count: int
    ) -> str:
        """Load the model if necessary, register `slot_actors` and return the node's id.

        `slot_actors` has an entry for the index of each started slot that uses this actor.
        """
        self._slot_actors.update(slot_actors)
        return self._ensure_loaded(job, lambda: self._get_stage(thread_count))

    def _create_stage(self, thread_count: int) -> "ModelStage":
        from uvos_stream.job.model_stage import ModelStage
        from uvos_stream.models.load import load_runtime

        runtime = _HeartbeatRuntime(load_runtime(self._model, self._settings, thread_count))
        return ModelStage(cast("Runtime", runtime), self._model, self._settings)

    def inspect_node(self, paths: list[str], should_check_gpu: bool) -> NodeReport:
        return inspect_node(paths, should_check_gpu)

    def discard_span(self, slot_index: int) -> None:
        """Free the frames of a span that a stopped slot left unfinished."""
        self._span_states.pop(slot_index, None)

    def track_hints(self, slot_index: int, video: "IndexedVideo", thread_count: int) -> "Guide":
        """Track the hints of `video` through their shots, and return the prompted tracks."""
        decoder = self._slot_actors[slot_index].decoder
        unsent_videos = [video]

        def read_frames(positions: range) -> "list[Frame]":
            first_call_video = unsent_videos.pop() if unsent_videos else None
            frames_ref = decoder.submit_call(
                DecodeActor.read_prompt_frames, first_call_video, positions
            )
            return _copy_frames(self._wait_for_actor("decoder", decoder, frames_ref))

        with self._monitor_call(slot_index):
            self._span_states.pop(slot_index, None)
            return self._get_stage(thread_count).track_hints(video, read_frames)

    def begin_span(
        self, slot_index: int, video: "IndexedVideo", span: "Span", shard_edges: Sequence[int]
    ) -> "Survey":
        """Start `span`, and return the keyframe pass of its first block.

        `shard_edges` are the stop positions of the shards that end within `span`.
        """
        with self._monitor_call(slot_index):
            self._span_states.pop(slot_index, None)
            tracker = self._get_stage(span.thread_count).create_span_tracker(
                video, span, self._iter_chunks(slot_index, video, span)
            )
        stop_positions = {*shard_edges, span.stop}
        row_batches = self._iter_rows(slot_index, tracker, video.source.video, stop_positions)
        self._span_states[slot_index] = _SpanState(tracker, row_batches, stop_positions)
        return tracker.keyframe_pass

    def set_overlap_masks(self, slot_index: int, overlap_masks: "Seam") -> "Survey":
        """Apply the previous block's `overlap_masks`, and return the updated keyframe pass."""
        with self._monitor_call(slot_index):
            self._span_states[slot_index].tracker.set_overlap_masks(overlap_masks)
        return self._span_states[slot_index].tracker.keyframe_pass

    def advance_span(self, slot_index: int, duration_s: float) -> "SpanRows":
        """Return the span's next rows, stopping at a shard edge or after about `duration_s`."""
        from uvos_stream.job.span import SpanRows

        with self._monitor_call(slot_index):
            state = self._span_states[slot_index]
            deadline = time.monotonic() + duration_s
            batches = [next(state.row_batches)]
            while batches[-1].stop not in state.stop_positions and time.monotonic() < deadline:
                batches.append(next(state.row_batches))
        if batches[-1].stop == max(state.stop_positions):
            del self._span_states[slot_index]
        return SpanRows.from_parts(batches)

    def _iter_chunks(
        self, slot_index: int, video: "IndexedVideo", span: "Span"
    ) -> "Iterator[Chunk]":
        """Yield the decoded chunks of `span`, prefetching one chunk."""
        from uvos_stream.job.memory_estimate import FrameSizeError

        decoder = self._slot_actors[slot_index].decoder
        chunk_ref: ObjectRef[Chunk] | None
        chunk_ref = decoder.submit_call(DecodeActor.read_chunk, video, span.start, span.stop)
        while chunk_ref is not None:
            chunk: Chunk = self._wait_for_actor("decoder", decoder, chunk_ref)
            for info in (frame.info for frame in chunk.frames):
                if span.max_pixel_count and info.height * info.width > span.max_pixel_count:
                    raise FrameSizeError(info.height, info.width)
            chunk_ref = None if chunk.is_last else decoder.submit_call(DecodeActor.read_chunk)
            yield replace(chunk, frames=_copy_frames(chunk.frames))

    def _iter_rows(
        self, slot_index: int, tracker: "SpanTracker", video_name: str, stop_positions: set[int]
    ) -> "Iterator[SpanRows]":
        """Send the estimates of `tracker` to the slot's CRF actor, and yield the rows in order."""
        from uvos_stream.job.span import SpanRows

        crf = self._slot_actors[slot_index].crf
        pending_calls: deque[tuple[Survey, int, ObjectRef[pa.RecordBatch]]] = deque()
        for position, estimates in tracker.iter_estimates(stop_positions):
            heartbeat.record_heartbeat()
            rows_ref = crf.submit_call(CrfActor.refine_estimates, estimates, video_name)
            pending_calls.append((tracker.keyframe_pass, position, rows_ref))
            # Flush at a block's end too, so that rows do not wait for the next keyframe pass.
            should_flush = (
                position in stop_positions or position == tracker.keyframe_pass.block.stop
            )
            while len(pending_calls) > (0 if should_flush else _MAX_PENDING_CRF_CALLS):
                keyframe_pass, stop, rows_ref = pending_calls.popleft()
                rows = self._wait_for_actor("CRF", crf, rows_ref)
                yield SpanRows([keyframe_pass], stop, rows, tracker.damage)

    def _wait_for_actor[T](
        self, role: ActorRole, actor: "ActorClient[HeartbeatActor]", result_ref: "ObjectRef[T]"
    ) -> "T":
        return asyncio.run(wait_for_result(role, actor, result_ref, self._settings.workers.hang_s))


def _copy_frames(frames: "list[Frame]") -> "list[Frame]":
    """Return copies of `frames` whose pixels are outside Ray's object store.

    A tracker retains its frames for seconds, which would pin their chunks in shared memory.
    """
    return [replace(frame, pixels=_copy_to_mapping(frame.pixels)) for frame in frames]


def _copy_to_mapping(pixels: np.ndarray) -> np.ndarray:
    """Return a copy of `pixels` in an anonymous mapping, which the OS reclaims when it is freed.

    malloc would retain it in the arena of whichever thread ran the call, beyond the slot's budget.
    """
    mapping = mmap.mmap(-1, pixels.nbytes, access=mmap.ACCESS_COPY)
    mapped_pixels = np.frombuffer(mapping, pixels.dtype).reshape(pixels.shape)
    mapped_pixels[:] = pixels
    return mapped_pixels
