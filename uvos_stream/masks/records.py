"""The JSON records that a batch job stores in a table: one for the job, and one per input."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from uvos_stream.errors import UsageError
from uvos_stream.hints import Hint
from uvos_stream.masks.layout import FORMAT_VERSION, compute_video_key, get_metadata_uri
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError
from uvos_stream.video.fingerprint import Fingerprint

VideoStatus = Literal["done", "unfinished", "incomplete", "failed", "changed"]
"""The status of an input.

`unfinished`: it is being segmented, or its job was interrupted. `incomplete`: some frames have no
row. `failed`: it could not be segmented. `changed`: it was modified after its rows were written.
"""


@dataclass(frozen=True, slots=True)
class JobRecord:
    """The model and settings that produced a table's rows."""

    mask_settings: Annotated[dict[str, Any], Field(alias="recipe")]
    """The model's hash, the frame sampling options and every setting that affects masks."""
    format: int = FORMAT_VERSION
    """The format version. A job appends only to a table of the current `FORMAT_VERSION`."""
    preset: str | None = field(default=None, compare=False)
    """With `model`, the value from the command line. Both are used only in messages."""
    model: str | None = field(default=None, compare=False)

    @property
    def settings_hash(self) -> str:
        """The `ShardPlan.settings_hash` of each video whose rows were computed with these settings.

        After an interrupted `--overwrite`, videos that still have old rows have a different hash.
        """
        settings = self.mask_settings if self.format == 1 else [self.format, self.mask_settings]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class ShardPlan:
    """The partition of one input into shards, which is stored before any shard is written."""

    settings_hash: Annotated[str, Field(alias="recipe")]
    """The hash of the job's `mask_settings`."""
    fingerprint: Annotated[Fingerprint, Field(alias="identity")]
    edges: tuple[int, ...]
    """The boundaries: shard i has the sampled frames at positions [edges[i], edges[i + 1])."""
    firsts: tuple[int, ...]
    """The index of each shard's first frame, which determines its file name."""
    duration_s: float
    """The duration of the entire video."""
    cuts: tuple[int, ...] | None = None
    """The positions at which shots start, for models that need them in advance."""
    hints: tuple[Hint, ...] = ()
    """The hints from which the rows are computed, each with its id and frame resolved."""

    @property
    def frame_count(self) -> int:
        """The number of sampled frames."""
        return self.edges[-1]

    @property
    def rows_hash(self) -> str:
        """A hash that is equal for plans that produce the same rows, regardless of sharding."""
        hints = [hint.model_dump_json(exclude_defaults=True) for hint in self.hints]
        content_hashes = self.fingerprint.digest, self.fingerprint.full_hash
        hash_inputs = self.settings_hash, content_hashes, self.frame_count, hints
        return hashlib.sha256(repr(hash_inputs).encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class VideoRecord:
    """The state of one input after the last job that included it."""

    video: str
    uri: str
    """The absolute path or URI from which the input was read."""
    root: str | None
    status: VideoStatus
    cause: str | None = None
    plan: ShardPlan | None = None
    """None if the input has never been opened successfully."""
    damage: str | None = None
    """The corruption found in the planned input. A shard can lack rows only if this is set."""
    replacing: bool = False
    """Whether the plan's shards are being moved into the table, so some files may be outdated."""
    left_out: bool = False
    """Whether subjects were omitted because a frame had more than the settings allow."""
    transaction_id: str | None = field(default=None, compare=False)
    """The id of the only transaction that may write this video's shards."""
    journal_id: str | None = field(default=None, compare=False)
    """While `replacing` is set, the id of the journal that lists the files to move."""
    backup_id: str | None = field(default=None, compare=False)
    """The id of the backup of this video's rows that Undo restores."""

    @property
    def relative_path(self) -> str:
        """The path of the input relative to a `--root` that specifies its new location."""
        return self.video if self.root else PurePosixPath(self.video).name


_JOB_ADAPTER = TypeAdapter(JobRecord)
_VIDEO_ADAPTER = TypeAdapter(VideoRecord)
_BUNDLE_ADAPTER = TypeAdapter(dict[str, tuple[str, VideoRecord]])


def get_job_record_uri(table_uri: str) -> str:
    return get_metadata_uri(table_uri, "job.json")


def get_record_uri(table_uri: str, video: str) -> str:
    return get_metadata_uri(table_uri, "videos", f"{compute_video_key(video)}.json")


def encode_record(record: JobRecord | VideoRecord) -> bytes:
    """Return `record` as JSON. Keys that were added after format 1 are omitted if unset."""
    if isinstance(record, JobRecord):
        return _JOB_ADAPTER.dump_json(record, indent=2, by_alias=True, exclude_none=True)
    optional_keys = "replacing", "left_out", "transaction_id", "journal_id", "backup_id"
    unset_keys: dict[str, Any] = {name: True for name in optional_keys if not getattr(record, name)}
    if record.plan:
        unset_keys["plan"] = {} if record.plan.hints else {"hints": True}
        unset_keys["plan"]["fingerprint"] = {
            name for name, value in asdict(record.plan.fingerprint).items() if value is None
        }
    return _VIDEO_ADAPTER.dump_json(record, by_alias=True, exclude=unset_keys)


def read_job_record(table_uri: str) -> JobRecord | None:
    """Return the job record of `table_uri`, or None if no batch job has written to it.

    Raise `UsageError` if the table's format is newer than `FORMAT_VERSION`.
    """
    try:
        data = files.read_bytes(get_job_record_uri(table_uri))
    except NotFoundError:
        return None
    with suppress(ValueError, KeyError, TypeError):  # `_parse_record` reports these errors.
        if (format_version := json.loads(data)["format"]) > FORMAT_VERSION:
            raise UsageError(
                f"{table_uri} is a mask table of format {format_version}, and this version reads "
                f"up to format {FORMAT_VERSION}. Upgrade uvos-stream."
            )
    return _parse_record(_JOB_ADAPTER, data, get_job_record_uri(table_uri))


def read_record(table_uri: str, video: str) -> VideoRecord | None:
    """Return the record of `video` in `table_uri`, or None if it has no record."""
    return read_record_at(get_record_uri(table_uri, video))


def read_record_at(uri: str) -> VideoRecord | None:
    try:
        return _parse_record(_VIDEO_ADAPTER, files.read_bytes(uri), uri)
    except NotFoundError:
        return None


def replace_record(
    uri: str, record: JobRecord | VideoRecord, expected_record: JobRecord | VideoRecord | None
) -> bool:
    """Write `record` atomically if `uri` contains `expected_record`, and return True on success.

    If `expected_record` is None, the file must not exist.
    """
    if expected_record is None:
        return files.create_file(uri, encode_record(record))
    try:
        data, version = files.read_with_version(uri)
    except NotFoundError:
        return False
    stored_record = (
        _parse_record(_JOB_ADAPTER, data, uri)
        if isinstance(expected_record, JobRecord)
        else _parse_record(_VIDEO_ADAPTER, data, uri)
    )
    is_unchanged = encode_record(stored_record) == encode_record(expected_record)
    return is_unchanged and files.replace_version(uri, encode_record(record), version)


def mark_outdated(record: VideoRecord, settings_hash: str) -> VideoRecord:
    """Return `record`, marked `unfinished` if it is `done` but does not match `settings_hash`."""
    plan_hash = record.plan.settings_hash if record.plan else None
    if record.status != "done" or not plan_hash or plan_hash == settings_hash:
        return record
    cause = "its rows were made with earlier settings. Run the job with --overwrite to replace them"
    return replace(record, status="unfinished", cause=cause)


def is_planned(table_uri: str, video: str) -> bool:
    """Return whether a job has opened `video` as a single video and stored its shard plan."""
    return bool((record := read_record(table_uri, video)) and record.plan)


def read_records(table_uri: str, *, update_bundle: bool = False) -> dict[str, VideoRecord]:
    """Return the record of every input of `table_uri`, by video key.

    Records are read from the bundle `videos.json`. Only those written since the last call with
    `update_bundle` are read individually.

    >>> from uvos_stream.storage.uri import normalise_uri
    >>> [record.status for record in read_records(normalise_uri("masks")).values()]
    ['done']
    """
    try:
        bundle = _BUNDLE_ADAPTER.validate_json(
            files.read_bytes(get_metadata_uri(table_uri, "videos.json"))
        )
    except NotFoundError, ValidationError:  # The bundle is only a cache.
        bundle = {}
    listing = list_metadata_files(table_uri, "videos")
    entries = {key: entry for key, entry in bundle.items() if listing.get(key, "?")[0] == entry[0]}
    stale_keys = [key for key in listing if key not in entries]
    records = files.map_requests(table_uri, read_record_at, [listing[key][1] for key in stale_keys])
    for key, record in zip(stale_keys, records, strict=True):
        if record:
            entries[key] = listing[key][0], record
    if update_bundle and entries != bundle:
        files.write_bytes(
            get_metadata_uri(table_uri, "videos.json"),
            _BUNDLE_ADAPTER.dump_json(entries, by_alias=True),
        )
    return {key: record for key, (_, record) in sorted(entries.items())}


def list_metadata_files(table_uri: str, directory_name: str) -> dict[str, tuple[str, str]]:
    """Return the version and URI of each file in `_uvos/<directory_name>`, by video key."""
    return {
        name.removesuffix(".json"): (f"{file_info.version}/{file_info.size}", file_info.uri)
        for file_info in files.iter_files(get_metadata_uri(table_uri, directory_name))
        if (name := file_info.uri.rpartition("/")[2]).startswith("v-") and name.endswith(".json")
    }


def _parse_record[T](adapter: TypeAdapter[T], data: bytes, uri: str) -> T:
    try:
        return adapter.validate_json(data)
    except ValidationError as error:
        raise UsageError(
            f"{uri} is damaged ({error.errors()[0]['msg']}). Restore it, or use another output."
        ) from error
