"""Links the things of a shot's wide looks into tracks, in order of time."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median_low

import numpy as np

from uvos_stream.looks.choose import Chooser
from uvos_stream.looks.find import MIN_CELLS, Detection, exclusive, find_things
from uvos_stream.looks.naming import Naming
from uvos_stream.looks.placement import expected_mask, moved, strayed
from uvos_stream.looks.prediction import BACKGROUND, Prediction, around, sigmoid
from uvos_stream.looks.regroup import Finding, Togetherness, in_hindsight, other_part
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.standing import Standing
from uvos_stream.looks.track import Evidence, Track
from uvos_stream.looks.wide_look import Displacement, WideLook
from uvos_stream.models.runtime import Runtime
from uvos_stream.settings import SubjectSettings
from uvos_stream.structures import (
    FloatArray,
    Mask,
    MaskPrediction,
    compute_iou,
    compute_overlap_ratio,
    resize_image,
)

UNCONFIRMED_S = 1.5
"""A track that lies on no thing for so long has drifted."""
ON_THING, ON_NOTHING = 0.35, 0.12
"""The finder's probability under a track. One that moves onto nothing has lost its thing."""
MIN_CONFIDENCE, MIN_CONFIDENCE_BESIDE = 0.35, 0.5
"""Of a thing that starts a track. An unsure one beside a larger one is often a part of it."""
MAX_UNLIKELY, SPARE_TRACKS = 8, 16
"""Things that look like no subject are followed too while there are few tracks, so that no subject
leaks into them. Likely ones are followed up to so many more than `subjects.most`."""

Found = dict[Track, Detection]


