"""Transactions, through which every shard of a batch video is written.

A video's record identifies its current transaction, and changes only by compare-and-swap. Jobs with
the same plan compute identical rows, so they share a transaction. A job with a different plan
begins a new transaction immediately, without locking, and the earlier jobs stop.

A writer may be suspended between checking the record and writing, so a check alone is not enough.
A file enters the table only by a move, whose source was written before the check. A new transaction
deletes those sources before it reads the table, so a late move fails.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from uvos_stream.errors import UvosError
from uvos_stream.job.output import JobOutput, ReplacedError
from uvos_stream.job.replacement import commit_replacement, finish_replacement
from uvos_stream.job.resume import resolve_mismatch
from uvos_stream.job.staged_files import (
    RECORD_NAME,
    FileGroup,
    create_pending_uri,
    delete_obsolete_staged_files,
    delete_pending_files,
)
from uvos_stream.masks.layout import get_shard_uri
from uvos_stream.masks.records import ShardPlan, VideoRecord, encode_record
from uvos_stream.masks.statistics import store_statistics
from uvos_stream.masks.summary import SummaryAccumulator
from uvos_stream.masks.writer import encode_row_groups
from uvos_stream.storage import files
from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import ConflictError, FileInfo, NotFoundError


def choose_transaction_id(stored_record: VideoRecord | None, prefix: str) -> str:
    """Return the transaction id of `stored_record` if it has `prefix`, or else a new such id."""
    if (
        stored_record
        and stored_record.transaction_id
        and stored_record.transaction_id.startswith(f"{prefix}-")
    ):
        return stored_record.transaction_id
    return f"{prefix}-{secrets.token_hex(8)}"


class Transaction(ABC):
    """One job's handle to a transaction. Writes raise `ReplacedError` once it is superseded."""

    def __init__(self, output: JobOutput, video: str, transaction_id: str) -> None:
        self.output = output
        self.video = video
        self.transaction_id = transaction_id

    def claim_video(self, record: VideoRecord, expected_record: VideoRecord | None) -> bool:
        """Store `record` with this transaction's id. Return False if `expected_record` is stale."""
        self.output.acquire_lease(self.video)
        return self.output.save_record(
            replace(record, transaction_id=self.transaction_id), expected_record
        )

    def revoke_earlier_writes(self) -> None:
        """Delete the source of every move that an earlier transaction might still make."""
        delete_pending_files(self.output.uri, self.video)
        delete_obsolete_staged_files(self.output.uri, self.video)

    def verify_current(self) -> VideoRecord:
        """Return the stored record. Raise a `ReplacedError` if the job or transaction is stale."""
        self.output.verify_job()
        stored_record = self.output.read_record(self.video)
        if not stored_record or not self._matches_record(stored_record):
            raise ReplacedError(
                f"Another job has replaced the plan of {self.video} in {self.output.uri}, so this "
                "job stopped."
            )
        return stored_record

    def encode_shard(self, rows: pa.Table, metadata: Mapping[str, str]) -> bytes:
        return encode_row_groups(
            rows.schema.with_metadata({**self.output.metadata, **metadata}), [rows]
        )

    @abstractmethod
    def write_shard(self, first_frame: int, row_count: int, data: bytes) -> None: ...

    @abstractmethod
    def find_shard(self, first_frame: int) -> FileInfo | None:
        """Return the shard at `first_frame` if it was written before this job opened the video."""

    @abstractmethod
    def save_record(self, record: VideoRecord) -> VideoRecord:
        """Store the damage or failure in `record`, and return it merged with other jobs' damage."""

    @abstractmethod
    def commit_video(
        self, record: VideoRecord, first_frames: Set[int], summary: SummaryAccumulator | None
    ) -> VideoRecord:
        """Finalize the video, whose shards start at `first_frames`, and return its record.

        `summary` covers all of the video's rows, or is None if this job computed only some of them.
        """

    def _matches_record(self, stored_record: VideoRecord) -> bool:
        return stored_record.transaction_id == self.transaction_id


class AppendTransaction(Transaction):
    """A transaction that adds the stored plan's missing shards, each visible immediately."""

    def write_shard(self, first_frame: int, row_count: int, data: bytes) -> None:
        while True:
            pending_uri = create_pending_uri(self.output.uri, self.video)
            files.write_bytes(pending_uri, data)
            try:
                self.verify_current()
            except ReplacedError:
                files.delete_file(pending_uri)
                raise
            with suppress(NotFoundError):
                files.move_file(
                    pending_uri, get_shard_uri(self.output.uri, self.video, first_frame)
                )
                break
        self.output.add_committed_rows(row_count)

    def find_shard(self, first_frame: int) -> FileInfo | None:
        return files.get_file_info(get_shard_uri(self.output.uri, self.video, first_frame))

    def save_record(self, record: VideoRecord) -> VideoRecord:
        while True:
            stored_record = self.verify_current()
            merged_record = replace(
                record,
                damage=record.damage or stored_record.damage,
                left_out=record.left_out or stored_record.left_out,
                transaction_id=self.transaction_id,
            )
            if merged_record.status == "done" and merged_record.damage:
                merged_record = replace(
                    merged_record, status="incomplete", cause=merged_record.damage
                )
            is_finished = stored_record.status in ("done", "incomplete")
            if (merged_record.status == "failed" and is_finished) or self.output.save_record(
                merged_record, stored_record
            ):
                return merged_record

    def commit_video(
        self, record: VideoRecord, first_frames: Set[int], summary: SummaryAccumulator | None
    ) -> VideoRecord:
        record = self.save_record(record)
        store_statistics(self.output.uri, record, summary)
        return record


