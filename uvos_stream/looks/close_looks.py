"""Follow: takes the close looks of a frame. Subjects that are near each other share a crop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import cv2
import numpy as np

from uvos_stream.looks.outline import Outline
from uvos_stream.looks.prediction import (
    BACKGROUND,
    FAINT,
    Prediction,
    around,
    reference_to,
    sigmoid,
)
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.view import PATCH, crop_around, take_view, view_size, widened
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import InferenceSettings
from uvos_stream.structures import (
    BoxXYXY,
    EncodedView,
    FloatArray,
    MaskPrediction,
    ReferenceView,
    group_boxes,
    resize_image,
)

MAX_WIDENINGS = 2
SIZES = (1, 0.7, 0.5, 0.35, 0.25)
"""The sizes of a close look, as shares of `close_patches`. They are few, so that looks batch."""
BUDGET = 1.7
"""All the close looks of a frame have about so many times `close_patches`."""
MAX_ZOOM = 3.5
"""Past this, more patches show only blur."""
LENIENCE = 0.3
"""Added to the follower's logits, as it leaves out more of a subject than it takes in."""
NO_CUE = np.zeros((2, 2, 2), np.uint8)


@dataclass(frozen=True)
class Request:
    """Where a subject should be in a frame, and up to two looks in which it was seen."""

    extent: BoxXYXY
    prior: Prediction
    references: Sequence[ReferenceView]

    @classmethod
    def following(cls, extent: BoxXYXY, prior: Prediction, looks: Iterable[Prediction]) -> Self:
        return cls(extent, prior, [look.reference for look in looks if look.reference])


class Crop(NamedTuple):
    """The first look at some subjects, which needs to know only where they are."""

    members: list[int]
    patches: int
    look: EncodedView