class Linker:
    """For a model of things. Known ones are followed, and the finder adds and checks them."""

    def __init__(self, runtime: Runtime, settings: SubjectSettings, keys: Iterator[int]) -> None:
        self.runtime, self.settings, self.keys = runtime, settings, keys
        self.tracks: list[Track] = []
        self.last: WideLook | None = None
        self.looks = 0
        self.left_out = False
        """Whether a limit kept a likely subject of the last look from getting a track."""
        self._together = Togetherness()
        self._findings: dict[int, Finding] = {}

    def subjects(self) -> list[Track]:
        return [track for track in self.tracks if track.evidence.is_enough(self.looks)]

    def standing(self, position: int, subjects: list[Track]) -> Standing:
        return Standing.of(position, subjects, self.tracks, self.looks)

    def step(self, look: WideLook, gone: Displacement) -> None:
        """Link the next look. `gone` is the displacement to it from the last."""
        patches = self.runtime.get_patch_predictions(look.encoded)
        chooser = Chooser(look, patches, by_words=bool(self.runtime.text_matcher))
        overflow = list[float]()
        detections = find_things(patches, chooser.by_patch, overflow.append)
        things = [one for one in detections if one.confidence > MIN_CONFIDENCE]
        self.left_out = max(overflow, default=0) > MIN_CONFIDENCE
        finding = self._findings[look.position] = Finding(things, patches)
        found = self._follow(look, gone, things)
        unmatched = self._check(look, found, things, chooser)
        likelihoods = dict(
            zip(things, chooser.likelihoods([one.mask for one in things]), strict=True)
        )
        for thing in sorted(unmatched, key=lambda one: -likelihoods[one]):
            self._explain(look, found, thing, things, likelihoods[thing])
        for old, new in list(self._together.pairs(found, finding)):
            if old in found and new in found and old.whole and not new.hinted:
                logits = np.maximum(found[old].logits, found.pop(new).logits)
                found[old] = replace(found[old], logits=logits)
                old.absorb(new)
                self.tracks.remove(new)
        layers = exclusive([one.logits for one in found.values()])
        for (track, one), logits in zip(found.items(), layers, strict=True):
            if np.count_nonzero(logits > 0) >= MIN_CELLS:
                track.sight(look, logits, one.confidence)
        self._weigh(look, chooser)

    def repeat(self, look: WideLook) -> None:
        """A look at a frame in which nothing has changed."""
        for track in self._visible():
            track.confirmed_s += look.time_s - track.seen_s
            track.sight(look, track.latest.logits, track.latest.quality)
        self._weigh(look, self._chooser(look))

    def adopt(self, look: WideLook, masks: Mapping[int, FloatArray]) -> None:
        """A look whose subjects are given, by their keys, as the shares of the frame's pixels."""
        rows, columns = look.logits.shape[1:]
        for key, mask in masks.items():
            track = next((one for one in self.tracks if one.key == key), None)
            if not track:
                self.tracks.append(
                    track := Track(key, Evidence(self.settings.presence, settled=True))
                )
            shares = resize_image(mask, (2 * columns, 2 * rows))
            track.sight(look, 12 * (shares / max(shares.max(), 1e-3) - 0.5), 0.8)
            track.confirmed_s = look.time_s
        self.last, self.looks = look, self.looks + 1

    def things(self) -> list[Mask]:
        """What the finder saw in the last look."""
        finding = self._findings.get(self.last.position) if self.last else None
        return [one.mask for one in finding.things] if finding else []

    def start(self, key: int, seen: Prediction | None) -> None:
        """Make something in the last look a subject, in place of the tracks that had it."""
        replaced = [one for one in self.tracks if one.key == key]
        look, self.tracks = self.last, [one for one in self.tracks if one.key != key]
        if not (look and seen):
            return
        track, logits = (
            Track(key, Evidence(self.settings.presence, settled=True)),
            look.logits_of(seen),
        )
        for other in self._visible():
            own = other.latest
            if compute_overlap_ratio(own.logits > 0, logits > 0) > 0.5 and not other.hinted:
                self.tracks.remove(other)
                replaced.append(other)
            else:
                other.sight(look, np.minimum(own.logits, -logits), own.quality)
        track.sight(look, logits, seen.quality)
        track.evidence.add(1, 0)
        track.confirmed_s = look.time_s
        if track.hinted:
            track.anchor_worth = np.inf
            track.whole = any(compute_iou(logits > 0, one) > 0.6 for one in self.things())
        if matches := [other for other in replaced if other.evidence.settled and other.label]:
            track.hinted_label = max(matches, key=lambda other: other.largest).label
        self.tracks.append(track)

    def name(self, frames: Mapping[int, RoiFrame], most: int, *, hinted_only: bool = False) -> bool:
        """Classify the tracks by the words, from at most `most` of their views in `frames`.

        Returns False if that limit left a track unclassified.
        """
        if not (words := self.runtime.text_matcher):
            return True
        tracks = [
            track
            for track in self.tracks
            if not track.hinted_label and (track.hinted or not hinted_only)
        ]
        for track in sorted(tracks, key=lambda one: (len(one.naming.views), -one.largest)):
            seen = {frames[n]: one for n, one in track.sightings.items() if n in frames}
            animate = median_low(track.animate)
            if taken := track.naming.improve(words, seen, animate, most):
                most -= taken
                if not track.hinted:
                    track.evidence.decide(track.naming.probability)
                elif track.naming.probability > self.settings.presence:
                    track.hinted_label = track.naming.label
        return most > 0 or all(track.naming.views for track in tracks)

    def extend_back(self, track: Track, look: WideLook, gone: Displacement) -> None:
        """Follow a track into the look before its first. Other subjects give up what it takes."""
        first, position = track.sightings[min(track.sightings)], look.position
        owners = {
            one: one.sightings[position] for one in self.subjects() if position in one.sightings
        }
        prior = moved(first, *first.shift_by(gone(), first.box))
        others = sum((sigmoid(one.logits) for one in owners.values()), 0 * prior)
        followed = self._ask(look, track, prior, others, first=True)
        mask = followed.logits > 0
        taken = any(compute_overlap_ratio(one.logits > 0, mask) > 0.7 for one in owners.values())
        if (
            followed.presence < 0.6
            or followed.quality < 0.4
            or taken
            or not _fits(track, mask, prior)
            or self._chooser(look).thing[mask].mean() <= ON_NOTHING
        ):
            return
        for owner, sighting in owners.items():
            logits = np.minimum(sighting.logits, np.where(mask, -followed.logits, np.inf))
            owner.sightings[position] = look.prediction(logits, sighting.quality)
        track.sightings[position] = look.prediction(followed.logits, followed.quality)

    def review(self) -> None:
        """Once all the looks are linked, join the tracks that were better left as one."""
        for track, part in list(in_hindsight(self.subjects(), self.tracks, self._findings)):
            if track in self.tracks and part in self.tracks:
                track.absorb(part)
                self.tracks.remove(part)

    def forget(self) -> None:
        """Keep only what the next look needs, as a live stream must."""
        now = self.last.time_s if self.last else 0
        self.tracks = [one for one in self.tracks if one.sightings and not one.is_lost(now)]
        for track in self.tracks:
            track.sightings = {max(track.sightings): track.latest}
            track.parent = None
        self._findings = dict(list(self._findings.items())[-1:])
        self._together.keep(self.tracks)

    def _chooser(self, look: WideLook) -> Chooser:
        return Chooser(
            look,
            self.runtime.get_patch_predictions(look.encoded),
            by_words=bool(self.runtime.text_matcher),
        )

    def _visible(self) -> list[Track]:
        return [one for one in self.tracks if self.last and self.last.position in one.sightings]

    def _ask(
        self,
        look: WideLook,
        track: Track,
        prior: FloatArray,
        others: FloatArray,
        *,
        first: bool = False,
    ) -> MaskPrediction:
        nearest = track.sightings[min(track.sightings)] if first else track.latest
        references = [one for one in (track.anchor, nearest.reference) if one]
        priors = np.stack([prior, others.clip(0, 1) * (1 - prior)])
        return self.runtime.track_mask(look.encoded, priors, references)

    def _follow(self, look: WideLook, gone: Displacement, things: list[Detection]) -> Found:
        tracks, masks, claims = self._visible(), [one.mask for one in things], []
        flow = gone() if tracks else np.zeros(0, np.float32)
        priors = [expected_mask(track, look.time_s, flow, masks) for track in tracks]
        everything = np.sum(priors, 0)
        for track, prior in zip(tracks, priors, strict=True):
            # Things that look the same match the references too, so those elsewhere are barred.
            near = around(prior)
            elsewhere = [
                one
                for one in masks
                if compute_overlap_ratio(one, near) < 0.15 > compute_overlap_ratio(prior > 0.5, one)
            ]
            barred = np.any([np.zeros_like(near), *elsewhere], 0)
            followed = self._ask(look, track, prior, everything - prior + barred)
            own = Detection(np.where(barred, BACKGROUND, followed.logits), followed.quality)
            if followed.presence > 0.5 and _fits(track, own.mask, prior):
                claim = (
                    followed.presence
                    * followed.quality
                    * (0.3 + compute_iou(own.mask, prior > 0.5))
                )
                claims.append((claim + 0.2 * track.evidence.settled + track.hinted, track, own))
        found: Found = {}
        for _, track, own in sorted(claims, key=lambda claim: -claim[0]):
            if all(compute_iou(own.mask, other.mask) < 0.6 for other in found.values()):
                found[track] = own
        return found

    def _check(
        self, look: WideLook, found: Found, things: list[Detection], chooser: Chooser
    ) -> list[Detection]:
        """Drop the tracks that have drifted off any thing. Returns the things that no track is."""
        unmatched = list(things)
        for track, own in list(found.items()):
            ious = {one: compute_iou(own.mask, one.mask) for one in unmatched}
            if ious and ious[best := max(ious, key=lambda one: ious[one])] > 0.6:
                unmatched.remove(best)
                track.splits -= ious[best] > 0.75 and track.splits > 0
            thing = chooser.thing[own.mask].mean()
            stays = look.camera.fixed and track.evidence.settled and own.confidence > 0.55
            # A bag that was put down may stop looking like a thing, but it stays where it is.
            jumped = thing <= ON_NOTHING and compute_iou(own.mask, track.latest.logits > 0) < 0.5
            if track.hinted or thing > ON_THING or (stays and not jumped):
                track.confirmed_s = look.time_s
            elif jumped or look.time_s - track.confirmed_s > UNCONFIRMED_S * own.confidence:
                del found[track]
        return unmatched

    def _explain(
        self,
        look: WideLook,
        found: Found,
        thing: Detection,
        things: list[Detection],
        likelihood: float,
    ) -> None:
        """A thing that no track matches is a part of one, more of one, back in view, or new."""
        shares = {
            track: compute_overlap_ratio(thing.mask, own.mask) for track, own in found.items()
        }
        inside = [
            track
            for track, own in found.items()
            if compute_overlap_ratio(own.mask, thing.mask) > 0.7
        ]
        evidence, threshold = Evidence(self.settings.presence), self.settings.presence
        whole = None
        if sum(shares.values()) > 0.5:
            whole = max(shares, key=lambda track: shares[track])
            if whole.hinted or not (rest := other_part(whole, found[whole], thing, things)):
                return
            found[whole], whole.splits, whole.anchor_worth = rest, 0, 0
            whole.naming = Naming()
            evidence = replace(whole.evidence) if likelihood > threshold else evidence
        elif inside:
            grows = inside[0].whole and inside[0].could_be(thing.mask)
            if len(inside) == 1 and thing.confidence > 0.6 and grows:
                found[inside[0]] = thing
            return
        track = self._returned(look, found, thing)
        ring = around(thing.mask)
        larger = [one for one, own in found.items() if own.mask.sum() > 2 * thing.mask.sum()]
        beside = next((one for one in larger if (ring & found[one].mask).any()), None)
        if not (track or whole) and beside and thing.confidence < MIN_CONFIDENCE_BESIDE:
            host = max(things, key=lambda one: compute_iou(one.mask, found[beside].mask))
            if host.animate or not thing.animate:  # A rider is no part of a vehicle.
                return
        room = self.settings.most + SPARE_TRACKS if likelihood > 0.4 * threshold else MAX_UNLIKELY
        if not track and len(found) < room:
            self.tracks.append(track := Track(next(self.keys), evidence, parent=whole or beside))
        if track:
            found[track], track.confirmed_s = thing, look.time_s
        elif likelihood > threshold:
            self.left_out = True

    def _returned(self, look: WideLook, found: Found, thing: Detection) -> Track | None:
        """The hidden track that a thing is, if it is near enough and looks the same."""
        here, prior = look.prediction(thing.logits, 0).extent, sigmoid(thing.logits)
        worth = {}
        for track in self.tracks:
            hidden = track not in found and track.sightings and not track.is_lost(look.time_s)
            if (
                hidden
                and here
                and track.could_be(thing.mask)
                and (far := strayed(track, here, look.time_s)) < 1
            ):
                followed = self._ask(look, track, prior, 0 * prior)
                likeness = followed.presence * compute_iou(followed.logits > 0, thing.mask)
                if likeness > 0.45:
                    worth[track] = likeness * (2 - far)
        return max(worth, key=lambda track: worth[track], default=None)

    def _weigh(self, look: WideLook, chooser: Chooser) -> None:
        seconds = min(look.time_s - self.last.time_s, 1) if self.last else 0
        self.last, self.looks = look, self.looks + 1
        tracks = [track for track in self._visible() if track.latest.extent]
        masks = [track.latest.logits > 0 for track in tracks]
        for track, mask, likelihood in zip(tracks, masks, chooser.likelihoods(masks), strict=True):
            likelihood = track.naming.probability if self.runtime.text_matcher else likelihood
            likelihood = track.latest.quality if track.hinted else likelihood
            track.evidence.add(likelihood, seconds, fixed=chooser.fixed, walks=chooser.walks(mask))
            track.animate.append(float(chooser.animate[mask].mean()))


def describe_left_out(video: str, settings: SubjectSettings) -> str:
    """Return the warning for a `video` that had more subjects than `settings` allow."""
    return (
        f"{video}: the least prominent subjects were left out, at subjects.most={settings.most}. "
        "Raise it to track more at once."
    )


def _fits(track: Track, mask: Mask, prior: FloatArray) -> bool:
    near = np.count_nonzero(mask & around(prior))
    return bool(near >= max(MIN_CELLS, 0.25 * np.count_nonzero(mask))) and track.could_be(mask)
