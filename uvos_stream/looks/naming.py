"""Words: which of them a track answers to, from a few of its best views."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.models.text_matcher import SIGLIP_INPUT_SIZE, TextPromptMatcher
from uvos_stream.structures import BoxXYXY, FloatArray, Pixels, resize_image

MAX_VIEWS = 3
SURE = 0.9
APART_S = 0.6
"""Views that are nearer in time show the same."""
MUCH_BETTER = 1.8
"""A view of so many times the worth of the best one counts, however sure the others were."""
MARGIN = 0.1
"""As a share of the thing's size."""


@dataclass(eq=False)
class Naming:
    label: str | None = None
    """The word that fits best, however badly."""
    probability: float = 0
    views: list[tuple[float, float, FloatArray]] = field(default_factory=list)
    """The worth, the time and the embedding of each, the best first."""

    def improve(
        self,
        matcher: TextPromptMatcher,
        sightings: Mapping[RoiFrame, Prediction],
        animate: float,
        most: int,
    ) -> int:
        """Take up to so many of these views, where they may change the answer. Returns how many."""
        taken = 0
        for frame, sighting in sorted(sightings.items(), key=lambda pair: -_worth(pair[1])):
            worth, time_s = _worth(sighting), frame.info.time_s
            if taken < most and worth and self._wants(worth, time_s):
                view = worth, time_s, matcher.embed_image(masked_view(frame, sighting))
                self.views = sorted([*self.views, view], key=lambda one: -one[0])[:MAX_VIEWS]
                mean = np.sum([weight**2 * embedding for weight, _, embedding in self.views], 0)
                (self.label, self.probability), taken = (
                    matcher.match_embedding(mean, animate),
                    taken + 1,
                )
        return taken

    def _wants(self, worth: float, time_s: float) -> bool:
        if not self.views or worth > MUCH_BETTER * self.views[0][0]:
            return True
        unsure = 1 - SURE < self.probability < SURE and len(self.views) < MAX_VIEWS
        return unsure and all(abs(time_s - then) >= APART_S for _, then, _ in self.views)


def _worth(sighting: Prediction) -> float:
    return sighting.quality * np.count_nonzero(sighting.logits > 0) ** 0.5


def masked_view(frame: RoiFrame, sighting: Prediction) -> Pixels:
    """The thing on a grey square. With even faint surroundings, a rider is taken for the horse."""
    extent = sighting.reach or sighting.box
    side = max(extent.width, extent.height) * (1 + 2 * MARGIN)
    across, down = (side - extent.width) / 2, (side - extent.height) / 2
    square = extent.expand_edges(across, down, across, down)
    shown, view = (
        square.clamp_edges(frame.bounds),
        np.full((SIGLIP_INPUT_SIZE, SIGLIP_INPUT_SIZE, 3), 128, np.uint8),
    )
    place = shown.rescale_edges(square, BoxXYXY.from_image(view))
    size = place.width, place.height
    own = cv2.dilate(sighting.over(shown, size).astype(np.float32), np.ones((7, 7), np.uint8))
    pixels = resize_image(shown.crop_image(frame.pixels), size)
    place.crop_image(view)[:] = cv2.blendLinear(pixels, place.crop_image(view), own, 1 - own)
    return view
