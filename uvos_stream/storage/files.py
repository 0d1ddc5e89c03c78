"""Functions that read, write and list files on any storage backend.

Every URI must be the result of `uri.normalise_uri`. Every function retries during an outage, and
raises `StorageError` on failure.

>>> from uvos_stream.storage.uri import normalise_uri
>>> uri = normalise_uri("note.txt")
>>> write_bytes(uri, b"hello")
>>> read_range(get_file_info(uri), 1, 3)
b'el'
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from uvos_stream.backoff import iter_backoff_delays
from uvos_stream.errors import UsageError
from uvos_stream.storage.disk import DiskStore
from uvos_stream.storage.heartbeat import record_heartbeat
from uvos_stream.storage.store import (
    FILE_CHANGED_MESSAGE,
    NOT_FOUND_MESSAGE,
    AccessDeniedError,
    ConflictError,
    CredentialsError,
    DirectoryFilter,
    FileInfo,
    Md5Checksum,
    NotFoundError,
    OutageError,
    StorageError,
    Store,
)
from uvos_stream.storage.uri import is_bucket, join_uri, split_bucket_uri

RETRY_TIMEOUT_S = 60.0
"""The time for which a request is retried while its bucket is unavailable."""
_MAX_CONCURRENT_REQUESTS = 32

# Variables that refer to a file, profile, role or credential service of the local machine.
_MACHINE_SPECIFIC_PATTERN = re.compile(
    r"_(FILE|PATH|PROFILE|CREDENTIALS|BUNDLE|CONFIG)$|^AWS_(ROLE|CONTAINER|EC2_METADATA_SERVICE)_"
)


def get_forwarded_variables() -> dict[str, str]:
    """Return the environment variables (keys, endpoints, regions) to override on the workers."""
    variables = {
        name: value
        for name, value in _get_cloud_variables()
        if not _MACHINE_SPECIFIC_PATTERN.search(name)
    }
    if "AWS_ACCESS_KEY_ID" in variables:
        # A worker's session token belongs to a different access key.
        variables.setdefault("AWS_SESSION_TOKEN", "")
    return variables


def get_file_info(uri: str) -> FileInfo | None:
    """Return the current metadata of the file at `uri`, or None if it is missing or a directory."""
    if is_bucket(uri) and not split_bucket_uri(uri)[1]:
        return None
    try:
        return _run_file_request(uri, lambda store: store.get_file_info(uri))
    except NotFoundError:
        return None


def read_checksum(file_info: FileInfo) -> Md5Checksum | None:
    """Return the bucket's checksum of `file_info`, or None if a copy could not reproduce it."""
    return _run_file_request(file_info.uri, lambda store: store.read_checksum(file_info))


def _accept_any_directory(directory: str) -> bool:
    return True


def iter_files(
    directory: str, should_descend: DirectoryFilter = _accept_any_directory
) -> Iterator[FileInfo]:
    """Yield the files below `directory` in URI order, or nothing if `directory` is missing.

    On a disk, subdirectories for which `should_descend` returns False are skipped. A bucket
    listing ignores `should_descend`.
    """
    page_token = None

    def list_next_page(store: Store) -> tuple[Iterator[FileInfo], str | None]:
        return store.list_page(join_uri(directory, ""), page_token, should_descend)

    while True:
        file_infos, page_token = _run_with_retries(directory, list_next_page)
        yield from file_infos
        if not page_token:
            return


def read_bytes(uri: str) -> bytes:
    """Return the content of the small file at `uri`, or raise `NotFoundError` if it is missing."""
    return _run_file_request(uri, lambda store: store.read_bytes(uri))


def read_with_version(uri: str) -> tuple[bytes, str]:
    """Return the content of the small file at `uri`, and its `version` for `replace_version`."""
    return _run_file_request(uri, lambda store: store.read_with_version(uri))


def read_range(file_info: FileInfo, start: int, stop: int) -> bytes:
    """Return bytes [`start`, `stop`) of the file version that `file_info` identifies.

    Raise `ConflictError` if the file has been replaced.
    """
    stop = min(stop, file_info.size)
    if start >= stop:
        return b""
    data = _run_with_retries(file_info.uri, lambda store: store.read_range(file_info, start, stop))
    if len(data) != stop - start:
        raise ConflictError(file_info.uri, FILE_CHANGED_MESSAGE)
    return data


def write_bytes(uri: str, data: bytes) -> None:
    """Write `data` to `uri` atomically, creating any missing parent directories."""
    _run_with_retries(uri, lambda store: store.write_bytes(uri, data, replace=True))


def create_file(uri: str, data: bytes) -> bool:
    """Write `data` to `uri` unless the file exists, and return whether it now contains `data`.

    Among concurrent callers with different `data`, exactly one receives True.
    """
    try:
        _run_with_retries(uri, lambda store: store.write_bytes(uri, data, replace=False))
    except ConflictError:
        # An earlier attempt may have succeeded although its response was lost.
        return read_bytes(uri) == data
    return True


