"""A guide's subjects in every frame of a shot, alone or among the automatic ones."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from uvos_stream.looks.guide import Guide
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.shot_survey import Masks
from uvos_stream.looks.standing import Standing
from uvos_stream.looks.view import view_size
from uvos_stream.looks.view_segmenter import ViewSegmenter
from uvos_stream.structures import (
    Mask,
    MaskEstimate,
    compute_iou,
    compute_overlap_ratio,
    resize_image,
)

MIN_COVERAGE = 0.7
"""A clicked subject that covers this share of a word's match absorbs the rest of it."""
MIN_RESHAPED_COVERAGE = 0.5
"""A subject that was given by a mask or `not_points` replaces a match of which it covers this."""


class GuidedShot:
    """`automatic` holds the shot's own subjects. A hinted one replaces any that is the same."""

    def __init__(
        self,
        segmenter: ViewSegmenter,
        guide: Guide,
        frames: Mapping[int, RoiFrame],
        automatic: Masks,
    ) -> None:
        self.segmenter, self.guide, self.frames = segmenter, guide, frames
        self._positions = [n for n in frames if n in guide.outlines]
        self._looks = lru_cache(2)(self._as_looks)
        self._same = {
            key: -number for key, seen in automatic.items() if (number := self._same_as(seen))
        }

    def estimate(self, position: int, automatic: MaskEstimate | None) -> MaskEstimate:
        frame, hinted = self.frames[position], self._subjects(position)
        subjects, labels = dict[int, Prediction](), dict[int, str | None]()
        for one in automatic.crop.subjects if automatic and automatic.crop else ():
            box = one.box.shift_edges(-frame.roi.left, -frame.roi.top)
            look = Prediction(box, box.crop_image(frame.pixels), one.logits, one.score)
            key = self._same.get(one.key, one.key)
            if one.label and -key in self.guide.labels:
                labels[key] = one.label
                key = self._merge_match(frame, look, key, hinted, subjects) or one.key
            if key not in hinted:
                for other in hinted.values():
                    look = look.without(other)
                subjects[key], labels[key] = look, one.label
        labels |= {-n: label or labels.get(-n) for n, label in self.guide.labels.items()}
        kept = {
            key: look
            for key, look in (subjects | hinted).items()
            if key > 0 or -key in self.guide.labels
        }
        presence = automatic.presence if automatic and automatic.crop else 0
        standing = Standing(
            {key: presence if key > 0 else 1 for key in kept},
            dict.fromkeys(kept, 1),
            automatic.presence if automatic and not automatic.crop else 0,
            automatic.coverage if automatic else 1,
            labels,
        )
        return standing.estimate(frame, kept)

    def _merge_match(
        self,
        frame: RoiFrame,
        match: Prediction,
        key: int,
        hinted: dict[int, Prediction],
        subjects: Mapping[int, Prediction],
    ) -> int | None:
        """Return `key` if that hinted subject takes over a word's `match` in this frame.

        It returns None where pixels of `match` would be lost, as when the hint's track has
        drifted, so that `match` stays a subject. It may extend the mask in `hinted`.
        """
        if key not in hinted:
            return None if key in subjects else key
        mask = match.logits > 0
        covered_share = compute_overlap_ratio(
            mask, hinted[key].over(match.box, mask.shape[::-1]) > 0.5
        )
        if -key in self.guide.reshaped_ids:
            return key if covered_share >= MIN_RESHAPED_COVERAGE else None
        if covered_share < MIN_COVERAGE:
            return None
        for other_key, other in hinted.items():
            match = match if other_key == key else match.without(other)
        hinted[key] = hinted[key].merge(match, frame.pixels)
        return key

    def _same_as(self, seen: Mapping[int, Mask]) -> int | None:
        """The hinted subject that an automatic one is, in most of the looks that show both."""
        votes: dict[int, list[bool]] = {}
        for n, mask in seen.items():
            for number, outline in self.guide.outlines.get(n, {}).items():
                own = (
                    resize_image(outline.whole(self.frames[n]) * np.uint8(255), mask.shape[::-1])
                    > 127
                )
                if mask.any():
                    same = compute_iou(mask, own) > 0.5 or compute_overlap_ratio(mask, own) > 0.6
                    votes.setdefault(number, []).append(same)
        shares = {number: float(np.mean(each)) for number, each in votes.items()}
        return max((n for n in shares if shares[n] >= 0.5), key=shares.__getitem__, default=None)

    def _subjects(self, position: int) -> dict[int, Prediction]:
        frame, at = self.frames[position], bisect_left(self._positions, position)
        if position in self.guide.outlines:
            return {-n: one.prediction(frame) for n, one in self.guide.outlines[position].items()}
        if not 0 < at < len(self._positions):
            return {}
        start, end = self._positions[at - 1 : at + 1]
        fraction, sides = (position - start) / (end - start), (self._looks(start), self._looks(end))
        subjects = {}
        for key in sides[fraction > 0.5]:
            looks = [side[key] for side in sides if key in side]
            box = looks[0].box.interpolate_edges(looks[-1].box, fraction)
            warp = self.segmenter.warp(frame, box, looks, fraction * (len(looks) - 1))
            subjects[key] = self.segmenter.propagate(warp)
        return subjects

    def _as_looks(self, position: int) -> dict[int, Prediction]:
        patches, frame = self.segmenter.settings.looks.close_patches, self.frames[position]
        return {
            -number: outline.prediction(frame, view_size(outline.box, patches))
            for number, outline in self.guide.outlines[position].items()
        }
