"""A video's blocks, which frames get looks, and which frames a block needs.

Everything here counts positions from the video's start, never from a shard's, so that masks do
not depend on how a video is split.
"""

import math
from bisect import bisect_right
from collections.abc import Container, Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING

from uvos_stream.models.file import ModelFile
from uvos_stream.models.window import create_window_rule
from uvos_stream.settings import Settings
from uvos_stream.structures import Frame, FrameInfo

if TYPE_CHECKING:
    from uvos_stream.video.reader import VideoReader

MAX_STEP, MAX_WIDE_STEP = 8, 18
"""In frames. They bound a tracker's memory whatever the frame rate."""
CUE_RATE = 15
"""The motion cue compares frames about 1 / CUE_RATE seconds apart."""
BLOCK_S, MIN_BLOCK, MAX_BLOCK = 6, 48, 192
"""A block's length in seconds, and its bounds in frames."""
LEAD_IN_S, MIN_LEAD_IN = 3, 4


class AnchorFrame(Frame):
    """A frame sent out of order, ahead of those whose window it is in."""


class LookSchedule:
    """The strides of a video that has `rate` chosen frames a second."""

    def __init__(self, model: ModelFile, settings: Settings, rate: float) -> None:
        self.model, self.settings, looks = model.architecture, settings, settings.looks
        self.step = self.wide_step = 1
        if not self.model.side:
            self.step = max(round(min(rate / looks.per_second, MAX_STEP)), 1)
            steps = round(min(rate / looks.wide_per_second / self.step, MAX_WIDE_STEP))
            self.wide_step = self.step * min(max(steps, 1), MAX_WIDE_STEP // self.step)
        self.guide_step = max(self.step // 2, 1)
        """Hinted subjects are followed from look to look, with no word from the frames ahead."""
        self.cue_gap = min(max(round(rate / CUE_RATE), 1), 4)
        self.rule = create_window_rule(self.model, settings.window)
        self.radius = 0 if self.rule.is_anchored else self.wide_step * (settings.window.frames // 2)
        wide = self.wide_step
        wide_looks = max(round(BLOCK_S * rate / wide), math.ceil(MIN_BLOCK / wide))
        self.block_frames = wide * min(wide_looks, MAX_BLOCK // wide)
        lead_in = min(max(round(LEAD_IN_S * rate), MIN_LEAD_IN), MAX_BLOCK * self.step)
        self.lead_in = wide * math.ceil(lead_in / wide)
        """With `lead_out`, how far outside a block its tracker looks, in frames."""
        self.lead_out = self.radius + wide

    def blocks(self, total: int) -> list[range]:
        """The ranges of positions that are each tracked afresh. The last takes in a short rest."""
        size = self.block_frames
        starts = [n for n in range(0, total, size) if not n or 2 * (total - n) >= size]
        return [range(start, stop) for start, stop in pairwise([*starts, total])]

    def context(self, block: range, total: int) -> range:
        """A block with its lead-in and lead-out. Both end on a wide look, or with the video."""
        return range(max(block.start - self.lead_in, 0), min(block.stop + self.lead_out + 1, total))

    def is_context(self, info: FrameInfo) -> bool:
        """Whether a lead-in or lead-out holds a frame. Without its cuts, shots would merge.

        With the frames that its cue is from, a wide look is the same in both blocks that see it.
        """
        from_wide = min(info.position % self.wide_step, -info.position % self.wide_step)
        return info.cut or info.position % self.step == 0 or from_wide == self.cue_gap

    def guide_frames(
        self, reader: VideoReader, positions: range, hinted: Container[int]
    ) -> list[Frame]:
        """Those in which hinted subjects are looked for: every few, and both ends of each shot."""
        frames = chain(reader.iter_frames(positions.start, positions.stop + 1), [None])
        return [
            frame
            for frame, later in pairwise(frames)
            if frame
            and (n := frame.info.position) in positions
            and (
                not (n % self.guide_step and n % self.step and later)
                or n in hinted
                or frame.info.cut
                or later.info.cut
            )
        ]

    def window(self, position: int, cuts: Sequence[int], total: int) -> list[int]:
        """The frames that a look attends to. Only an anchored window needs the `cuts`."""
        shot = bisect_right(cuts, position)
        first, end = cuts[shot - 1] if shot else 0, cuts[shot] if shot < len(cuts) else total
        if self.rule.is_anchored:
            return self.rule.get_anchor_positions(position, range(first, end))
        start = position - position % self.wide_step - self.radius
        nearby = [start + n * self.wide_step for n in range(self.settings.window.frames)]
        return self.rule.select_positions(
            position, nearby, first, lambda n: hash((position, 0)) % n
        )

    def read(
        self, reader: VideoReader, start: int, stop: int, cuts: Sequence[int] | None = None
    ) -> Iterator[Frame]:
        """All that a `BatchTracker` of [start, stop) must be given, in order."""
        total, sent, span = len(reader), list[int](), range(start, stop)
        # A block is surveyed whole, even if only its first frames are wanted.
        last = next((block for block in self.blocks(total) if block.stop >= stop), span)
        span = range(start, last.stop)
        for position in self.context(span, total):
            anchors = self.window(position, cuts or [], total) if self.rule.is_anchored else []
            for anchor in anchors if anchors != sent else ():
                yield from (
                    AnchorFrame(f.info, f.pixels) for f in reader.iter_frames(anchor, anchor + 1)
                )
            sent = anchors
            for frame in reader.iter_frames(position, position + 1):
                if position in span or self.is_context(frame.info):
                    yield frame
