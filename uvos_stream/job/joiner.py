"""In-order joining of a video's blocks, which maps block-local track keys to video-wide ids."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from uvos_stream.hints import Hint
from uvos_stream.job.span import SpanRows
from uvos_stream.looks.seam import Seam, Survey, covers, match
from uvos_stream.masks.id_assignment import IdAssigner
from uvos_stream.video.index import Int64Array


@dataclass(frozen=True, slots=True)
class JoinState:
    """The state that the block at `position` inherits from the preceding blocks.

    It is serialized into shard metadata, so the field names are part of the table format.
    """

    position: int = 0
    closing: Seam = field(default_factory=Seam)
    ids: dict[int, int] = field(default_factory=dict)
    """The id of each track key in `closing` that has appeared in a row."""
    next_id: int = 1
    left_out: bool = False
    """True if any preceding block had more subjects than `subjects.most`."""
    labels: dict[int, str] = field(default_factory=dict)
    """The label of each id."""


@dataclass(frozen=True, slots=True)
class JoinedRows:
    """The rows of positions [start, stop) of one block, with their final ids."""

    start: int
    stop: int
    rows: pa.RecordBatch
    states: tuple[JoinState, JoinState]
    """The states at the start of this block and at the start of the block that contains `stop`."""

    def get_resume_state(self, position: int) -> JoinState:
        """Return the state from which a job resumes at `position`, which is in [start, stop]."""
        return self.states[position == self.stop]


class BlockJoiner:
    """An assigner of video-wide ids to the rows of `blocks`, which must arrive in order.

    `states` has the initial state of each run of consecutive blocks, by start position.
    """

    def __init__(
        self,
        sampled_frames: Int64Array,
        blocks: Sequence[range],
        states: Mapping[int, JoinState],
        hints: Sequence[Hint] = (),
    ) -> None:
        self.blocks = deque(blocks)
        """The blocks that are not completely joined yet."""
        self.position = 0
        self.has_omitted_subjects = False
        self._sampled_frames = sampled_frames
        self._states = dict(states)
        self._reserved_ids = {hint.id for hint in hints if hint.id}
        self._id_assigner: IdAssigner | None = None

    def get_overlap_masks(self, position: int) -> Seam | None:
        """Return the overlap masks for the block that starts at `position`, or None if unknown."""
        return self._states[position].closing if position in self._states else None

    def can_join(self, keyframe_pass: Survey) -> bool:
        """Return True if `keyframe_pass` has every subject that the previous block ended with."""
        if not keyframe_pass.speculative:
            return True
        return covers(self._states[keyframe_pass.block.start].closing, keyframe_pass.opening)

    def add_rows(self, span_rows: SpanRows) -> Iterator[JoinedRows]:
        """Assign ids to `span_rows`, and yield the result for each block.

        A retry restarts at a block boundary, so rows that were already joined are skipped.
        """
        frames = span_rows.rows["frame"].to_numpy()
        for keyframe_pass in span_rows.keyframe_passes:
            start = max(self.position, keyframe_pass.block.start)
            stop = min(span_rows.stop, keyframe_pass.block.stop)
            if start < stop:
                start_row, stop_row = frames.searchsorted(
                    [self._sampled_frames[start], self._sampled_frames[stop - 1] + 1]
                )
                yield self._join_block_rows(
                    keyframe_pass, start, stop, span_rows.rows[start_row:stop_row]
                )

    def _join_block_rows(
        self, keyframe_pass: Survey, start: int, stop: int, rows: pa.RecordBatch
    ) -> JoinedRows:
        start_state = end_state = self._states[keyframe_pass.block.start]
        id_assigner = self._id_assigner or _create_id_assigner(
            start_state, keyframe_pass.opening, self._reserved_ids
        )
        rows = _assign_subject_ids(rows, id_assigner)
        self._id_assigner = id_assigner
        self.position = stop
        if stop == keyframe_pass.block.stop:
            id_assigner.retain_keys(keyframe_pass.closing.subjects)
            self.has_omitted_subjects |= start_state.left_out or keyframe_pass.left_out
            ids_by_key = id_assigner.ids_by_key
            labels_by_id = id_assigner.labels_by_id
            labels = {
                subject_id: labels_by_id[subject_id]
                for subject_id in ids_by_key.values()
                if subject_id in labels_by_id
            }
            end_state = JoinState(
                stop,
                keyframe_pass.closing,
                ids_by_key,
                id_assigner.next_id,
                self.has_omitted_subjects,
                labels,
            )
            del self._states[self.blocks.popleft().start]
            self._states[stop] = end_state
            self._id_assigner = None
        return JoinedRows(start, stop, rows, (start_state, end_state))


def _create_id_assigner(
    state: JoinState, opening_masks: Seam, reserved_ids: set[int]
) -> IdAssigner:
    """Return an assigner that keeps the ids of the tracks in `state` that match `opening_masks`."""
    matched_keys = match(state.closing, opening_masks)
    ids = {
        new_key: state.ids[old_key]
        for new_key, old_key in matched_keys.items()
        if old_key in state.ids
    }
    return IdAssigner(ids, state.next_id, dict(state.labels), reserved_ids)


def _assign_subject_ids(rows: pa.RecordBatch, id_assigner: IdAssigner) -> pa.RecordBatch:
    """Return `rows` with track keys replaced by ids, and each row's subjects sorted by id.

    This is the columnar equivalent of `IdAssigner.assign_ids`. Cuts need no handling, because the
    shots of a block never share a key.
    """
    subject_lists = rows["subjects"]
    subjects = subject_lists.flatten()
    columns = dict(zip(subjects.type.names, subjects.flatten(), strict=True))
    ids = columns["id"].to_pylist()
    labels = columns["label"].to_pylist()
    for index, key in enumerate(ids):
        if key < 0:
            ids[index] = -key
            continue
        if key not in id_assigner.ids_by_key:
            id_assigner.ids_by_key[key] = id_assigner.find_unused_id()
            id_assigner.next_id = id_assigner.ids_by_key[key] + 1
        ids[index] = id_assigner.ids_by_key[key]
        if labels[index]:
            id_assigner.labels_by_id.setdefault(ids[index], labels[index])
        labels[index] = id_assigner.labels_by_id.get(ids[index])
    columns |= {"id": pa.array(ids, pa.int32()), "label": pa.array(labels, pa.string())}
    subjects = pa.StructArray.from_arrays(columns.values(), type=subjects.type)
    offsets = subject_lists.offsets.to_numpy()
    order = np.lexsort((ids, np.repeat(np.arange(len(rows)), np.diff(offsets))))
    subject_lists = pa.ListArray.from_arrays(
        offsets - offsets[0], subjects.take(order), subject_lists.type
    )
    return rows.set_column(rows.schema.get_field_index("subjects"), "subjects", subject_lists)
