"""Tracks the subjects through one block of a video, shot by shot."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count, zip_longest

from uvos_stream.looks.guide import Guide
from uvos_stream.looks.guided import GuidedShot
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.seam import Seam, covers
from uvos_stream.looks.shot_follower import ShotFollower
from uvos_stream.looks.shot_survey import ShotSurvey
from uvos_stream.looks.view_segmenter import ViewSegmenter
from uvos_stream.structures import MaskEstimate


class BlockTracker:
    """`frames` holds the block's frames that decoded, and some of its lead-in and lead-out.

    `window_of` gives the anchors of an anchored window, and `handover` is the `closing` of the
    block before. If the block finds all of those subjects by itself, the handover changes nothing.
    """

    def __init__(
        self,
        segmenter: ViewSegmenter,
        schedule: LookSchedule,
        block: range,
        frames: Mapping[int, RoiFrame],
        window_of: Callable[[int], list[RoiFrame]] | None,
        handover: Seam | None,
        guide: Guide | None,
    ) -> None:
        self.block, self._lead_in = block, schedule.lead_in
        self._segmenter, self._guide = segmenter, guide
        self._frames = [shot for shot in _shots(frames) if any(n in block for n in shot)]
        surveyed = self._frames if not guide or guide.automatic else []
        self._shots = [ShotSurvey(segmenter, schedule, shot, window_of) for shot in surveyed]
        self.opening, keys = Seam(), count(1)
        for shot in self._shots:
            shot.link(keys)
            if shot.positions[0] < block.start:
                self.opening = self._seam(shot, block.start)
                if handover and not covers(handover, self.opening):
                    given = dict(zip(keys, handover.masks().values(), strict=False))
                    shot.link(keys, given)
                    self.opening = Seam.of(given)
        across = [shot for shot in self._shots if shot.positions[-1] >= block.stop]
        self.closing = self._seam(across[0], block.stop) if across else Seam()
        self.left_out = any(shot.left_out for shot in self._shots)

    def estimates(self) -> Iterator[MaskEstimate]:
        for frames, shot in zip_longest(self._frames, self._shots):
            automatic = ShotFollower(shot).estimates(self.block) if shot else iter(())
            if not self._guide:
                yield from automatic
                continue
            masks = shot.masks(range(min(frames), max(frames) + 1)) if shot else {}
            guided = GuidedShot(self._segmenter, self._guide, frames, masks)
            yield from (
                guided.estimate(n, next(automatic, None)) for n in frames if n in self.block
            )

    def _seam(self, shot: ShotSurvey, edge: int) -> Seam:
        """With the look at the edge, the first to see what came in just before it."""
        return Seam.of(shot.masks(range(edge - self._lead_in, edge + 1)))


def _shots(frames: Mapping[int, RoiFrame]) -> list[dict[int, RoiFrame]]:
    """A change of size starts a shot too."""
    shots: list[dict[int, RoiFrame]] = []
    bounds = None
    for position, frame in sorted(frames.items()):
        if frame.info.cut or frame.bounds != bounds:
            shots.append({})
        shots[-1][position], bounds = frame, frame.bounds
    return shots
