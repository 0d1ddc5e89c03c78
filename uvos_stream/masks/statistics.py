"""Stored statistics of finished videos, so that `videos` and `subjects` need not read their rows.

The statistics are a cache. Each entry has a stamp, which is a hash of the video's plan and of its
files' names and sizes, and is ignored once the stamp no longer matches. The stamp excludes
modification times, so it stays valid when the table is copied.
"""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from uvos_stream.errors import UvosError
from uvos_stream.masks.format_1 import ShotIdResolver
from uvos_stream.masks.layout import ShardFile, compute_video_key, get_metadata_uri, iter_shards
from uvos_stream.masks.records import VideoRecord, list_metadata_files, read_records
from uvos_stream.masks.shards import ShardReader
from uvos_stream.masks.summary import SummaryAccumulator
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError

log = logging.getLogger(__name__)

STATISTICS_VERSION = 1
"""The version of the statistics. Increment it when the definition of a statistic changes."""


def store_statistics(
    table_uri: str, record: VideoRecord, accumulator: SummaryAccumulator | None = None
) -> None:
    """Store the statistics of the finished video of `record`, and log a warning on failure.

    If `accumulator` has received all the video's rows, they are not read back from the table.
    """
    try:
        _write_statistics(table_uri, record, accumulator)
    except UvosError as error:
        log.warning("Cannot store the statistics of %s: %s", record.video, error)


def backfill_statistics(table_uri: str) -> tuple[int, list[str]]:
    """Store the missing statistics of the finished videos in `table_uri`.

    Return the number of videos whose statistics were stored, and the error messages of the others.
    """
    shards = list(iter_shards(table_uri))
    records = read_records(table_uri, update_bundle=True)
    missing_keys = (
        _compute_stamps(records, shards).keys() - read_statistics(table_uri, records, shards).keys()
    )
    stored_count = 0
    error_messages = []
    for key in sorted(missing_keys):
        try:
            stored_count += records[key].status != "unfinished" and _write_statistics(
                table_uri, records[key]
            )
        except UvosError as error:
            error_messages.append(str(error))
    bundle_statistics(table_uri)
    return stored_count, error_messages


def bundle_statistics(table_uri: str) -> None:
    """Copy all statistics of `table_uri` into one file, which readers fetch in one request."""
    bundle = _read_bundle(table_uri)
    listing = list_metadata_files(table_uri, "statistics")
    entries = {key: entry for key, entry in bundle.items() if listing.get(key, "?")[0] == entry[0]}
    for key, (stamp, json_row) in _read_statistics_files(
        table_uri, listing.keys() - entries.keys()
    ).items():
        entries[key] = [listing[key][0], stamp, json_row]
    if entries != bundle:
        files.write_bytes(
            get_metadata_uri(table_uri, "statistics.json"), json.dumps(entries).encode()
        )


def read_statistics(
    table_uri: str, records: Mapping[str, VideoRecord], shards: Iterable[ShardFile]
) -> dict[str, str]:
    """Return the statistics that are valid for `records` and `shards`, by video key.

    Each value is a row of `SUMMARY_SCHEMA` as JSON.
    """
    stamps = _compute_stamps(records, shards)
    json_rows = dict[str, str]()
    keys_to_read: Iterable[str] = stamps
    if len(stamps) > 1:
        bundle_items = _read_bundle(table_uri).items()
        json_rows = {
            key: json_row for key, (_, stamp, json_row) in bundle_items if stamps.get(key) == stamp
        }
        missing_keys = stamps.keys() - json_rows.keys()
        keys_to_read = (
            missing_keys and missing_keys & list_metadata_files(table_uri, "statistics").keys()
        )
    file_items = _read_statistics_files(table_uri, keys_to_read).items()
    return json_rows | {
        key: json_row for key, (stamp, json_row) in file_items if stamps[key] == stamp
    }


def _write_statistics(
    table_uri: str, record: VideoRecord, accumulator: SummaryAccumulator | None = None
) -> bool:
    video_key = compute_video_key(record.video)
    shards = sorted(iter_shards(table_uri, record.video), key=lambda shard: shard.first_frame)
    if not (stamp := _compute_stamps({video_key: record}, shards).get(video_key)):
        return False
    if accumulator is None:
        accumulator = SummaryAccumulator(
            partial(ShotIdResolver(table_uri).resolve_frames, record.video)
        )
        for reader in files.map_requests(table_uri, ShardReader, shards):
            for row_group in reader.iter_row_groups_without_rle():
                accumulator.add_rows(row_group)
        if set(iter_shards(table_uri, record.video)) != set(shards):
            return False  # Another job is replacing the shards.
    statistics = {"stamp": stamp, "video": record.video} | accumulator.compute_statistics()
    files.write_bytes(_get_statistics_uri(table_uri, video_key), json.dumps(statistics).encode())
    return True


def _compute_stamps(
    records: Mapping[str, VideoRecord], shards: Iterable[ShardFile]
) -> dict[str, str]:
    shard_sizes = defaultdict(list)
    for key, first_frame, file_info in shards:
        shard_sizes[key].append((first_frame, file_info.size))
    stamps = {}
    for key, record in records.items():
        if (plan := record.plan) and key in shard_sizes and not record.replacing:
            hints = [hint.model_dump_json(exclude_defaults=True) for hint in plan.hints]
            digest = plan.fingerprint.digest + plan.fingerprint.full_hash
            hash_inputs = (
                STATISTICS_VERSION,
                plan.settings_hash,
                digest,
                hints,
                sorted(shard_sizes[key]),
            )
            stamps[key] = hashlib.sha256(repr(hash_inputs).encode()).hexdigest()[:16]
    return stamps


def _get_statistics_uri(table_uri: str, video_key: str) -> str:
    return get_metadata_uri(table_uri, "statistics", f"{video_key}.json")


def _read_statistics_files(table_uri: str, video_keys: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the stamp and JSON row of each of `video_keys`, omitting missing or corrupt files."""

    def read_file(video_key: str) -> dict[str, tuple[str, str]]:
        with suppress(NotFoundError, ValueError, KeyError, TypeError):
            statistics = json.loads(files.read_bytes(_get_statistics_uri(table_uri, video_key)))
            return {video_key: (statistics.pop("stamp"), json.dumps(statistics))}
        return {}

    return {
        key: entry
        for entries in files.map_requests(table_uri, read_file, video_keys)
        for key, entry in entries.items()
    }


def _read_bundle(table_uri: str) -> dict[str, list[str]]:
    """Return the bundled [file version, stamp, JSON row] of each video, by video key."""
    with suppress(NotFoundError, ValueError):
        return json.loads(files.read_bytes(get_metadata_uri(table_uri, "statistics.json")))
    return {}
