"""How far a frame's choice of subjects can be trusted, and the estimate that says so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.track import Track
from uvos_stream.structures import BoxXYXY, CropLogits, MaskEstimate, SubjectLogits

MISSED_SHARE = 0.2
"""The weight of the things that were nearly chosen. At 1, right masks in a crowd score too low."""


@dataclass(frozen=True)
class Standing:
    """The choice at one wide look."""

    presence: Mapping[int, float]
    certainty: Mapping[int, float]
    """Both by key, for every subject of the shot."""
    absent: float
    """The frame's presence if it has no subject."""
    coverage: float
    """The subjects' share of what should be masked, given the things that were nearly chosen."""
    labels: Mapping[int, str | None] = field(default_factory=dict)

    @classmethod
    def of(
        cls, position: int, subjects: Sequence[Track], tracks: Sequence[Track], looks: int
    ) -> Standing:
        areas = {one: one.area_at(position) for one in tracks if position in one.sightings}
        others = {one.evidence: area for one, area in areas.items() if one not in subjects}
        chosen = sum(areas.get(one, 0) for one in subjects) + 1
        missed = sum(area * min(one.presence, one.threshold) for one, area in others.items())
        return cls(
            {one.key: one.evidence.presence for one in subjects},
            {one.key: one.evidence.certainty(looks) for one in subjects},
            max((min(one.presence, 0.98 * one.threshold) for one in others), default=0),
            chosen / (chosen + MISSED_SHARE * missed),
            {one.key: one.label for one in subjects},
        )

    def estimate(self, frame: RoiFrame, subjects: Mapping[int, Prediction]) -> MaskEstimate:
        """As the CRF takes them, in the decoded frame's pixels."""
        if not subjects:
            return MaskEstimate(frame.info, self.absent, None)
        box, corner = (
            reduce(BoxXYXY.compute_union, (one.box for one in subjects.values())),
            frame.roi[:2],
        )
        logits = tuple(
            SubjectLogits(
                key,
                one.box.shift_edges(*corner),
                one.logits,
                one.quality * self.certainty[key],
                self.labels.get(key),
            )
            for key, one in subjects.items()
        )
        crop = CropLogits(
            box.shift_edges(*corner), frame.decoded, box.crop_image(frame.pixels), logits
        )
        return MaskEstimate(
            frame.info, max(map(self.presence.__getitem__, subjects)), crop, self.coverage
        )