class CloseLooks:
    def __init__(self, runtime: Runtime, settings: InferenceSettings) -> None:
        self.runtime, self.settings = runtime, settings

    def crops(
        self,
        frame: RoiFrame,
        extents: Mapping[int, BoxXYXY],
        wide: EncodedView | None,
        part: float = 1,
    ) -> list[Crop]:
        """For subjects that should lie in these boxes, who are that `part` of the frame's.

        `wide` is the frame's wide look, if it had one.
        """
        keys, bounds, margin = list(extents), frame.bounds, self.settings.margin
        boxes = [crop_around(extents[key], bounds, margin) for key in keys]
        groups = group_boxes(boxes, lambda a, b: a.compute_union(b).area < 1.15 * (a.area + b.area))
        members = [[keys[n] for n in group] for group in groups]
        boxes = [
            crop_around(
                reduce(BoxXYXY.compute_union, (extents[key] for key in each)), bounds, margin
            )
            for each in members
        ]
        total, crops = sum(box.area**0.5 for box in boxes), []
        for each, box in zip(members, boxes, strict=True):
            share = part * BUDGET * box.area**0.5 / total
            share = min(share, box.area * (MAX_ZOOM / PATCH) ** 2 / self.settings.close_patches)
            size = min(SIZES, key=lambda size: abs(size - share))
            patches = max(round(self.settings.close_patches * size), 64)
            crops.append(Crop(each, patches, self._look(frame, box, patches, wide)))
        return crops

    def take(
        self,
        frame: RoiFrame,
        crops: Sequence[Crop],
        requests: Mapping[int, Request],
        wide: EncodedView | None,
    ) -> dict[int, Prediction]:
        """The subjects that are there."""
        found = dict[int, Prediction]()
        for members, patches, look in crops:
            followed = self._follow(look, members, requests)
            for _ in range(MAX_WIDENINGS):
                box, masks = look.view.box, [one.logits > 0 for one in followed.values()]
                if not masks or (wider := widened(box, np.any(masks, 0), frame.bounds)) == box:
                    break
                look = self._look(frame, wider, patches, wide)
                followed = self._follow(look, members, requests)
            found |= {key: self._refined(look, one) for key, one in followed.items()}
        return {key: one for key, one in found.items() if one.extent}

    def given(self, frame: RoiFrame, outline: Outline) -> Prediction:
        """A mask that is known, as a look that its subject can be followed from."""
        box = outline.box.shift_edges(-frame.roi.left, -frame.roi.top).clamp_edges(frame.bounds)
        size = view_size(box, self.settings.close_patches)
        look = self.runtime.encode_view(take_view(frame.pixels, NO_CUE, box, size), run_head=False)
        given = outline.prediction(frame, size)
        cells = resize_image(given.logits, (2 * size[0] // PATCH, 2 * size[1] // PATCH))
        return replace(given, reference=reference_to(look, cells))

    def _look(
        self, frame: RoiFrame, box: BoxXYXY, patches: int, wide: EncodedView | None
    ) -> EncodedView:
        rows, columns = wide.view.pixels.shape[:2] if wide else (0, 0)
        if wide and rows * columns / frame.bounds.area >= 0.8 * patches * PATCH**2 / box.area:
            return wide  # It sees them about as closely.
        view = take_view(frame.pixels, NO_CUE, box, view_size(box, patches))
        return self.runtime.encode_view(view, run_head=False)

    def _follow(
        self, look: EncodedView, members: list[int], requests: Mapping[int, Request]
    ) -> dict[int, MaskPrediction]:
        box, (height, width) = look.view.box, look.view.pixels.shape[:2]
        grid = (2 * width // PATCH, 2 * height // PATCH)
        near = [
            key for key, one in requests.items() if key in members or one.extent.has_overlap(box)
        ]
        priors = {key: requests[key].prior.over(box, grid).astype(np.float32) for key in near}
        everything, found = np.sum(list(priors.values()), 0), {}
        for key in members:
            prior, references = priors[key], requests[key].references
            others, pair = (everything - prior).clip(0, 1), [references[0], references[-1]]
            rough = self._ask(look, prior, others, pair)
            if rough.presence > 0.5 and rough.logits.max() > 0:
                # The follower stays near its prior, so from its own mask it finds more of the rest.
                followed = self._ask(look, sigmoid(rough.logits), others, pair)
                if followed.logits.max() > 0:
                    found[key] = replace(followed, quality=min(followed.quality, rough.quality))
        return found

    def _ask(
        self,
        look: EncodedView,
        prior: FloatArray,
        others: FloatArray,
        references: Sequence[ReferenceView],
    ) -> MaskPrediction:
        followed = self.runtime.track_mask(
            look, np.stack([prior, others * (1 - prior)]), references
        )
        return replace(followed, logits=_without_strays(followed.logits + LENIENCE, prior))

    def _refined(self, look: EncodedView, followed: MaskPrediction) -> Prediction:
        """Only the patches around the subject are refined, and later propagated."""
        view, cells = look.view, BoxXYXY.from_image(followed.logits)
        grid = BoxXYXY(0, 0, cells.width // 2, cells.height // 2)
        near = BoxXYXY.from_mask(followed.logits > FAINT) or cells
        part = near.rescale_edges(cells, grid).expand_edges(2, 2, 2, 2).clamp_edges(grid)
        part = grid if part.area > 0.8 * grid.area else part
        return Prediction(
            part.rescale_edges(grid, view.box),
            part.rescale_edges(grid, BoxXYXY.from_image(view.pixels)).crop_image(view.pixels),
            self.runtime.refine_mask(look, followed, part),
            followed.quality,
            reference_to(look, followed.logits),
        )


def _without_strays(logits: FloatArray, prior: FloatArray) -> FloatArray:
    """Without the parts that are far from the prior, which are other things that look the same."""
    count, labels = cv2.connectedComponents((logits > FAINT).view(np.uint8))
    parts = labels.astype(int)
    kept = np.bincount(parts[around(prior)], minlength=count) > 0
    kept[0] = True
    return np.where(kept.take(parts), logits, np.float32(BACKGROUND))
