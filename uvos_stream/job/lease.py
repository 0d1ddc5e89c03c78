"""A job's lease on the videos that it is working on, which makes `uvos view` reject corrections.

A lease never blocks a job, and the table's consistency does not depend on it: see `transaction.py`.
"""

import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from uvos_stream.errors import UvosError
from uvos_stream.masks.layout import compute_video_key, get_metadata_uri
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError, StorageError

log = logging.getLogger(__name__)

RENEWAL_INTERVAL_S = 10
TIMEOUT_S = 30
_MAX_QUEUED_VIDEOS = 1000  # bounds the size of the lease file


class LeaseHeldError(UvosError):
    """Another process has a lease on the video."""


class Lease:
    """One process's lease file in the table at `table_uri`. Its methods are thread-safe."""

    def __init__(self, table_uri: str) -> None:
        self._directory = get_metadata_uri(table_uri, "leases")
        self._uri = get_metadata_uri(table_uri, "leases", f"{secrets.token_hex(8)}.json")
        self._queued_hashes = dict[str, None]()
        self._acquired_hashes = set[str]()
        self._stored_hashes = set[str]()
        self._state_lock = threading.Lock()
        self._write_lock = threading.Lock()

    def reserve_video(self, video: str) -> None:
        """Add the queued `video` to the lease, effective from the next renewal."""
        with self._state_lock:
            self._queued_hashes[_hash_video(video)] = None

    def acquire_video(self, video: str) -> None:
        """Add `video` to the lease, and return once the lease file lists it."""
        with self._state_lock:
            self._acquired_hashes.add(_hash_video(video))
            is_stored = _hash_video(video) in self._stored_hashes
        if not is_stored:
            self._renew_lease()

    def release_video(self, video: str) -> None:
        """Remove `video` from the lease, effective from the next renewal."""
        with self._state_lock:
            self._queued_hashes.pop(_hash_video(video), None)
            self._acquired_hashes.discard(_hash_video(video))

    def check_available(self, video: str) -> None:
        """Raise a `LeaseHeldError` if another process's lease names `video`."""
        for uri, video_hashes in self._iter_leases():
            if uri != self._uri and _hash_video(video) in video_hashes:
                raise LeaseHeldError(
                    f"A job or another correction is working on {video}. Try again when it has "
                    f"finished, or {TIMEOUT_S} seconds after it was killed."
                )

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Renew the lease on a background thread within the context, and release it on exit."""
        stop_requested = threading.Event()

        def renew_until_stopped() -> None:
            while not stop_requested.wait(RENEWAL_INTERVAL_S):
                try:
                    self._renew_lease()
                except StorageError as error:
                    log.debug("Cannot renew the lease: %s", error)

        self._renew_lease()
        threading.Thread(target=renew_until_stopped, daemon=True).start()
        try:
            yield
        finally:
            stop_requested.set()
            with self._state_lock:
                self._queued_hashes.clear()
                self._acquired_hashes.clear()
            with suppress(StorageError):  # The lease then expires.
                self._renew_lease()
                for uri, video_hashes in self._iter_leases():
                    if not video_hashes:
                        files.delete_file(uri)

    def _renew_lease(self) -> None:
        with self._write_lock:
            with self._state_lock:
                video_hashes = {
                    *self._acquired_hashes,
                    *islice(self._queued_hashes, _MAX_QUEUED_VIDEOS),
                }
                previous_hashes = self._stored_hashes
                self._stored_hashes = previous_hashes & video_hashes
            if video_hashes:
                content = {"renewed_at": time.time(), "videos": sorted(video_hashes)}
                files.write_bytes(self._uri, json.dumps(content).encode())
            elif previous_hashes:
                files.delete_file(self._uri)
            self._stored_hashes = video_hashes

    def _iter_leases(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the URI and the video hashes of each lease. An expired lease yields no hashes."""
        for entry in files.iter_files(self._directory):
            if entry.uri.endswith(".json"):
                with suppress(NotFoundError, ValueError):
                    content = json.loads(files.read_bytes(entry.uri))
                    # Use abs(), so that a holder whose clock is ahead cannot extend its lease.
                    is_expired = abs(time.time() - content["renewed_at"]) > TIMEOUT_S
                    yield entry.uri, [] if is_expired else content["videos"]


def _hash_video(video: str) -> str:
    return compute_video_key(video).rpartition("-")[2]
