"""The model stage, which tracks a video's hinted subjects and its spans."""

from collections.abc import Callable, Container, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.span import Span
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.guide import Guide, GuideMaker
from uvos_stream.looks.live_tracker import LiveTracker
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.seam import Seam, Survey, covers
from uvos_stream.models.file import ModelFile
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import Settings
from uvos_stream.structures import Frame, MaskEstimate

if TYPE_CHECKING:
    from uvos_stream.job.decode_stage import Chunk

_MAX_ESTIMATES_PER_BATCH = 16  # small, so that the CRF stage starts early


class ModelStage:
    """A factory of trackers that share one runtime. It is thread-safe."""

    def __init__(self, runtime: Runtime, model: ModelFile, settings: Settings) -> None:
        self._runtime = runtime
        self._model = model
        self._settings = settings

    def track_hints(
        self, video: IndexedVideo, read_frames: Callable[[range], list[Frame]]
    ) -> Guide:
        """Track the hinted subjects of `video`, and return the prompted tracks.

        `read_frames` returns `DecodeStage.read_prompt_frames` for a range of positions.
        """
        schedule = LookSchedule(self._model, self._settings, video.frame_rate)
        create_tracker = partial(LiveTracker.for_hints, self._runtime, self._model, self._settings)
        track_builder = GuideMaker(
            create_tracker, schedule, video.hints, video.hint_positions, len(video.sampled_frames)
        )
        frame_requests = track_builder.make()
        try:
            positions = next(frame_requests)
            while True:
                positions = frame_requests.send(read_frames(positions))
        except StopIteration as completion:
            return completion.value

    def create_span_tracker(
        self, video: IndexedVideo, span: Span, chunks: Iterator[Chunk]
    ) -> SpanTracker:
        schedule = LookSchedule(self._model, self._settings, video.frame_rate)
        frame_count = len(video.sampled_frames)
        start, stop = span.start, span.stop
        overlap_masks = span.overlap_masks
        prompted_tracks = span.prompted_tracks
        tracker = BatchTracker(
            self._runtime,
            schedule,
            start,
            stop,
            frame_count,
            video.cuts,
            overlap_masks,
            prompted_tracks,
        )
        return SpanTracker(tracker, chunks)


class SpanTracker:
    """The tracker of one span, which reads its frames from `chunks`.

    The constructor runs the first block's keyframe pass, speculatively if the overlap masks are not
    known yet.
    """

    def __init__(self, tracker: BatchTracker, chunks: Iterator[Chunk]) -> None:
        self._tracker = tracker
        self._chunks = chunks
        self.damage: str | None = None
        """A description of the decoding damage that has been detected so far, or None."""
        self._read_block()
        # The shallow copy shares the frames, and therefore their cached encodings.
        self._initial_tracker: BatchTracker | None = copy(tracker)
        self.keyframe_pass = self._run_keyframe_pass()
        """The keyframe pass of the current block."""

    def set_overlap_masks(self, overlap_masks: Seam) -> None:
        """Apply `overlap_masks` that arrived after the speculative keyframe pass.

        The pass is repeated if it lacks one of their subjects. No frame is decoded or encoded
        again.
        """
        assert self._initial_tracker
        if covers(overlap_masks, self.keyframe_pass.opening):
            self.keyframe_pass = replace(self.keyframe_pass, speculative=False)
        else:
            self._tracker = self._initial_tracker
            self._tracker.handover = overlap_masks
            self.keyframe_pass = self._run_keyframe_pass()

    def iter_estimates(
        self, edges: Container[int] = ()
    ) -> Iterator[tuple[int, list[MaskEstimate]]]:
        """Yield small batches of estimates as (stop position, estimates).

        No batch crosses a position in `edges`.
        """
        tracker = self._tracker
        self._initial_tracker = None
        while tracker.next < tracker.stop:
            if tracker.next == self.keyframe_pass.block.stop:
                self._read_block()
                self.keyframe_pass = self._run_keyframe_pass()
            batch_size = next(
                size
                for size in count(1)
                if size == _MAX_ESTIMATES_PER_BATCH or tracker.next + size in edges
            )
            estimates = tracker.take(batch_size)
            yield tracker.next, estimates

    def _read_block(self) -> None:
        while self._tracker.needs_frames:
            chunk = next(self._chunks)
            self.damage = chunk.damage
            for frame in chunk.frames:
                self._tracker.add(frame)
            if chunk.is_last:
                self._tracker.end()

    def _run_keyframe_pass(self) -> Survey:
        keyframe_pass = self._tracker.survey()
        assert keyframe_pass
        return keyframe_pass
