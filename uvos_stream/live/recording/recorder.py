"""Recording of live rows as a mask table, through a local spool that survives a process crash."""

import hashlib
import json
import logging
import socket
import threading
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.live.metrics import LiveMetrics
from uvos_stream.masks.layout import get_metadata_uri
from uvos_stream.masks.records import read_job_record
from uvos_stream.masks.row import MaskRow
from uvos_stream.masks.writer import write_rows
from uvos_stream.storage import files
from uvos_stream.storage.cache import get_cache_directory
from uvos_stream.storage.store import StorageError
from uvos_stream.storage.uri import is_bucket, normalise_uri

log = logging.getLogger(__name__)

WRITER_THREAD_COUNT = 8


def validate_output_uri(location: str | Path) -> str:
    """Return the normalised URI of `location`, or raise `UsageError` if it is not writable."""
    output_uri = normalise_uri(location)
    files.check_bucket(output_uri)
    probe_uri = get_metadata_uri(output_uri, f"probe-{uuid.uuid4().hex}")
    try:
        files.write_bytes(probe_uri, b"")
        read_job_record(output_uri)  # Raises if the table has a newer format.
    except StorageError as error:
        raise UsageError(f"Cannot record in {output_uri}: {error.cause}.") from error
    with suppress(StorageError):  # Recording does not require delete permission.
        files.delete_file(probe_uri)
    return output_uri


def compute_table_id(output_uri: str) -> str:
    """Return an id for `output_uri` that is equal in all processes that write to that table."""
    return _compute_digest(
        output_uri
        if is_bucket(output_uri)
        else f"{socket.gethostname()}:{Path(output_uri).resolve()}"
    )


class Recorder(AbstractContextManager["Recorder"]):
    """A writer that appends rows to spool segments and commits them as Parquet every `interval_s`.

    A segment is deleted only after its rows are committed. The recorder's file lock is released
    when its process dies. Any recorder with the same `output_uri` on this machine then commits the
    remaining segments, and produces the same files with the same rows.
    """

    def __init__(
        self, output_uri: str, interval_s: float = 5, metrics: LiveMetrics | None = None
    ) -> None:
        self._output_uri = output_uri
        self._interval_s = interval_s
        self._metrics = metrics or LiveMetrics()
        self._spool_directory = get_cache_directory() / "spool" / _compute_digest(output_uri)
        self._recorder_id = uuid.uuid4().hex
        self._liveness_lock = self._create_file_lock(self._recorder_id)
        try:
            self._spool_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._liveness_lock.acquire()
        except OSError as error:
            raise UsageError(
                f"Cannot spool rows in {self._spool_directory}: {error.strerror}. "
                "Set XDG_CACHE_HOME."
            ) from error
        self._segment_lock = threading.Lock()
        self._segment_file: BinaryIO | None = None
        self._segment_count = 0
        self._videos_in_segment: set[str] = set()
        self._close_event = threading.Event()
        self._commit_thread = threading.Thread(target=self._run_commit_loop, daemon=True)
        self._commit_thread.start()

    def add_row(self, row: dict[str, Any], metadata: dict[str, str]) -> None:
        """Append the reply `row` to the spool, where it survives a crash of this process.

        `metadata` is stored with the first row of each video in a segment.
        """
        with self._segment_lock:
            if self._segment_file is None:
                self._segment_count += 1
                self._videos_in_segment = set()
                self._segment_file = (
                    self._spool_directory / f"{self._recorder_id}-{self._segment_count:09d}.jsonl"
                ).open("xb")
            if row["video"] not in self._videos_in_segment:
                row = row | {"metadata": metadata}
            self._segment_file.write(f"{json.dumps(row)}\n".encode())
            self._segment_file.flush()
            self._videos_in_segment.add(row["video"])

    def close(self) -> None:
        """Commit all spooled rows, or raise a `UvosError` that names the spool directory."""
        self._close_event.set()
        self._commit_thread.join()
        try:
            self._commit_spool()
        except (StorageError, OSError) as error:
            raise UvosError(
                f"Cannot write the last rows: {str(error).rstrip('.')}. They remain in "
                f"{self._spool_directory}, and will be written when this machine next records in "
                f"{self._output_uri}."
            ) from error
        finally:
            self._liveness_lock.release()
            Path(self._liveness_lock.lock_file).unlink(missing_ok=True)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_commit_loop(self) -> None:
        while not self._close_event.wait(self._interval_s):
            try:
                self._commit_spool()
            except Exception as error:
                self._metrics.record_failures.inc()
                log.warning("Cannot write the rows spooled in %s: %s", self._spool_directory, error)

    def _commit_spool(self) -> None:
        """Commit this recorder's segments, and then those of recorders that have died."""
        with self._segment_lock:
            segment_file = self._segment_file
            self._segment_file = None
            segment_paths = sorted(self._spool_directory.glob(f"{self._recorder_id}-*.jsonl"))
        if segment_file:
            segment_file.close()
        for path in segment_paths:
            self._commit_segment(path)
        recorder_ids = {path.stem.partition("-")[0] for path in self._spool_directory.iterdir()}
        for recorder_id in recorder_ids - {self._recorder_id}:
            with suppress(Timeout):
                with (lock := self._create_file_lock(recorder_id)):
                    for path in sorted(self._spool_directory.glob(f"{recorder_id}-*.jsonl")):
                        self._commit_segment(path)
                Path(lock.lock_file).unlink(missing_ok=True)

    def _commit_segment(self, path: Path) -> None:
        rows_by_video = defaultdict(list)
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # A crash can truncate a line. That row was never sent.
                row = json.loads(line)
                rows_by_video[row["video"]].append(row)
        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:
            # An executor rejects new tasks during interpreter shutdown.
            is_exiting = not threading.main_thread().is_alive()
            list((map if is_exiting else executor.map)(self._write_rows, rows_by_video.values()))
        path.unlink()
        self._metrics.recorded_rows.inc(sum(map(len, rows_by_video.values())))

    def _write_rows(self, rows: list[dict[str, Any]]) -> None:
        wall_times = [datetime.fromisoformat(row["wall_time"]) for row in rows]
        write_rows(
            self._output_uri, list(map(MaskRow.from_dict, rows)), rows[0]["metadata"], wall_times
        )

    def _create_file_lock(self, recorder_id: str) -> FileLock:
        return FileLock(
            self._spool_directory / f"{recorder_id}.lock", timeout=0, thread_local=False
        )


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
