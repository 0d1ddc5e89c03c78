"""Assembly of one video's rows into the shards of its plan."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.joiner import JoinedRows, JoinState
from uvos_stream.job.output import JobOutput
from uvos_stream.job.planning import plan_video
from uvos_stream.job.resume import ResumeDecision
from uvos_stream.job.transaction import Transaction
from uvos_stream.masks.records import VideoRecord, VideoStatus
from uvos_stream.masks.summary import SummaryAccumulator
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import ConflictError, NotFoundError

_DEFAULT_SHARD_FRAMES = 1024
_FIRST_SHARD_FRAMES = 8
_STATE_KEY = "uvos.resume"
_STATE_ADAPTER = TypeAdapter(JoinState)


@dataclass(frozen=True, slots=True)
class Shard:
    """The rows of one Parquet file, ready to be committed."""

    first_frame: int
    rows: pa.Table
    state: JoinState | None
    """The next shard's resume state, stored in this shard's file to be atomic with the rows."""


def compute_shard_edges(
    frame_count: int, shard_frames: int | None, is_first_video: bool = False
) -> tuple[int, ...]:
    """Return the positions of the shard boundaries, from 0 to `frame_count` inclusive.

    If `shard_frames` is None, the default shard size is used, and the run's first video
    (`is_first_video`) starts with a short shard so that readers see rows early.

    >>> compute_shard_edges(600, 256)
    (0, 256, 512, 600)
    >>> compute_shard_edges(2000, None, is_first_video=True)
    (0, 8, 1024, 2000)
    """
    early_edges = (
        [_FIRST_SHARD_FRAMES]
        if is_first_video and shard_frames is None and frame_count > _FIRST_SHARD_FRAMES
        else []
    )
    return tuple(
        sorted(
            {
                *range(0, frame_count, shard_frames or _DEFAULT_SHARD_FRAMES),
                *early_edges,
                frame_count,
            }
        )
    )


class ShardAssembler:
    """A buffer that groups a video's joined rows into its uncommitted shards."""

    def __init__(
        self, transaction: Transaction, record: VideoRecord, finished_shards: set[int]
    ) -> None:
        assert record.plan
        self.transaction = transaction
        self.record = record
        self.plan = record.plan
        self._written_shards = set(finished_shards)
        shards = enumerate(zip(self.plan.firsts, pairwise(self.plan.edges), strict=True))
        self._pending_counts = {
            shard_index: stop - start
            for shard_index, (first_frame, (start, stop)) in shards
            if first_frame not in finished_shards
        }
        self._buffered_batches: dict[int, list[pa.RecordBatch]] = defaultdict(list)
        self._summary = None if finished_shards else SummaryAccumulator()
        self._damage = record.damage
        self._has_omitted_subjects = record.left_out
        self.remaining_frame_count = sum(self._pending_counts.values())
        """The number of positions that have not been added yet."""
        self.added_row_count = 0
        """The number of rows that `add_rows` has accepted."""

    def get_shard_index(self, position: int) -> int:
        return bisect_right(self.plan.edges, position) - 1

    def get_edges_in_range(self, start: int, stop: int) -> tuple[int, ...]:
        """Return the shard edges in the interval (`start`, `stop`]."""
        return self.plan.edges[self.get_shard_index(start) + 1 : self.get_shard_index(stop) + 1]

    def find_missing_ranges(self) -> list[tuple[int, int]]:
        """Return the (start, stop) positions of uncommitted shards, with adjacent ranges merged."""
        edges = self.plan.edges
        pending_counts = self._pending_counts
        starts = [edges[index] for index in pending_counts if index - 1 not in pending_counts]
        stops = [edges[index + 1] for index in pending_counts if index + 1 not in pending_counts]
        return list(zip(starts, stops, strict=True))

    def find_missing_blocks(
        self, blocks: Sequence[range]
    ) -> tuple[list[range], dict[int, JoinState]]:
        """Return the `blocks` that the uncommitted shards require, and the resume states.

        The states are keyed by the position at which each run of consecutive blocks starts.
        """
        block_starts = [block.start for block in blocks]
        block_indices = set[int]()
        states = {}
        for start, stop in self.find_missing_ranges():
            earlier_states = map(
                self._read_resume_state, reversed(range(self.get_shard_index(start)))
            )
            state = next(
                (
                    candidate
                    for candidate in earlier_states
                    if candidate and candidate.position in block_starts
                ),
                JoinState(),
            )
            states[state.position] = state
            block_indices.update(
                range(block_starts.index(state.position), bisect_left(block_starts, stop))
            )
        return [blocks[index] for index in sorted(block_indices)], states

    def record_damage(self, cause: str) -> None:
        self._damage = self._damage or cause

    def add_rows(self, joined_rows: JoinedRows) -> list[Shard]:
        """Buffer the rows of `joined_rows`, and return the shards that they complete.

        Rows that belong to committed shards are dropped.
        """
        self._has_omitted_subjects |= joined_rows.states[1].left_out
        edges = self.plan.edges
        first_frames = self.plan.firsts
        completed_shards = []
        frames = joined_rows.rows["frame"].to_numpy()
        for shard_index in range(
            self.get_shard_index(joined_rows.start), self.get_shard_index(joined_rows.stop - 1) + 1
        ):
            if shard_index not in self._pending_counts:
                continue
            shard_stop = edges[shard_index + 1]
            position_count = min(joined_rows.stop, shard_stop) - max(
                joined_rows.start, edges[shard_index]
            )
            row_bounds = [
                *frames.searchsorted(first_frames[shard_index : shard_index + 2]),
                len(frames),
            ]
            rows = joined_rows.rows[row_bounds[0] : row_bounds[1]]
            if len(rows) < position_count:
                self.record_damage("some of its frames do not decode")
            self._buffered_batches[shard_index].append(rows)
            self._pending_counts[shard_index] -= position_count
            self.remaining_frame_count -= position_count
            self.added_row_count += len(rows)
            if not self._pending_counts[shard_index]:
                del self._pending_counts[shard_index]
                state = (
                    joined_rows.get_resume_state(shard_stop)
                    if shard_stop < self.plan.frame_count
                    else None
                )
                if shard_rows := pa.Table.from_batches(self._buffered_batches.pop(shard_index)):
                    completed_shards.append(Shard(first_frames[shard_index], shard_rows, state))
        return completed_shards

    def commit_shard(self, shard: Shard) -> None:
        """Write `shard`, which `add_rows` returned, through the video's transaction."""
        # Store the damage first, so that a resumed run never treats a short shard as complete.
        if self._damage != self.record.damage:
            self.record = self.transaction.save_record(replace(self.record, damage=self._damage))
        metadata = (
            {_STATE_KEY: _STATE_ADAPTER.dump_json(shard.state).decode()} if shard.state else {}
        )
        data = self.transaction.encode_shard(shard.rows, metadata)
        self.transaction.write_shard(shard.first_frame, len(shard.rows), data)
        self._written_shards.add(shard.first_frame)
        if self._summary:
            self._summary.add_rows(shard.rows)

    def close(self, failure: str | None = None) -> VideoRecord:
        """Store and return the video's final record, with status `failed` if `failure` is set.

        A failure is not stored if an earlier run finished the video.
        """
        assert failure or not self._pending_counts
        cause = failure or self._damage
        status: VideoStatus = "failed" if failure else "incomplete" if cause else "done"
        record = replace(
            self.record,
            status=status,
            cause=cause,
            damage=self._damage,
            left_out=self._has_omitted_subjects,
        )
        if failure:
            return self.transaction.save_record(record)
        return self.transaction.commit_video(record, self._written_shards, self._summary)

    def _read_resume_state(self, shard_index: int) -> JoinState | None:
        """Return the resume state in the Parquet metadata of the shard at `shard_index`.

        Return None if the shard is missing, or if another program rewrote it without the state.
        """
        try:
            entry = self.transaction.find_shard(self.plan.firsts[shard_index])
            metadata = pq.read_metadata(RangedFile(entry)).metadata if entry else None
            return _STATE_ADAPTER.validate_json((metadata or {})[_STATE_KEY.encode()])
        except KeyError, ValidationError, pa.ArrowInvalid, NotFoundError, ConflictError:
            return None


def open_assembler(
    output: JobOutput, video: IndexedVideo, root: str | None, edges: tuple[int, ...]
) -> ShardAssembler | ResumeDecision:
    """Return an assembler for the missing shards of `video`, or the decision not to process it."""
    planned_video = plan_video(output, video, root, edges)
    if isinstance(planned_video, ResumeDecision):
        return planned_video
    return ShardAssembler(
        planned_video.transaction, planned_video.record, planned_video.finished_shards
    )