class ReplaceTransaction(Transaction):
    """A transaction that stages the shards of `plan`, and replaces the old shards on commit.

    The video's rows and status in the table are unchanged until every shard is staged.
    """

    def __init__(self, output: JobOutput, video: str, transaction_id: str, plan: ShardPlan) -> None:
        super().__init__(output, video, transaction_id)
        self.group = FileGroup.from_transaction(output.uri, video, transaction_id)
        self.backup_id: str | None = None
        """If set, the commit makes this the video's undo backup."""
        self._plan_hash = plan.rows_hash
        self._resumed_shards = dict[int, FileInfo]()
        self._staged_row_count = 0

    def resume_staged_shards(self, plan: ShardPlan) -> set[int]:
        """Reuse the staged shards that are complete for `plan`, and return their first frames."""
        frame_counts = dict(zip(plan.firsts, np.diff(plan.edges), strict=True))
        self._resumed_shards = {
            first_frame: shard.entry
            for first_frame, shard in self.group.list_shards().items()
            if shard.row_count == frame_counts.get(first_frame)
        }
        self._staged_row_count = 0  # Copied shards do not count as rows that this job computed.
        return set(self._resumed_shards)

    def copy_shards(self, source: FileGroup) -> set[int]:
        """Stage a copy of each shard of `source`, and return their first frames."""
        shards = source.list_shards()
        for first_frame, shard in shards.items():
            with suppress(NotFoundError):  # `commit_video` raises an error if a shard is missing.
                data = files.read_bytes(shard.entry.uri)
                self.write_shard(
                    first_frame, pq.read_metadata(pa.BufferReader(data)).num_rows, data
                )
        return set(shards)

    def write_shard(self, first_frame: int, row_count: int, data: bytes) -> None:
        if self._is_open(self.verify_current()):
            self.group.write_shard(first_frame, row_count, data)
            self._staged_row_count += row_count

    def find_shard(self, first_frame: int) -> FileInfo | None:
        return self._resumed_shards.get(first_frame)

    def save_record(self, record: VideoRecord) -> VideoRecord:
        if self._is_open(self.verify_current()):
            files.write_bytes(self.group.get_uri(RECORD_NAME), encode_record(record))
        return record

    def commit_video(
        self, record: VideoRecord, first_frames: Set[int], summary: SummaryAccumulator | None
    ) -> VideoRecord:
        output = self.output
        self.save_record(record)
        while self._is_open(stored_record := self.verify_current()):
            shards = self.group.list_shards()
            if missing_count := len(first_frames - shards.keys()):
                if not output.is_current(stored_record):
                    continue
                raise UvosError(
                    f"{missing_count} staged shards of {self.video} were deleted from "
                    f"{self.group.directory}, so its old rows are kept."
                )
            new_count = sum(shard.row_count for shard in shards.values())
            if not output.overwrite and new_count < (old_count := count_rows(output, self.video)):
                cause = f"it has changed, and now gives {new_count:,} rows, not {old_count:,}"
                return replace(record, status="changed", cause=resolve_mismatch(output, cause)[1])
            record = replace(record, backup_id=self.backup_id or stored_record.backup_id)
            if commit_replacement(output, stored_record, record, shards):
                output.add_committed_rows(self._staged_row_count)
                break
        # The transaction is committed, either by this job or by another job with the same plan.
        final_record = finish_replacement(output, self.video)
        delete_obsolete_staged_files(output.uri, self.video)
        return final_record or record

    def _is_open(self, stored_record: VideoRecord) -> bool:
        return stored_record.transaction_id == self.transaction_id and not stored_record.replacing

    def _matches_record(self, stored_record: VideoRecord) -> bool:
        has_plan = (
            stored_record.plan is not None and stored_record.plan.rows_hash == self._plan_hash
        )
        return super()._matches_record(stored_record) or (
            has_plan and not stored_record.transaction_id
        )


def read_row_counts(output: JobOutput, video: str) -> dict[int, int]:
    """Return the row count of each shard of `video` in the table, by first frame."""
    row_counts = {}
    for first_frame, entry in output.list_shards(video).items():
        with suppress(NotFoundError, ConflictError):  # Another job is replacing it.
            row_counts[first_frame] = pq.read_metadata(RangedFile(entry)).num_rows
    return row_counts


def count_rows(output: JobOutput, video: str) -> int:
    return sum(read_row_counts(output, video).values())
