"""Linking and close looks for a model without things, to which all that is salient is one."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from uvos_stream.looks.close_looks import MAX_WIDENINGS
from uvos_stream.looks.motion import Cue
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.standing import Standing
from uvos_stream.looks.track import Evidence, Track
from uvos_stream.looks.view import crop_around, take_view, view_size, widened
from uvos_stream.looks.wide_look import Displacement, WideLook
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import Settings, SubjectSettings
from uvos_stream.structures import BoxXYXY, EncodedView, FloatArray, Mask, View, resize_image


class OneSubjectLinker:
    """As `Linker`, with one track for the whole shot."""

    def __init__(self, settings: SubjectSettings, keys: Iterator[int]) -> None:
        self.track = Track(next(keys), Evidence(settings.presence, settled=True))
        self.tracks = [self.track]
        self.left_out = False
        self._presence: dict[int, float] = {}

    def subjects(self) -> list[Track]:
        return [self.track] if self.track.sightings else []

    def standing(self, position: int, subjects: list[Track]) -> Standing:
        key, threshold = self.track.key, self.track.evidence.threshold
        presence = self._presence.get(position, 0)
        return Standing(
            {key: max(presence, threshold)}, {key: 1}, min(presence, 0.98 * threshold), 1
        )

    def step(self, look: WideLook, gone: Displacement | None = None) -> None:
        sighting = _prediction(look.encoded.view, look.logits)
        self._presence[look.position] = look.presence
        if look.presence >= self.track.evidence.threshold and sighting.extent:
            self.track.sightings[look.position] = sighting
            self.track.evidence.add(look.presence, 0)

    def repeat(self, look: WideLook) -> None:
        self.step(look)

    def adopt(self, look: WideLook, masks: Mapping[int, FloatArray]) -> None:
        for key, mask in masks.items():
            logits = resize_image(mask, (look.logits.shape[1], look.logits.shape[0])) - 0.5
            self.track.key = key
            self.track.sightings[look.position] = _prediction(look.encoded.view, logits)

    def things(self) -> list[Mask]:
        return []

    def start(self, key: int, seen: Prediction | None) -> None:
        """Its one subject takes the key."""
        self.track.key = key

    def name(self, frames: Mapping[int, RoiFrame], most: int, *, hinted_only: bool = False) -> bool:
        """It takes no words."""
        return True

    def extend_back(self, track: Track, look: WideLook, gone: Displacement) -> None:
        """Each of its looks stands alone."""

    def review(self) -> None:
        """It has no two tracks to join."""

    def forget(self) -> None:
        self._presence = dict([self._presence.popitem()])
        if self.track.sightings:
            self.track.sightings = {max(self.track.sightings): self.track.latest}


def close_look(
    runtime: Runtime,
    settings: Settings,
    frame: RoiFrame,
    extent: BoxXYXY,
    cue: Cue,
    window: Sequence[EncodedView],
) -> Prediction | None:
    """Segment a crop around `extent`, as a wide look is segmented."""
    crop = crop_around(extent, frame.bounds, settings.looks.margin)
    for _ in range(1 + MAX_WIDENINGS):
        view = take_view(frame.pixels, cue, crop, view_size(crop, settings.looks.close_patches))
        logits, presence = runtime.decode_mask(runtime.encode_view(view), window)
        if presence < settings.subjects.presence or logits.max() <= 0:
            return None
        crop = widened(view.box, logits[1:-1, 1:-1] > 0, frame.bounds)
        if crop == view.box:
            break
    return _prediction(view, logits)


def _prediction(view: View, logits: FloatArray) -> Prediction:
    """Such a model does not estimate its IoU. How little the mask turns on the threshold does."""
    stability = np.sum(logits > 2) / (np.sum(logits > -2) + 1)
    return Prediction(view.box, view.pixels, logits, float(stability))
