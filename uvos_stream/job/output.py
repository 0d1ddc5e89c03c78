"""A job's access to its output table, with writes that fail once the job record is replaced."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.hints import Hint
from uvos_stream.job.changes import describe_changes
from uvos_stream.job.lease import Lease
from uvos_stream.masks import records
from uvos_stream.masks.layout import (
    FORMAT_VERSION,
    compute_video_key,
    get_metadata_uri,
    iter_shards,
)
from uvos_stream.masks.records import JobRecord, VideoRecord
from uvos_stream.masks.statistics import bundle_statistics
from uvos_stream.storage import files
from uvos_stream.storage.store import FileInfo, StorageError

SUMMARY_FILE_NAME = "summary.json"
_MAX_LISTED_VIDEOS = 10


class ReplacedError(UvosError):
    """Another job has replaced this job's record or transaction."""


class JobOutput:
    """The table at `uri`, as written by the job whose record is `job`.

    `validate_table` fills `records` and `committed_shards` (the shards' first frames), both by
    video key. A job preempts any other writer of a video. If `preempt` is False, it respects their
    leases instead.
    """

    def __init__(
        self,
        uri: str,
        job: JobRecord,
        metadata: Mapping[str, str],
        overwrite: bool,
        *,
        preempt: bool = True,
    ) -> None:
        self.uri = uri
        self.overwrite = overwrite
        self.metadata = metadata
        self.job = job
        self.settings_hash = job.settings_hash
        self.records: dict[str, VideoRecord] = {}
        self.committed_shards: dict[str, set[int]] = {}
        self.hints: Mapping[str, tuple[Hint, ...]] = {}
        """The hints that were passed to this job, by video name."""
        self.committed_row_count = 0
        """The number of rows that this job has committed."""
        self.lease = Lease(uri)
        self._preempt = preempt
        self._replaced_job: JobRecord | None = None
        self._row_count_lock = threading.Lock()

    def validate_table(self, videos: Iterable[str]) -> None:
        """Read the table, and raise a `UsageError` if a job over `videos` may not write to it."""
        if "/runtime_resources/working_dir_files/" in self.uri:
            raise UsageError(
                f"{self.uri} is inside the Ray job's working directory, which Ray deletes. "
                "Set --out to a bucket or an absolute path."
            )
        files.check_bucket(self.uri)
        try:
            stored_job = records.read_job_record(self.uri)
            self._replaced_job = None if stored_job == self.job else stored_job
            input_keys = (
                set(map(compute_video_key, videos))
                if self._replaced_job and self.overwrite
                else set()
            )
            self._read_table_state()
            if self._replaced_job:
                self._validate_settings_change(self._replaced_job, input_keys)
        except StorageError as error:
            raise UsageError(f"Cannot use the output {self.uri}: {error.cause}.") from error

    def claim_table(self) -> None:
        """Store the job record by compare-and-swap.

        Raise a `UsageError` if a concurrent job with different mask settings stored its record
        first.
        """
        try:
            is_stored = records.replace_record(
                records.get_job_record_uri(self.uri), self.job, self._replaced_job
            )
            if not is_stored and records.read_job_record(self.uri) != self.job:
                raise UsageError(
                    f"Another job has just started on {self.uri} with other settings. "
                    "Use another --out."
                )
        except StorageError as error:
            raise UsageError(f"Cannot write to {self.uri}: {error.cause}.") from error

    def resolve_hints(self, video: str, record: VideoRecord | None) -> tuple[Hint, ...]:
        """Return this job's hints for `video`, or the hints in `record` if the job has no entry."""
        return self.hints.get(video, record.plan.hints if record and record.plan else ())

    def read_record(self, video: str) -> VideoRecord | None:
        """Read and return the current record of `video`, or None if it has none."""
        return records.read_record(self.uri, video)

    def is_current(self, record: VideoRecord) -> bool:
        """Return True if `record` equals the stored record, including its transaction ids."""
        stored_record = self.read_record(record.video)
        return stored_record is not None and records.encode_record(
            stored_record
        ) == records.encode_record(record)

    def list_shards(self, video: str) -> dict[int, FileInfo]:
        """List the current shards of `video`, and return them by first frame."""
        return {first_frame: entry for _, first_frame, entry in iter_shards(self.uri, video)}

    def save_record(self, record: VideoRecord, expected_record: VideoRecord | None) -> bool:
        """Store `record` if the stored record equals `expected_record`. Return True on success."""
        self.verify_job()
        return records.replace_record(
            records.get_record_uri(self.uri, record.video), record, expected_record
        )

    def acquire_lease(self, video: str) -> None:
        """Add `video` to the lease. Without `preempt`, it may raise a `LeaseHeldError`."""
        self.lease.acquire_video(video)
        if not self._preempt:
            self.lease.check_available(video)

    def add_committed_rows(self, row_count: int) -> None:
        with self._row_count_lock:
            self.committed_row_count += row_count

    def verify_job(self) -> None:
        """Raise a `ReplacedError` unless the table's job record is this job's."""
        if records.read_job_record(self.uri) != self.job:
            raise ReplacedError(
                f"The job's record in {self.uri} was replaced or removed, for example by another "
                "job with --overwrite, so this job stopped."
            )

    def finish_job(self, summary_json: bytes) -> None:
        """Store `summary_json`, and bundle the table's records and statistics for readers."""
        self.verify_job()
        files.write_bytes(get_metadata_uri(self.uri, SUMMARY_FILE_NAME), summary_json)
        bundle_statistics(self.uri)
        plans = (
            record.plan for record in records.read_records(self.uri, update_bundle=True).values()
        )
        settings_hashes = {plan.settings_hash for plan in plans if plan}
        if (
            self._replaced_job
            and self.committed_shards
            and self.settings_hash not in settings_hashes
        ):
            # No video has a plan with the new settings, so restore the previous job record.
            records.replace_record(
                records.get_job_record_uri(self.uri), self._replaced_job, self.job
            )

    def _read_table_state(self) -> None:
        # List shards before records: a plan is stored first, so each listed shard has its record.
        self.committed_shards = defaultdict(set)
        for key, first_frame, _ in iter_shards(self.uri):
            self.committed_shards[key].add(first_frame)
        self.records = records.read_records(self.uri)

    def _validate_settings_change(self, stored_job: JobRecord, input_keys: set[str]) -> None:
        """Raise a `UsageError` unless this job may replace the settings of `stored_job`.

        `input_keys` are the keys of the videos that this job overwrites.
        """
        has_other_version = stored_job.mask_settings.get("version") != self.job.mask_settings.get(
            "version"
        )
        if stored_job.format < FORMAT_VERSION:
            changes = (
                f"its format is {stored_job.format}, "
                f"and this version writes format {FORMAT_VERSION}"
            )
        elif has_other_version:
            changes = "it was made by another version of uvos-stream, whose masks differ"
        else:
            changes = describe_changes(stored_job, self.job)
        records_with_rows = {
            key: record for key, record in self.records.items() if key in self.committed_shards
        }
        is_finished_and_empty = not records_with_rows and files.get_file_info(
            get_metadata_uri(self.uri, SUMMARY_FILE_NAME)
        )
        if not self.overwrite and not is_finished_and_empty:
            if stored_job.format < FORMAT_VERSION or has_other_version:
                raise UsageError(
                    f"{self.uri} can be read but not extended: {changes}. Use another --out, or "
                    "pass all its videos as inputs with --overwrite to segment them again."
                )
            raise UsageError(
                f"{self.uri} was made with other settings ({changes}). Use another --out, or add "
                "--overwrite to replace its rows."
            )
        orphaned_videos = [
            record.video
            for key, record in records_with_rows.items()
            if key not in input_keys
            and record.plan
            and record.plan.settings_hash != self.settings_hash
        ]
        if orphaned_videos:
            unlisted_count = len(orphaned_videos) - _MAX_LISTED_VIDEOS
            raise UsageError(
                f"The new settings ({changes}) would orphan the rows in {self.uri} of videos that "
                f"are not inputs of this command: {', '.join(orphaned_videos[:_MAX_LISTED_VIDEOS])}"
                f"{f' and {unlisted_count:,} more' if unlisted_count > 0 else ''}. "
                "Add them as inputs, or use another --out."
            )
