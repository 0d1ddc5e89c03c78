"""The looks at one shot of a live stream, and what each needs of those before it."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from uvos_stream.looks.camera import STEADY_LOOKS, Camera
from uvos_stream.looks.close_looks import Request
from uvos_stream.looks.motion import Cue, Grey, camera_shift, displacement
from uvos_stream.looks.outline import Outline
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.shot_survey import MAX_NAMED
from uvos_stream.looks.standing import Standing
from uvos_stream.looks.track import Track
from uvos_stream.looks.view_segmenter import ViewSegmenter, Warp
from uvos_stream.looks.wide_look import WideLook
from uvos_stream.models.window import create_window_rule
from uvos_stream.structures import EncodedView

KEPT_SHIFTS = 30
NAMED_AT_ONCE = 2
"""Views at a wide look, so that words do not hold a frame up for long."""
FEW_CELLS = 12


@dataclass(frozen=True)
class Looked:
    """What is known after a look at `frame`. Later looks leave it as it is."""

    frame: RoiFrame
    subjects: Mapping[int, Prediction]
    standing: Standing
    wide_frame: RoiFrame
    """That of the last wide look, which may be this one."""
    followed: frozenset[int]
    """The keys of all tracks, hidden ones too."""
    left_out: bool
    """Whether the last wide look had more subjects than the settings allow."""


class LiveLooks:
    """One thread at a time may use it. `warps` put the last look's subjects on the frame."""

    # The first look, which is wide, sets these.
    wide: WideLook
    _standing: Standing
    _first: int
    """The position of the shot's first wide look, until `window.renew` replaces it."""

    def __init__(self, segmenter: ViewSegmenter, keys: Iterator[int], *, automatic: bool) -> None:
        self.segmenter, self.settings, self.automatic = segmenter, segmenter.settings, automatic
        self.linker = segmenter.linker(keys)
        self.shifts: deque[float] = deque(maxlen=KEPT_SHIFTS)
        self._left_out = False
        self.part = 1.0
        """Of the usual budget, what a frame's close looks may take."""
        self._rule = create_window_rule(segmenter.model, self.settings.window)
        self._nearby: deque[int] = deque(maxlen=self.settings.window.frames)
        self._encoded: dict[int, EncodedView] = {}
        self._looks: dict[int, Prediction] = {}
        self._anchors: dict[int, Prediction] = {}
        """The close looks at the frame of the last wide look, and those that hints gave."""

    def wide_look(
        self,
        frame: RoiFrame,
        neighbours: Sequence[RoiFrame],
        warps: Mapping[int, Warp],
        chain: Sequence[Grey],
    ) -> Looked:
        """With close looks. `chain` has frames from the last wide look to this, for their flow."""
        position, renew, first = frame.info.position, self.settings.window.renew, not self._nearby
        self._nearby.append(position)
        if first or (renew and position - self._first >= renew):
            self._first = position
        encoded = self.segmenter.encode_wide(frame, neighbours)
        self._encoded[position] = encoded[0]
        self._encoded = {n: self._encoded[n] for n in (self._first, *self._nearby)}
        if not first:
            self.shifts.append(camera_shift(chain[0], frame.grey))
        camera = Camera.of([*self.shifts][-2 * STEADY_LOOKS - 1 :], self.shifts)
        decoded = self.segmenter.runtime.decode_mask(encoded[0], self._window(frame))
        self.wide = WideLook(frame, *encoded, *decoded, camera)
        self.linker.step(self.wide, partial(displacement, chain))
        self.linker.forget()
        view_count = MAX_NAMED if first else NAMED_AT_ONCE
        self.linker.name({position: frame}, view_count, hinted_only=not self.automatic)
        return self.follow_subjects(neighbours, warps)

    def close_look(
        self, frame: RoiFrame, neighbours: Sequence[RoiFrame], warps: Mapping[int, Warp]
    ) -> Looked:
        asked = {key: warp.request() for key, warp in warps.items()}
        self._look(
            frame, neighbours, {k: self._anchored(k, one) for k, one in asked.items() if one}
        )
        return self._looked(frame)

    def follow_subjects(self, neighbours: Sequence[RoiFrame], warps: Mapping[int, Warp]) -> Looked:
        """From the last wide look. It may lose a small thing, which `warps` then place."""
        frame, position, requests = self.wide.frame, self.wide.position, dict[int, Request]()
        warps = {key: warp for key, warp in warps.items() if key < 0}
        seen = [one for one in self._subjects() if position in one.sightings or one.key in warps]
        seen.sort(key=lambda one: (not one.hinted, one.key not in self._looks, -one.prominence))
        max_count = max(self.settings.subjects.most, sum(one.hinted for one in seen))
        self._left_out = self.automatic and (len(seen) > max_count or self.linker.left_out)
        seen = seen[:max_count]
        self._standing = self.linker.standing(position, seen)
        for track in seen:
            key, prior = track.key, track.sightings.get(position)
            request = None
            if key in warps and (not prior or track.area_at(position) < FEW_CELLS):
                request = warps[key].request()
            if not request and prior and prior.reach:
                looks = [prior, self._looks.get(key, prior)]
                request = Request.following(prior.reach, prior, looks)
            if request:
                requests[key] = self._anchored(key, request) if track.hinted else request
        self._look(frame, neighbours, requests)
        hinted = {one.key: self._anchors[one.key] for one in self.linker.tracks if one.hinted}
        self._anchors = self._looks | hinted
        for track in seen:
            if track.hinted and (look := self._looks.get(track.key)):
                track.sight(self.wide, self.wide.logits_of(look), look.quality)
        return self._looked(frame)

    def adopt(self, key: int, outline: Outline | None) -> Looked:
        """From the last wide look on, this is the subject that has the key, if any is."""
        given = self.segmenter.given(self.wide.frame, outline) if outline else None
        self.linker.start(key, given)
        self._looks = {other: one for other, one in self._looks.items() if other != key}
        if given:
            self._looks = {other: one.without(given) for other, one in self._looks.items()}
            self._looks[key] = self._anchors[key] = given
            self.linker.name({self.wide.position: self.wide.frame}, 1, hinted_only=True)
        return self.keep_subjects()

    def keep_subjects(self) -> Looked:
        """Of the masks at the last wide look, those that are still of subjects."""
        looks = self._looks
        seen = [track for track in self._subjects() if track.key in looks]
        self._looks = {one.key: looks[one.key] for one in seen if looks[one.key].extent}
        self._standing = self.linker.standing(self.wide.position, seen)
        return self._looked(self.wide.frame)

    def _looked(self, frame: RoiFrame) -> Looked:
        followed = frozenset(track.key for track in self.linker.tracks)
        return Looked(frame, self._looks, self._standing, self.wide.frame, followed, self._left_out)

    def _subjects(self) -> list[Track]:
        return [track for track in self.linker.subjects() if self.automatic or track.hinted]

    def _anchored(self, key: int, request: Request) -> Request:
        """With the close look of the last wide look too, so that errors do not add up."""
        anchor = self._anchors[key].reference
        return replace(request, references=[anchor, *request.references] if anchor else [])

    def _look(
        self, frame: RoiFrame, neighbours: Sequence[RoiFrame], requests: dict[int, Request]
    ) -> None:
        def context() -> tuple[Cue, list[EncodedView]]:
            return self.segmenter.cue(frame, neighbours), self._window(frame)

        wide = self.wide.encoded if self.wide.frame is frame else None
        extents = {key: request.extent for key, request in requests.items()}
        crops = self.segmenter.crops(frame, extents, wide, self.part)
        self._looks = self.segmenter.close_looks(frame, requests, wide, context, crops)

    def _window(self, frame: RoiFrame) -> list[EncodedView]:
        draw = random.Random(frame.info.position).randrange
        positions = self._rule.select_positions(self._nearby[-1], self._nearby, self._first, draw)
        return [self._encoded[n] for n in reversed(positions)]
