"""Splits and joins tracks, where the finder keeps dividing a look otherwise than they do."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from uvos_stream.looks.find import Detection, affinity
from uvos_stream.looks.prediction import around
from uvos_stream.looks.track import Track
from uvos_stream.structures import (
    Mask,
    PatchPredictions,
    compute_iou,
    compute_overlap_ratio,
    dilate_mask,
)

LOOKS = 2
"""By how many looks the other view must lead."""
FILLS = 2 / 3
"""What fills so much of the frame is too near to be seen whole, and its parts pass for things."""
PART = 0.28
"""A part, such as a head or a lorry's cab, has a higher mean `affinity` with the rest. A rider has
less with the horse."""
SURELY_PART = 0.6
"""So much affinity over PART, summed, joins two tracks before all the looks are in."""


class Finding(NamedTuple):
    """What the finder made of one look."""

    things: Sequence[Detection]
    patches: PatchPredictions


def other_part(
    track: Track, whole: Detection, part: Detection, things: Sequence[Detection]
) -> Detection | None:
    """The larger thing that makes up a track with `part`, once the track is to be split."""
    rest = whole.mask & ~part.mask
    other = max(things, key=lambda one: compute_iou(rest, one.mask))
    clear = (
        compute_iou(rest, other.mask) > 0.5 and compute_overlap_ratio(part.mask, whole.mask) > 0.6
    )
    if not clear or part.mask.sum() > other.mask.sum() or whole.mask.mean() > FILLS:
        return None
    track.splits = max(track.splits, 0) + 1 + _surely_two(part, other)
    return other if track.splits >= LOOKS and track.sightings else None


def _surely_two(one: Detection, other: Detection) -> bool:
    """The finder merges people more often than it splits them, so such a look counts for more.

    It does split what is made of parts, such as a lorry into its cab and its load.
    """
    smaller, larger = sorted((int(one.mask.sum()), int(other.mask.sum())))
    sure = min(one.confidence, other.confidence) > 0.55 and not (one.by_centre and other.by_centre)
    return sure and (one.animate or other.animate) and smaller > 0.15 * larger


class Togetherness:
    """For each pair of tracks, how the looks that took them for one thing compare with the rest."""

    def __init__(self) -> None:
        self._votes: Counter[tuple[Track, Track]] = Counter()
        self._bonds: dict[tuple[Track, Track], float] = defaultdict(float)

    def pairs(
        self, found: Mapping[Track, Detection], finding: Finding
    ) -> Iterator[tuple[Track, Track]]:
        """Count a look, and give the older and the newer track of each pair that is to be one."""
        self.count({track: own.mask for track, own in found.items()}, finding)
        return self.joined(SURELY_PART)

    def count(self, masks: Mapping[Track, Mask], finding: Finding) -> None:
        for old, new, vote in _votes(masks, finding.things):
            self._votes[old, new] += vote
        for old, new, bond in _bonds(masks, finding.patches):
            self._bonds[old, new] += bond

    def joined(self, least_bond: float) -> Iterator[tuple[Track, Track]]:
        yield from (pair for pair, votes in self._votes.items() if votes >= LOOKS)
        yield from (pair for pair, bond in self._bonds.items() if bond > least_bond)

    def keep(self, tracks: Sequence[Track]) -> None:
        for totals in (self._votes, self._bonds):
            for pair in [pair for pair in totals if not {*pair} <= {*tracks}]:
                del totals[pair]


def in_hindsight(
    subjects: Sequence[Track], tracks: Sequence[Track], findings: Mapping[int, Finding]
) -> Iterator[tuple[Track, Track]]:
    """Each subject with a track that it is to absorb, given what was found in every look."""
    together, last = Togetherness(), max(findings, default=0)
    likely = [one for one in tracks if one in subjects or one.evidence.is_near]
    for n, finding in findings.items():
        together.count(
            {one: one.sightings[n].logits > 0 for one in likely if n in one.sightings}, finding
        )
    for old, new in together.joined(0):
        if old in subjects or new in subjects:
            yield (old, new) if old in subjects else (new, old)
    for track in tracks:
        if (parent := track.parent) and parent in subjects and last not in track.sightings:
            brief = len(track.sightings) <= max(2, len(parent.sightings) / 5)
            chosen = track.evidence.presence > track.evidence.threshold
            if chosen and (brief or _found_only_once(track, findings)) and _clings(track, parent):
                yield parent, track


def _clings(track: Track, other: Track) -> bool:
    """Whether two tracks touch in most of the looks that show both."""
    touch = [
        (around(one.logits > 0) & (other.sightings[n].logits > 0)).any()
        for n, one in track.sightings.items()
        if n in other.sightings
    ]
    return bool(2 * sum(touch) >= len(touch))


def _found_only_once(track: Track, findings: Mapping[int, Finding]) -> bool:
    """The follower holds on to whatever it is given, even a sliver of its neighbour."""
    found = [
        any(compute_iou(sighting.logits > 0, one.mask) > 0.3 for one in findings[position].things)
        for position, sighting in track.sightings.items()
        if position in findings
    ]
    return len(found) > 2 and sum(found) < 2


def _votes(
    masks: Mapping[Track, Mask], things: Sequence[Detection]
) -> Iterator[tuple[Track, Track, int]]:
    """For each pair of tracks, the older first: 1 if a look has them in one thing, or less."""
    homes = {}
    for track, mask in masks.items():
        shares = [compute_overlap_ratio(mask, one.mask) for one in things]
        if max(shares, default=0) > 0.6:
            homes[track] = things[int(np.argmax(shares))]
    for old, new in combinations(sorted(homes, key=lambda track: track.key), 2):
        one, other = homes[old], homes[new]
        apart = -6 if _surely_two(one, other) else -3 if one.animate or other.animate else -2
        apart = -1 if np.mean(one.mask | other.mask) > FILLS else apart
        yield old, new, 1 if one is other else apart


def _bonds(
    masks: Mapping[Track, Mask], patches: PatchPredictions
) -> Iterator[tuple[Track, Track, float]]:
    """For each pair of tracks, the older first: by how much their affinity exceeds a part's."""
    rims = {track: dilate_mask(mask) for track, mask in masks.items() if mask.any()}
    for old, new in combinations(sorted(rims, key=lambda track: track.key), 2):
        one, other = masks[old], masks[new]
        smaller, larger = sorted((int(one.sum()), int(other.sum())))
        peers = old.is_animate and new.is_animate and smaller > 0.3 * larger
        if (rims[old] & other).any() and not (peers and _side_by_side(one, other)):
            least = PART * min(0.5 + 5 * smaller / larger, 1)  # A hand has few patches of its own.
            yield old, new, affinity(patches, one, other) - least
        else:
            yield old, new, -PART


def _side_by_side(one: Mask, other: Mask) -> bool:
    """As two people stand. The halves of one lie above each other."""
    columns = one.any(0), other.any(0)
    return max(compute_overlap_ratio(*columns), compute_overlap_ratio(*reversed(columns))) < 0.6
