"""Runs through consecutive blocks of a video: buffers their frames, and chains their handovers."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from uvos_stream.looks.block_tracker import BlockTracker
from uvos_stream.looks.guide import Guide
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.schedule import AnchorFrame, LookSchedule
from uvos_stream.looks.seam import Seam, Survey
from uvos_stream.looks.view_segmenter import ViewSegmenter
from uvos_stream.models.runtime import Runtime
from uvos_stream.structures import Frame, MaskEstimate


class BatchTracker:
    """Takes what `schedule.read` yields, and gives an estimate for each frame of [start, stop).

    `start` is a block's edge, and `handover` the closing of the block before it. `next` is the
    position of the next estimate, and `stop` may be moved between calls. Subjects carry their
    block's keys, which `job/joiner.py` turns into ids.
    """

    def __init__(
        self,
        runtime: Runtime,
        schedule: LookSchedule,
        start: int,
        stop: int,
        total: int,
        cuts: Sequence[int] | None = None,
        handover: Seam | None = None,
        guide: Guide | None = None,
    ) -> None:
        self.schedule, self.total, self.cuts = schedule, total, cuts or []
        self.segmenter = ViewSegmenter(runtime, schedule.model, schedule.settings)
        self.next, self.stop = start, min(stop, total)
        self.frames: dict[int, RoiFrame] = {}
        self.anchors: dict[int, RoiFrame] = {}
        self._blocks = {block.start: block for block in schedule.blocks(total)}
        self.handover, self.guide, self._received = handover, guide, 0
        self._block = range(start, start)
        self._estimates: Iterator[MaskEstimate] = iter(())

    def push(self, frames: Iterable[Frame]) -> list[MaskEstimate]:
        """Add frames, and return all the estimates that they complete."""
        estimates = []
        for frame in frames:
            self.add(frame)
            while self.next < self.stop and not self.needs_frames:
                self.survey()
                estimates += self.take(len(self._block))
        return estimates

    def finish(self) -> list[MaskEstimate]:
        """The rest, once the frames have ended."""
        self.end()
        estimates = []
        while self.next < self.stop:
            self.survey()
            estimates += self.take(len(self._block))
        return estimates

    # The same, in steps short enough for an actor to report between them

    def add(self, frame: Frame) -> None:
        position, cropped = frame.info.position, RoiFrame(frame, self.schedule.settings.roi)
        if isinstance(frame, AnchorFrame):
            self.anchors.setdefault(position, cropped)  # The one that is here has its encoding.
        else:
            self.frames[position], self._received = cropped, position + 1

    def end(self) -> None:
        """Note that no more frames will come."""
        self._received = self.total

    @property
    def needs_frames(self) -> bool:
        """Whether the next block is due, and its frames are not all here."""
        block = self._blocks.get(self.next) if self.next == self._block.stop else None
        return bool(block and self._received < self.schedule.context(block, self.total).stop)

    def survey(self) -> Survey | None:
        """Start the next block, if it is due and its frames are here."""
        if self.next < self._block.stop or self.next >= self.stop or self.needs_frames:
            return None
        schedule, block, handover = self.schedule, self._blocks[self.next], self.handover
        context = schedule.context(block, self.total)
        # The same frames, whether or not the neighbouring blocks are tracked here too.
        frames = {
            n: frame
            for n, frame in self.frames.items()
            if n in block or (n in context and schedule.is_context(frame.info))
        }
        window_of = self._window_of if schedule.rule.is_anchored else None
        tracker = BlockTracker(
            self.segmenter, schedule, block, frames, window_of, handover, self.guide
        )
        self._block, self._estimates, self.handover = block, tracker.estimates(), tracker.closing
        return Survey(block, tracker.opening, tracker.closing, tracker.left_out, handover is None)

    def take(self, positions: int) -> list[MaskEstimate]:
        """The estimates of up to so many more positions of the block that is under way."""
        end = max(self.next, min(self.next + positions, self._block.stop, self.stop))
        decoded = sum(n in self.frames for n in range(self.next, end))
        estimates = list(islice(self._estimates, decoded))
        if self.next < end == self._block.stop:
            self._forget_block()
        self.next = end
        return estimates

    def _window_of(self, position: int) -> list[RoiFrame]:
        positions = self.schedule.window(position, self.cuts, self.total)
        return [self.anchors[n] for n in positions if n in self.anchors]  # those that decoded

    def _forget_block(self) -> None:
        """Keep only what later blocks need."""
        schedule, edge = self.schedule, self._block.stop
        oldest = max(edge - schedule.lead_in, 0)
        self._estimates = iter(())
        self.frames = {
            n: frame
            for n, frame in self.frames.items()
            if n >= edge or (n >= oldest and schedule.is_context(frame.info))
        }
        if self.anchors:
            needed = schedule.window(oldest, self.cuts, self.total)[0]
            self.anchors = {n: frame for n, frame in self.anchors.items() if n >= needed}
