"""The second pass over a shot: from its subjects' wide looks to their masks in every frame.

Each wide look gets a close look. The frames between two are halved until the looks on either side
are enough to propagate from.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from uvos_stream.looks.close_looks import Crop, Request
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.shot_survey import ShotSurvey
from uvos_stream.looks.track import Track
from uvos_stream.looks.view_segmenter import Warp
from uvos_stream.structures import BoxXYXY, MaskEstimate

Subjects = dict[int, Prediction]
MAX_GAP_S = 1.1
"""A subject that the wide looks miss for no longer is looked for where it should be."""


class ShotFollower:
    def __init__(self, survey: ShotSurvey) -> None:
        self.survey, self.segmenter, self.frames = survey, survey.segmenter, survey.frames
        self.settings = survey.schedule.settings

    def estimates(self, block: range) -> Iterator[MaskEstimate]:
        """For the shot's frames in the block, in order."""
        standings = self.survey.standings
        for position, subjects in self._subjects(block):
            if position in block:
                nearest = min(standings, key=lambda n: abs(n - position))
                yield standings[nearest].estimate(self.frames[position], subjects)

    def _subjects(self, block: range) -> Iterator[tuple[int, Subjects]]:
        wide = self.survey.wide_positions
        wide = wide[bisect_left(wide, block.start) : bisect_left(wide, block.stop) + 1]
        if len(wide) > 1 and wide[-1] == wide[-2] + 1 >= block.stop:
            wide = wide[:-1]  # No frame of the block lies before it.
        looks = self._at_wide_looks(wide)
        if first := next(looks, None):
            yield first
            for stretch in self.segmenter.runtime.map_batched(
                self._up_to, pairwise(chain([first], looks))
            ):
                yield from stretch

    def _at_wide_looks(self, wide: list[int]) -> Iterator[tuple[int, Subjects]]:
        """Each is a reference for the next, so only their crops can be taken together."""
        changed = [n for before, n in pairwise([-1, *wide]) if self.survey.same_as[n] > before]
        ahead, found = self.segmenter.runtime.map_batched(self._sightings, changed), Subjects()
        for position in wide:
            if position in changed:
                (priors, crops), requests = next(ahead), {}
                for key, (reach, prior) in priors.items():
                    requests[key] = Request.following(reach, prior, [prior, found.get(key, prior)])
                found = self._close(position, requests, crops)
            yield position, found

    def _sightings(self, position: int) -> tuple[dict[int, tuple[BoxXYXY, Prediction]], list[Crop]]:
        priors = {}
        for track in self.survey.subjects:
            prior = track.sightings.get(position) or self._across_gap(track, position)
            if prior and prior.reach:
                priors[track.key] = prior.reach, prior
        extents = {key: reach for key, (reach, _) in priors.items()}
        wide = self.survey.looks[position].encoded
        return priors, self.segmenter.crops(self.frames[position], extents, wide)

    def _up_to(
        self, ends: tuple[tuple[int, Subjects], tuple[int, Subjects]]
    ) -> list[tuple[int, Subjects]]:
        """The frames after one wide look, as far as the next."""
        (start, first), (end, last) = ends
        inside = [n for n in range(start + 1, end) if n in self.frames]
        return [*self._between(start, first, inside, end, last), (end, last)]

    def _across_gap(self, track: Track, position: int) -> Prediction | None:
        before = max((n for n in track.sightings if n < position), default=None)
        after = min((n for n in track.sightings if n > position), default=None)
        if before is None or after is None or self._seconds(before, after) > MAX_GAP_S:
            return None
        first, last = track.sightings[before], track.sightings[after]
        if not (first.extent and last.extent and self.segmenter.model.things):
            return None
        now = first.extent.interpolate_edges(last.extent, (position - before) / (after - before))
        across, down = np.subtract(now.centre, first.extent.centre)
        moved = replace(first, box=first.box.shift_edges(across, down))
        return moved if moved.extent and moved.extent.has_overlap(first.box) else None

    def _between(
        self, start: int, first: Subjects, inside: list[int], end: int, last: Subjects
    ) -> Iterator[tuple[int, Subjects]]:
        if not inside:
            return
        frames, looks = self.frames, self.settings.looks
        unchanged = (frames[n].is_unchanged_from(frames[start]) for n in inside)
        if not (first or last) or (first is last and all(unchanged)):
            yield from ((n, first) for n in inside)
            return
        half = (len(inside) - 1) // 2
        middle = inside[half]
        warps = {key: self._warp(key, start, first, middle, end, last) for key in first | last}
        least = looks.spare if end - start > self.survey.schedule.step else looks.agreement
        overdue = least == 1 or self._seconds(start, end) > 3 / looks.per_second
        sure = {
            key
            for key, warp in warps.items()
            if not overdue and len(warp.looks) == 2 and warp.masks.agreement >= least
        }
        # A subject that is hard to propagate gets its look without the others.
        rest = [
            {key: one for key, one in side.items() if key not in sure} for side in (first, last)
        ]
        looked = dict.fromkeys(inside, Subjects())
        if any(rest):
            unsure = (item for item in warps.items() if item[0] not in sure)
            requests = {key: request for key, warp in unsure if (request := warp.request())}
            extents = {key: request.extent for key, request in requests.items()}
            # They get no larger a look than they would beside all the others.
            part = min((len(requests) + 1) / self._in_view(middle), 1)
            crops = self.segmenter.crops(frames[middle], extents, None, part)
            found = self._close(middle, requests, crops)
            looked = {
                **dict(self._between(start, rest[0], inside[:half], middle, found)),
                middle: found,
                **dict(self._between(middle, found, inside[half + 1 :], end, rest[1])),
            }
        for n in inside:
            each = {
                key: warps[key] if n == middle else self._warp(key, start, first, n, end, last)
                for key in sorted(sure)
            }
            yield n, looked[n] | {key: self.segmenter.propagate(one) for key, one in each.items()}

    def _warp(
        self, key: int, start: int, first: Subjects, position: int, end: int, last: Subjects
    ) -> Warp:
        frame, looks = self.frames[position], [side[key] for side in (first, last) if key in side]
        if len(looks) == 2:
            fraction = (position - start) / (end - start)
            box = looks[0].box.interpolate_edges(looks[1].box, fraction)
            return self.segmenter.warp(frame, box, looks, fraction)
        gone = self.survey.displacement(start if key in first else end, position)
        return self.segmenter.warp(frame, looks[0].box_after(gone, frame.bounds), looks, 0)

    def _close(
        self, position: int, requests: dict[int, Request], crops: Sequence[Crop] = ()
    ) -> Subjects:
        if not requests:
            return {}
        wide, context = self.survey.looks.get(position), partial(self.survey.context, position)
        frame, encoded = self.frames[position], wide.encoded if wide else None
        return self.segmenter.close_looks(frame, requests, encoded, context, crops)

    def _in_view(self, position: int) -> int:
        """How many subjects the wide look after this position has, and at least one."""
        wide = self.survey.wide_positions
        after = wide[bisect_left(wide, position)]
        return max(sum(after in track.sightings for track in self.survey.subjects), 1)

    def _seconds(self, start: int, end: int) -> float:
        return self.frames[end].info.time_s - self.frames[start].info.time_s
