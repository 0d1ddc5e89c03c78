"""Journalled replacement of a video's shards in the table with its staged shards.

`commit_replacement` writes a journal, and commits it with one compare-and-swap of the video's
record. Each step of the journal moves a staged file into the table, which consumes that file. So
several jobs may replay the journal at once, or after a kill, and each step takes effect once.
"""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from uvos_stream.job.output import JobOutput
from uvos_stream.job.staged_files import (
    RECORD_NAME,
    FileGroup,
    StagedShard,
    delete_obsolete_staged_files,
)
from uvos_stream.looks.seam import MIN_IOU
from uvos_stream.masks.layout import get_shard_uri
from uvos_stream.masks.records import VideoRecord, read_record_at
from uvos_stream.masks.row import MaskRow
from uvos_stream.masks.statistics import store_statistics
from uvos_stream.masks.writer import encode_rows
from uvos_stream.storage import files
from uvos_stream.storage.store import FileInfo, NotFoundError
from uvos_stream.structures.rle import compute_rle_ious


@dataclass(frozen=True, slots=True)
class _Journal:
    record: VideoRecord
    """The record to store after all steps have been applied."""
    steps: list[tuple[str, int]]
    """The moves in order, as (staged file name, first frame of the target shard)."""
    shard_sizes: dict[int, int]
    """The size in bytes of each new shard, by first frame."""


_JOURNAL_ADAPTER = TypeAdapter(_Journal)


def commit_replacement(
    output: JobOutput,
    stored_record: VideoRecord,
    record: VideoRecord,
    shards: Mapping[int, StagedShard],
) -> bool:
    """Commit `record` and `shards`, which are staged in the transaction of `stored_record`.

    Return False if `stored_record` is stale. `finish_replacement` then moves the files.
    """
    group = FileGroup.from_transaction(
        output.uri, stored_record.video, stored_record.transaction_id
    )
    old_shards = output.list_shards(stored_record.video)
    journal_id = secrets.token_hex(8)
    new_shards = {first_frame: shard.entry for first_frame, shard in shards.items()}
    try:
        changed_first_frames = [
            first_frame
            for first_frame in sorted(old_shards | new_shards)
            if not _has_same_content(old_shards.get(first_frame), new_shards.get(first_frame))
        ]
        stale_first_frames = [
            first_frame for first_frame in changed_first_frames if first_frame in old_shards
        ]
        has_same_settings = (
            stored_record.plan
            and record.plan
            and stored_record.plan.settings_hash == record.plan.settings_hash
        )
        can_mix = has_same_settings and _can_mix_shards(stale_first_frames, old_shards, new_shards)
    except NotFoundError:
        if output.is_current(stored_record):
            raise
        return False
    steps = []
    if not can_mix:
        # Empty the stale shards first, so that readers see a prefix of either the old or the new
        # rows, never a mix. A delete is unsafe: if delayed, it could remove the new shard.
        empty_shard = encode_rows([], {"uvos.journal": journal_id})
        for first_frame in reversed(stale_first_frames):
            if first_frame != changed_first_frames[0] or first_frame not in shards:
                name = f"{journal_id}-{first_frame:09d}.empty"
                files.write_bytes(group.get_uri(name), empty_shard)
                steps.append((name, first_frame))
    steps += [
        (shards[first_frame].name, first_frame)
        for first_frame in changed_first_frames
        if first_frame in shards
    ]
    record = replace(record, transaction_id=None, journal_id=None)
    journal = _Journal(
        record, steps, {first_frame: entry.size for first_frame, entry in new_shards.items()}
    )
    files.write_bytes(
        group.get_uri(f"{journal_id}.json"), _JOURNAL_ADAPTER.dump_json(journal, by_alias=True)
    )
    committed_record = replace(
        record,
        status="unfinished",
        cause=None,
        replacing=True,
        transaction_id=stored_record.transaction_id,
        journal_id=journal_id,
    )
    return output.save_record(committed_record, stored_record)


