"""A track is one thing over time. Choose: the evidence that it is a subject adds up in it."""

from collections import deque
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from uvos_stream.looks.naming import Naming
from uvos_stream.looks.prediction import Prediction, reference_to
from uvos_stream.looks.wide_look import WideLook
from uvos_stream.structures import FloatArray, Mask, ReferenceView

SETTLED, SETTLED_MOVING = 0.35, 0.7
"""After so much evidence over the threshold, times seconds, a thing stays a subject. A camera that
moves asks for more, as parallax makes things seem to move, unless it is a person or an animal."""
DOUBT, MAX_DOUBT, MAX_DOUBT_MOVING = 0.12, 0.35, 0.7
"""What a track must make up for: so much for each look of the shot after the first."""
HIDDEN_S, HIDDEN_HINTED_S = 3.0, 10.0
"""A thing that is out of view for longer comes back as another."""
MAX_GROWTH = 6
"""A known thing never becomes so many times as large as it has been. Something is before it."""


@dataclass(eq=False)
class Evidence:
    threshold: float
    total: float = 0
    looks: int = 0
    run: float = 0
    """The evidence over the threshold in the best run of looks that ends now."""
    settled: bool = False
    fixed: bool = True

    def add(
        self, likelihood: float, seconds: float, *, fixed: bool = True, walks: bool = False
    ) -> None:
        if fixed and not self.fixed and self.looks == 1:
            self.total = likelihood  # A stream's first look cannot know that its camera is fixed.
        self.total, self.looks, self.fixed = self.total + likelihood, self.looks + 1, fixed
        room = 2 * (1 - self.threshold)
        self.run = max(self.run + (likelihood - self.threshold) / room * seconds, 0)
        self.settled |= self.run >= (SETTLED if fixed or walks else SETTLED_MOVING)

    def decide(self, probability: float) -> None:
        """By a word, whatever the looks said. A subject stays one unless that is surely wrong."""
        self.settled = probability > self.threshold * (0.3 if self.settled else 1)
        self.total, self.run = probability * self.looks, 0

    @property
    def presence(self) -> float:
        mean = self.total / max(self.looks, 1)
        return max(mean, self.threshold) if self.settled else mean

    @property
    def is_near(self) -> bool:
        """Whether it is a subject, or nearly one, as the parts of a subject are."""
        return self.presence > 0.6 * self.threshold

    def certainty(self, looks_in_shot: int) -> float:
        """That a subject was rightly chosen. A moving camera's brief ones often are not."""
        enough = min(0.3 * looks_in_shot, 1 if self.fixed else 3)
        lead = self.total - self.threshold * self.looks
        lead = max(lead, 0.7 * enough) if self.settled and self.fixed else lead
        return 0.5 + 0.5 * min(max(lead / enough, 0), 1)

    def is_enough(self, looks_in_shot: int) -> bool:
        """Whether the thing is a subject. One look decides a photograph, but not a video."""
        most = MAX_DOUBT if self.fixed else MAX_DOUBT_MOVING
        doubt = min(DOUBT * (looks_in_shot - 1), most) * 2 * (1 - self.threshold)
        return self.settled or self.total - self.threshold * self.looks > doubt


@dataclass(eq=False)
class Track:
    key: int
    evidence: Evidence
    sightings: dict[int, Prediction] = field(default_factory=dict)
    """Its wide looks, by position."""
    anchor: ReferenceView | None = None
    """The look in which it was best seen."""
    anchor_worth: float = 0
    seen_s: float = 0
    """When it was last in view."""
    confirmed_s: float = 0
    """When the finder last took it for a thing."""
    velocity: NDArray[np.float64] = field(default_factory=lambda: np.zeros(2))
    """In the frame's pixels a second."""
    largest: int = 0
    """The most cells that it has had."""
    parent: Track | None = None
    """The track that it was split from, or first seen against."""
    splits: int = 0
    """By how many looks those that found two things in it lead, of late."""
    whole: bool = True
    """Whether it is one whole thing. A hint may mean a part of one, or several."""
    animate: deque[float] = field(default_factory=lambda: deque([0.5], maxlen=32))
    """In its last looks, the finder's probability that it is a person or an animal."""
    naming: Naming = field(default_factory=Naming)
    hinted_label: str | None = None
    """The word that a hinted track has matched. Unlike other subjects, it need match none."""

    @property
    def label(self) -> str | None:
        return self.hinted_label if self.hinted else self.naming.label

    @property
    def hinted(self) -> bool:
        """Its key is then the negative of its id."""
        return self.key < 0

    @property
    def is_animate(self) -> bool:
        return median_low(self.animate) >= 0.5

    def is_lost(self, time_s: float) -> bool:
        return time_s - self.seen_s > hidden_limit_s(self.key)

    @property
    def latest(self) -> Prediction:
        return self.sightings[max(self.sightings)]

    @property
    def prominence(self) -> float:
        areas = [one.extent.area for one in self.sightings.values() if one.extent]
        return self.evidence.presence * max(areas, default=0) ** 0.5

    def area_at(self, position: int) -> int:
        return int(np.count_nonzero(self.sightings[position].logits > 0))

    def could_be(self, mask: Mask) -> bool:
        return self.evidence.looks < 3 or bool(mask.sum() <= MAX_GROWTH * self.largest + 30)

    def sight(self, look: WideLook, logits: FloatArray, quality: float) -> None:
        sighting, cells = look.prediction(logits, quality), int(np.count_nonzero(logits > 0))
        before = self.latest.extent if self.sightings else None
        if before and sighting.extent and look.time_s > self.seen_s:
            speed = np.subtract(sighting.extent.centre, before.centre) / (look.time_s - self.seen_s)
            self.velocity = (speed + self.velocity) / 2 if self.velocity.any() else speed
        self.sightings[look.position], self.seen_s = sighting, look.time_s
        self.largest = max(self.largest, cells)
        # An anchor loses worth with age, so that it keeps up with a thing that changes.
        self.anchor_worth *= 0.98  # A hint's is infinite.
        if (worth := quality**2 * cells**0.25) >= self.anchor_worth:
            self.anchor, self.anchor_worth = sighting.reference, worth

    def absorb(self, other: Track) -> None:
        """Take in a track that has turned out to be a part of the same thing."""
        for position, sighting in other.sightings.items():
            own = self.sightings.get(position, sighting)
            logits = np.maximum(own.logits, sighting.logits)
            reference = own.reference and reference_to(own.reference.encoded_view, logits)
            self.sightings[position] = replace(own, logits=logits, reference=reference)
        self.evidence = max(self.evidence, other.evidence, key=lambda one: (one.settled, one.total))
        self.largest += other.largest
        self.animate += other.animate
        if not self.hinted:
            self.anchor_worth, self.naming = 0, Naming()


def hidden_limit_s(key: int) -> float:
    return HIDDEN_HINTED_S if key < 0 else HIDDEN_S
