"""The first pass over the part of a shot that a block sees: its wide looks and its subjects."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from uvos_stream.looks.bars import picture_box
from uvos_stream.looks.camera import FIXED_SHIFT, STEADY_LOOKS, Camera
from uvos_stream.looks.motion import Cue, camera_shift, displacement, has_passer
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.standing import Standing
from uvos_stream.looks.track import Track
from uvos_stream.looks.view_segmenter import ViewSegmenter
from uvos_stream.looks.wide_look import WideLook
from uvos_stream.structures import BoxXYXY, EncodedView, FloatArray, Mask

SEAM_SIDE = 192
MAX_NAMED = 400
"""Views, in one block."""
Masks = Mapping[int, Mapping[int, Mask]]
"""By key and then by position, over the whole decoded frame, as a `Seam` holds them."""


class ShotSurvey:
    """`frames` are in order, and all of one shot. Both ends get a wide look."""

    def __init__(
        self,
        segmenter: ViewSegmenter,
        schedule: LookSchedule,
        frames: Mapping[int, RoiFrame],
        window_of: Callable[[int], list[RoiFrame]] | None,
    ) -> None:
        self.segmenter, self.schedule, self._window_of = segmenter, schedule, window_of
        self.positions, step = list(frames), schedule.wide_step
        ends = {self.positions[0], self.positions[-1]}
        self.wide_positions = [n for n in frames if n % step == 0 or n in ends]
        self._picture = picture_box([frames[n].pixels for n in self.wide_positions])
        self.frames = {n: frame.within(self._picture) for n, frame in frames.items()}
        self.same_as = {self.positions[0]: self.positions[0]}
        """For each wide look, the first since which nothing has changed."""
        self._shifts: dict[int, float] = {}
        for before, n in pairwise(self.wide_positions):
            self._plan(before, n)
        self.wide_positions = list(self.same_as)
        together, changed = segmenter.runtime.map_batched, sorted(set(self.same_as.values()))
        self._encodings = dict(zip(changed, together(self._encode, changed), strict=True))
        self.looks = self._wide_looks()
        self.subjects: list[Track] = []
        self.standings: dict[int, Standing] = {}
        self.left_out = False

    def link(self, keys: Iterator[int], given: Masks | None = None) -> None:
        """Find the `subjects`, or go on from those that are `given` in the first looks."""
        linker, known = self.segmenter.linker(keys), given or {}
        last_given = max((n for seen in known.values() for n in seen), default=-1)
        self.left_out = False
        for before, n in pairwise([self.positions[0], *self.wide_positions]):
            look = self.looks[n]
            if n <= last_given:
                if n % self.schedule.wide_step:
                    continue
                masks = {key: seen[n] for key, seen in known.items() if n in seen}
                linker.adopt(look, {key: self._in_picture(mask) for key, mask in masks.items()})
            elif self.same_as[n] != n and self.same_as[n] > last_given:
                linker.repeat(look)
            else:
                linker.step(look, partial(self.displacement, before, n))
                self.left_out |= linker.left_out

        linker.name(self.frames, MAX_NAMED)

        def ranked() -> list[Track]:
            return sorted(
                linker.subjects(), key=lambda one: (one.key not in known, -one.prominence)
            )

        for track in ranked():
            for later, n in pairwise(reversed(self.wide_positions)):
                if later == min(track.sightings) and track.key not in known:
                    linker.extend_back(track, self.looks[n], partial(self.displacement, later, n))
        linker.review()
        self.left_out |= not linker.name(self.frames, MAX_NAMED)  # those that were joined
        self.subjects, in_view = [], Counter[int]()
        for track in ranked():
            if max(in_view[n] for n in track.sightings) < self.schedule.settings.subjects.most:
                self.subjects.append(track)
                in_view.update(track.sightings.keys())
            else:
                self.left_out = True
        self.standings = {n: linker.standing(n, self.subjects) for n in self.wide_positions}

    def masks(self, positions: range) -> Masks:
        """The subjects at those of these positions that have a regular wide look."""
        frame = self.frames[self.positions[0]]
        scale = SEAM_SIDE / max(frame.decoded.width, frame.decoded.height)
        size = (
            max(round(scale * frame.decoded.width), 1),
            max(round(scale * frame.decoded.height), 1),
        )
        whole = frame.decoded.shift_edges(-frame.roi.left, -frame.roi.top)
        return {
            track.key: {
                n: sighting.over(whole, size) > 0.5
                for n, sighting in track.sightings.items()
                if n in positions and n % self.schedule.wide_step == 0
            }
            for track in self.subjects
        }

    def displacement(self, start: int, end: int) -> FloatArray:
        """In steps short enough for flow to keep up with what moves fast."""
        low, high = sorted((start, end))
        inside = self.positions[
            bisect_right(self.positions, low) : bisect_left(self.positions, high)
        ]
        gap = max(1, min(self.schedule.cue_gap, (high - low) // 4))
        chain = [low, *(n for n in inside if n % gap == 0), high]
        return displacement([self.frames[n].grey for n in chain[:: 1 if start < end else -1]])

    def context(self, position: int) -> tuple[Cue, list[EncodedView]]:
        cue = self.segmenter.cue(self.frames[position], self._neighbours(position))
        return cue, self._window(position)

    def _plan(self, before: int, after: int) -> None:
        """Add the wide look at `after`, and one between if something passes too fast for them."""
        frames, schedule, earlier = self.frames, self.schedule, self.same_as[before]
        same = schedule.settings.looks.skip_unchanged and frames[after].is_unchanged_from(
            frames[earlier]
        )
        inside = [n for n in range(before + 1, after) if n % schedule.cue_gap == 0 and n in frames]
        middle = inside[len(inside) // 2] if inside and not schedule.model.side else None
        greys = frames[before].grey, frames[after].grey
        shift = 0 if same else camera_shift(*greys)
        if shift < FIXED_SHIFT and middle and has_passer(greys[0], frames[middle].grey, greys[1]):
            self._plan(before, middle)
            self._plan(middle, after)
            return
        self._shifts[after] = shift
        self._shifts.setdefault(before, shift)
        self.same_as[after] = earlier if same else after

    def _in_picture(self, mask: Mask) -> FloatArray:
        frame = self.frames[self.positions[0]]
        return (
            frame.roi.rescale_edges(frame.decoded, BoxXYXY.from_image(mask))
            .crop_image(mask)
            .astype(np.float32)
        )

    def _neighbours(self, position: int) -> list[RoiFrame]:
        positions, gap = self.positions, self.schedule.cue_gap
        before = positions[max(bisect_right(positions, position - gap) - 1, 0)]
        after = positions[min(bisect_left(positions, position + gap), len(positions) - 1)]
        return [self.frames[n] for n in (before, after) if n != position]

    def _encode(self, position: int) -> tuple[EncodedView, Cue]:
        return self.segmenter.encode_wide(self.frames[position], self._neighbours(position))

    def _window(self, position: int) -> list[EncodedView]:
        if self._window_of and (anchors := self._window_of(position)):
            # An anchor's neighbours are not at hand.
            return [self.segmenter.encode_wide(one.within(self._picture), [])[0] for one in anchors]
        wanted = [position] if self._window_of else self.schedule.window(position, [], 0)
        nearest = {min(self.wide_positions, key=lambda n: abs(n - one)) for one in wanted}
        return [self._encodings[n][0] for n in sorted({self.same_as[n] for n in nearest})]

    def _wide_looks(self) -> dict[int, WideLook]:
        """Where neither the frame nor its window has changed, the head is not asked again."""
        windows = {n: self._window(n) for n in self.wide_positions}
        keys = {n: (self.same_as[n], *map(id, window)) for n, window in windows.items()}
        asked = {key: (self._encodings[key[0]][0], windows[n]) for n, key in keys.items()}
        runtime = self.segmenter.runtime
        answers = runtime.map_batched(lambda both: runtime.decode_mask(*both), asked.values())
        decoded = dict(zip(asked, answers, strict=True))
        return {
            n: WideLook(self.frames[n], *self._encodings[key[0]], *decoded[key], self._camera(n))
            for n, key in keys.items()
        }

    def _camera(self, position: int) -> Camera:
        index = self.wide_positions.index(position)
        near = self.wide_positions[max(index - STEADY_LOOKS, 0) : index + STEADY_LOOKS + 1]
        shifts = [self._shifts[n] for n in near if n in self._shifts]
        return Camera.of(shifts, list(self._shifts.values()))