def replace_version(uri: str, data: bytes, version: str) -> bool:
    """Write `data` to `uri` if the file is at `version`, and return whether it contains `data`.

    The comparison and the write are one atomic compare-and-swap.
    """
    with suppress(NotFoundError):
        with suppress(ConflictError):
            _run_with_retries(uri, lambda store: store.replace_version(uri, data, version))
            return True
        # An earlier attempt may have succeeded although its response was lost.
        stored_data, stored_version = read_with_version(uri)
        if stored_version == version and is_bucket(uri):
            raise StorageError(uri, "the bucket rejects a conditional write whose If-Match is true")
        return stored_data == data
    return False


def move_file(source_uri: str, target_uri: str) -> None:
    """Replace `target_uri` atomically with the file at `source_uri`, and delete `source_uri`.

    Both must be in the same store. Raise `NotFoundError` if `source_uri` is missing, so deleting
    that file cancels a pending move.
    """
    _run_file_request(source_uri, lambda store: store.move_file(source_uri, target_uri))


def delete_version(file_info: FileInfo) -> None:
    """Delete the file of `file_info`, unless it has been replaced since it was listed."""
    with suppress(NotFoundError, ConflictError):
        _run_with_retries(file_info.uri, lambda store: store.delete_version(file_info))


def delete_file(uri: str) -> None:
    """Delete the file at `uri` if it exists."""
    with suppress(NotFoundError):
        _run_with_retries(uri, lambda store: store.delete_file(uri))


def map_requests[T, R](uri: str, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `request(item)` for `items` in order, with concurrent calls if `uri` is in a bucket."""
    if not is_bucket(uri):
        yield from map(request, items)
        return
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        yield from pool.map(request, items, buffersize=_MAX_CONCURRENT_REQUESTS)


def check_bucket(uri: str, retry_timeout_s: float = 25) -> None:
    """Raise `UsageError` unless the bucket of `uri` exists and accepts the credentials."""
    if not is_bucket(uri):
        return
    try:
        _run_with_retries(
            uri,
            lambda store: store.list_page(join_uri(uri, ""), None, _accept_any_directory),
            retry_timeout_s,
        )
    except NotFoundError as error:
        raise UsageError(f"Cannot use {uri}: there is no such bucket.") from error
    except StorageError as error:
        # The credentials may permit reading an object without permitting a listing.
        with suppress(StorageError):
            if not isinstance(error, OutageError) and get_file_info(uri):
                return
        raise UsageError(f"Cannot use {uri}: {error.cause}.") from error


def _run_file_request[T](uri: str, request: Callable[[Store], T]) -> T:
    """Return the result of `request` on the file at `uri`, with retries.

    A bucket may deny access to a missing key to conceal whether it exists. If a listing shows that
    `uri` is missing, raise `NotFoundError` instead of `AccessDeniedError`.
    """

    def attempt_request(store: Store) -> T:
        try:
            with store.translate_errors(uri):
                return request(store)
        except AccessDeniedError as error:
            if _is_absent_from_listing(store, uri):
                raise NotFoundError(uri, NOT_FOUND_MESSAGE) from error
            raise

    return _run_with_retries(uri, attempt_request)


def _is_absent_from_listing(store: Store, uri: str) -> bool:
    # Credentials for `team/*` may list `team/` but not `team`, which then counts as a directory.
    for prefix in (uri, join_uri(uri, "")):
        with suppress(AccessDeniedError), store.translate_errors(uri):
            return all(
                file_info.uri != uri
                for file_info in store.list_page(prefix, None, _accept_any_directory)[0]
            )
    return False


def _run_with_retries[T](
    uri: str, request: Callable[[Store], T], timeout_s: float | None = None
) -> T:
    deadline = time.monotonic() + (RETRY_TIMEOUT_S if timeout_s is None else timeout_s)
    delays = iter_backoff_delays(0.1, 4)
    has_renewed_client = False
    while True:
        record_heartbeat()
        try:
            store = (
                _get_bucket_store(uri[:2], _get_cloud_variables())
                if is_bucket(uri)
                else DiskStore()
            )
            with store.translate_errors(uri):
                return request(store)
        except (CredentialsError, OutageError) as error:
            if (
                time.monotonic() > deadline
                if isinstance(error, OutageError)
                else has_renewed_client
            ):
                raise
            if isinstance(error, CredentialsError):
                _get_bucket_store.cache_clear()
                has_renewed_client = not isinstance(error, OutageError)
        time.sleep(next(delays))


def _get_cloud_variables() -> tuple[tuple[str, str], ...]:
    prefixes = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_HOST")
    return tuple(item for item in os.environ.items() if item[0].startswith(prefixes))


@lru_cache(maxsize=4)
def _get_bucket_store(scheme: str, variables: tuple[tuple[str, str], ...]) -> Store:
    """Return the store for `scheme`, cached because a client is slow to import and to create.

    `variables` is only part of the cache key, so that a changed environment creates a new client.
    """
    if scheme == "s3":
        from uvos_stream.storage.s3 import S3Store

        return S3Store()
    from uvos_stream.storage.gcs import GcsStore

    return GcsStore()
