"""Mapping of track keys to subject ids, which count from 1 in order of first appearance."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import count

from uvos_stream.masks.row import MaskRow, Subject


@dataclass(slots=True)
class IdAssigner:
    """The key-to-id mapping of one video, whose rows must be passed in frame order.

    The fields are the complete state. A cut discards all keys. Within a shot, `retain_keys` and
    `retain_recent_keys` bound the memory use.
    """

    ids_by_key: dict[int, int] = field(default_factory=dict)
    """The id of each key that may still appear, ordered from least to most recently seen."""
    next_id: int = 1
    labels_by_id: dict[int, str] = field(default_factory=dict)
    """The first text prompt that each subject matched, which remains its label."""
    reserved_ids: set[int] = field(default_factory=set)
    """The ids of hints, which no other subject receives. Their keys are the negated ids."""

    def assign_ids(self, row: MaskRow, *, is_same_frame: bool = False) -> MaskRow:
        """Return `row` with the track key in each `subject.id` replaced by a subject id.

        New keys are numbered in the order of `row.subjects`. Set `is_same_frame` if the previous
        row was for the same frame, so that a cut does not discard the keys again.
        """
        if row.cut and not is_same_frame:
            self.ids_by_key.clear()
        subjects = sorted(map(self._assign_id, row.subjects), key=lambda subject: subject.id)
        if len(self.labels_by_id) > len(self.ids_by_key):
            self.labels_by_id = {
                subject_id: self.labels_by_id[subject_id]
                for subject_id in self.ids_by_key.values()
                if subject_id in self.labels_by_id
            }
        return replace(row, subjects=tuple(subjects))

    def reserve_id(self, hint_id: int) -> None:
        """Reserve `hint_id` for a hint. A subject that currently has that id receives a new id."""
        if hint_id not in self.reserved_ids:
            self.reserved_ids.add(hint_id)
            self.ids_by_key = {
                key: subject_id
                for key, subject_id in self.ids_by_key.items()
                if subject_id != hint_id
            }

    def find_key(self, subject_id: int | None) -> int | None:
        return next(
            (key for key, assigned_id in self.ids_by_key.items() if assigned_id == subject_id), None
        )

    def find_unused_id(self) -> int:
        return next(
            subject_id for subject_id in count(self.next_id) if subject_id not in self.reserved_ids
        )

    def _assign_id(self, subject: Subject) -> Subject:
        if subject.id < 0:
            return replace(subject, id=-subject.id)
        if subject.id not in self.ids_by_key:
            self.ids_by_key[subject.id] = self.find_unused_id()
            self.next_id = self.ids_by_key[subject.id] + 1
        subject_id = self.ids_by_key[subject.id] = self.ids_by_key.pop(subject.id)
        label = self.labels_by_id.setdefault(subject_id, subject.label) if subject.label else None
        return replace(subject, id=subject_id, label=label or self.labels_by_id.get(subject_id))

    def retain_keys(self, keys: Container[int]) -> None:
        """Discard every key that is not in `keys`. A discarded key that reappears gets a new id."""
        self.ids_by_key = {
            key: subject_id for key, subject_id in self.ids_by_key.items() if key in keys
        }

    def retain_recent_keys(self, max_count: int) -> None:
        """Discard all keys except the `max_count` most recently seen."""
        while len(self.ids_by_key) > max_count:
            del self.ids_by_key[next(iter(self.ids_by_key))]