def finish_replacement(output: JobOutput, video: str) -> VideoRecord | None:
    """Complete the committed replacement of `video`, if any, and return its current record."""
    while (record := output.read_record(video)) and record.replacing:
        group = FileGroup.from_transaction(output.uri, video, record.transaction_id)
        if record.journal_id:
            _replay_journal(output, record, group)
        elif (
            staged_record := read_record_at(group.get_uri(RECORD_NAME))
        ) and staged_record.plan == record.plan:
            shards = group.list_shards()  # The legacy layout has no journal.
            if staged_record.plan and (
                staged_record.status != "done" or shards.keys() >= set(staged_record.plan.firsts)
            ):
                commit_replacement(output, record, staged_record, shards)
            else:
                _discard_plan(output, record)
        else:
            _discard_plan(output, record)
    return record


def _replay_journal(output: JobOutput, record: VideoRecord, group: FileGroup) -> None:
    table_uri = output.uri
    video = record.video
    try:
        data = files.read_bytes(group.get_uri(f"{record.journal_id}.json"))
    except NotFoundError:
        _discard_plan(output, record)
        return
    journal = _JOURNAL_ADAPTER.validate_json(data)
    for name, first_frame in journal.steps:
        with suppress(NotFoundError):  # The step was already applied.
            files.move_file(group.get_uri(name), get_shard_uri(table_uri, video, first_frame))
    shards = output.list_shards(video)
    if not output.is_current(record):  # `shards` may belong to a later plan.
        return
    for first_frame in shards.keys() - journal.shard_sizes.keys():
        files.delete_version(shards.pop(first_frame))
    if {first_frame: entry.size for first_frame, entry in shards.items()} != journal.shard_sizes:
        _discard_plan(output, record)
    elif output.save_record(journal.record, record):
        delete_obsolete_staged_files(table_uri, video)
        store_statistics(table_uri, journal.record)


def _discard_plan(output: JobOutput, record: VideoRecord) -> None:
    """Remove the plan from `record`, because another program deleted its staged files.

    Old shards can no longer be distinguished from new shards, so only `--overwrite` can continue.
    This has no effect if `record` is stale.
    """
    unplanned_record = VideoRecord(record.video, record.uri, record.root, "unfinished")
    output.save_record(unplanned_record, record)


def _has_same_content(old_file: FileInfo | None, new_file: FileInfo | None) -> bool:
    if not (old_file and new_file and old_file.size == new_file.size):
        return False
    return files.read_bytes(old_file.uri) == files.read_bytes(new_file.uri)


def _can_mix_shards(
    first_frames: list[int], old_shards: Mapping[int, FileInfo], new_shards: Mapping[int, FileInfo]
) -> bool:
    """Return True if the old and new shards at `first_frames` can coexist in the table.

    Each new shard must contain the old shard's frames, and each id must denote the same subject.
    """
    if not new_shards.keys() >= set(first_frames):
        return False
    old_ids = set[int]()
    new_ids = set[int]()
    matched_id_pairs = set[tuple[int, int]]()
    for first_frame in first_frames:
        new_rows = {row.frame: row for row in _read_rows(new_shards[first_frame])}
        new_ids.update(subject.id for row in new_rows.values() for subject in row.subjects)
        try:
            old_rows = _read_rows(old_shards[first_frame])
        except pa.ArrowException, OSError:  # A corrupt file is replaced like any other.
            return False
        for row in old_rows:
            if row.frame not in new_rows:
                return False
            old_ids.update(subject.id for subject in row.subjects)
            matched_id_pairs.update(_match_subject_ids(row, new_rows[row.frame]))
    return matched_id_pairs == {(subject_id, subject_id) for subject_id in old_ids & new_ids}


def _read_rows(entry: FileInfo) -> Iterable[MaskRow]:
    shard = pq.ParquetFile(pa.BufferReader(files.read_bytes(entry.uri)))
    return map(MaskRow.from_dict, shard.read(use_threads=False).to_pylist())


def _match_subject_ids(old_row: MaskRow, new_row: MaskRow) -> list[tuple[int, int]]:
    """Return the (old id, new id) pairs whose masks have an IoU of at least `MIN_IOU`."""
    if (old_row.height, old_row.width) != (new_row.height, new_row.width):
        return []
    old_rles = [subject.rle for subject in old_row.subjects]
    new_rles = [subject.rle for subject in new_row.subjects]
    ious = compute_rle_ious(old_rles, new_rles, new_row.height, new_row.width)
    return [
        (old_row.subjects[old_index].id, new_row.subjects[new_index].id)
        for old_index, new_index in np.argwhere(ious >= MIN_IOU)
    ]
