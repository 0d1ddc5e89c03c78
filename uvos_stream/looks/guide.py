"""Follows a video's hints through their shots, forwards and backwards, before its blocks start."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from uvos_stream.hints import Hint, has_automatic_subjects
from uvos_stream.looks.live_tracker import LiveTracker
from uvos_stream.looks.outline import Outline
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.structures import Frame

Outlines = dict[int, dict[int, Outline]]
"""By position and then by id. A position that was looked at is there, even with no subject."""
LOOKS_AT_ONCE = 24


@dataclass(frozen=True, slots=True)
class Guide:
    """Where the hinted subjects are, at every few frames of their shots and at both ends."""

    outlines: Outlines
    labels: Mapping[int, str | None]
    """By id, for all that are not removed."""
    automatic: bool
    missed: list[str] = field(default_factory=list)
    """The hints that picked nothing."""
    reshaped_ids: frozenset[int] = frozenset()
    """The ids whose hints state what is not part of the subject, by a mask or `not_points`."""

    def from_position(self, start: int) -> Guide:
        return replace(self, outlines={n: one for n, one in self.outlines.items() if n >= start})


Reading = Generator[range, list[Frame]]


class GuideMaker:
    """`make` yields ranges of positions, and must be sent the schedule's `guide_frames` of each."""

    def __init__(
        self,
        new_tracker: Callable[[], LiveTracker],
        schedule: LookSchedule,
        hints: Sequence[Hint],
        positions: Mapping[int, int],
        total: int,
    ) -> None:
        """`positions` has that of each hint's frame."""
        self._new_tracker, self._total, self._hints = new_tracker, total, hints
        self._window = LOOKS_AT_ONCE * schedule.guide_step
        self._at: dict[int, dict[int, Hint]] = defaultdict(dict)
        for hint in hints:
            if hint.id and hint.frame is not None and (hint.has_selection or hint.not_points):
                here = self._at[positions[hint.frame]]
                here[hint.id] = hint.merge_previous(here[hint.id]) if hint.id in here else hint
        self._picked: Outlines = {n: {} for n in self._at}
        self._starts: set[int] = set()
        self._matched_words: dict[int, str] = {}

    def make(self) -> Generator[range, list[Frame], Guide]:
        forward, backward = Outlines(), Outlines()
        yield from self._follow(forward, 1)
        yield from self._follow(backward, -1)
        ids = {hint.id for hint in self._hints if hint.id}
        removed = {hint.id for hint in self._hints if hint.remove}
        named = {hint.id: hint.label for hint in self._hints if hint.label}
        outlines = {n: dict(forward.get(n, {})) for n in sorted(forward | backward)}
        for number in ids:
            self._take_back(outlines, backward, number)
        missed = [
            f"the hint for id {number} on frame {hint.frame} picks nothing"
            for n, hints in self._at.items()
            for number, hint in hints.items()
            if hint.has_selection and number not in self._picked[n]
        ]
        automatic = has_automatic_subjects(self._hints)
        words = self._matched_words if automatic else {}
        labels = {number: named.get(number, words.get(number)) for number in sorted(ids - removed)}
        reshaped_ids = frozenset(
            hint.id for hint in self._hints if hint.id and (hint.mask or hint.not_points)
        )
        return Guide(outlines, labels, automatic, missed, reshaped_ids)

    def _follow(self, outlines: Outlines, direction: int) -> Reading:
        for start in sorted(self._at)[::direction]:
            if start not in outlines and (direction > 0 or start not in self._starts):
                yield from self._follow_shot(outlines, start, direction)

    def _follow_shot(self, outlines: Outlines, start: int, direction: int) -> Reading:
        tracker = self._new_tracker()
        for near in range(start, self._total if direction > 0 else -1, direction * self._window):
            low = near if direction > 0 else max(near - self._window + 1, 0)
            high = min(near + self._window, self._total) if direction > 0 else near + 1
            for frame in (yield range(low, high))[::direction]:
                info = frame.info
                if info.cut:
                    self._starts.add(info.position)
                    if direction > 0 and info.position != start:
                        return
                # To the tracker, time always runs on.
                position, time_s = abs(info.position - start), direction * info.time_s
                shown = replace(info, position=position, time_s=time_s, cut=False)
                tracker.step(replace(frame, info=shown))
                outlines[info.position] = self._apply(tracker, info.position, direction)
                if info.cut and direction < 0:
                    return

    def _apply(self, tracker: LiveTracker, position: int, direction: int) -> dict[int, Outline]:
        picked = self._picked.get(position, {})
        hints = self._at.get(position, {})
        for number, hint in hints.items():
            others = tuple(point for n in hints if n != number for point in hints[n].points)
            if direction > 0 and (outline := tracker.pick(hint, -number, others)):
                picked[number] = outline
            if direction > 0 or number in picked:
                tracker.adopt(-number, picked.get(number))
        for key, label in tracker.looked.standing.labels.items():
            if label:
                self._matched_words.setdefault(-key, label)
        return {-key: outline for key, outline in tracker.outlines().items()} | picked

    def _take_back(self, outlines: Outlines, backward: Outlines, number: int) -> None:
        """Before a correction, the way back holds from where it parts from the way there.

        If the two never meet, the hints mean two things, and each holds from its frame on.
        """
        stretch: list[int] = []
        for n in reversed(outlines):
            ahead, behind = outlines[n].get(number), backward.get(n, {}).get(number)
            if number in self._picked.get(n, {}):
                stretch = [n]
                continue
            if behind and not ahead:
                outlines[n][number] = behind
            elif stretch and behind and ahead and ahead.iou(behind) > 0.8:
                for between in stretch[1:]:
                    outlines[between][number] = backward[between][number]
                stretch = []
            elif stretch and behind:
                stretch.append(n)
