"""The interface that storage backends implement, and its data types and errors."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from uvos_stream.errors import UvosError
from uvos_stream.storage.uri import redact_credentials


@dataclass(frozen=True, slots=True)
class FileInfo:
    """The metadata of one version of a file."""

    uri: str
    size: int
    version: str
    """The ETag, generation or modification time."""
    error_message: str | None = None
    """The error, if a listing could not read this directory or link, or it is a special file."""
    sample_digest: str | None = None
    """A hash of sampled bytes that identifies this version after an append; see `pin_file_size`."""
    ctime_ns: int | None = None
    """The inode change time of a local file, which also reveals an edit that restored `version`."""


@dataclass(frozen=True, slots=True)
class Md5Checksum:
    """The checksum that a bucket stores for an object."""

    part_size: int
    """The multipart part size, in which case `digest` is the MD5 of the parts' MD5s. It is 0 if
    `digest` is the MD5 of the content."""
    digest: str


class StorageError(UvosError):
    """A file cannot be read or written."""

    def __init__(self, uri: str, cause: str) -> None:
        super().__init__(uri, cause)
        self.uri = uri
        self.cause = redact_credentials(cause).rstrip(".")

    def __str__(self) -> str:
        return f"{self.uri}: {self.cause}."


class NotFoundError(StorageError):
    """The file does not exist."""


class ConflictError(StorageError):
    """The file does not satisfy the precondition of the request."""


class OutageError(StorageError):
    """The bucket is temporarily unavailable, so the request can be retried."""


class AccessDeniedError(StorageError):
    """The bucket does not permit the request."""


class CredentialsError(StorageError):
    """The client's credentials are missing or invalid. A new client may load valid credentials."""


class MissingCredentialsError(AccessDeniedError, CredentialsError):
    """The bucket does not permit anonymous requests, and no credentials were found."""


class CredentialsOutageError(CredentialsError, OutageError):
    """The credential service is temporarily unavailable, so the request can be retried."""


NOT_FOUND_MESSAGE = "no such file or directory"
FILE_CHANGED_MESSAGE = (
    "the file changed while it was being read; run the command again once the file is complete"
)


def is_transient(status: int) -> bool:
    """Return whether a request that failed with HTTP `status` should be retried."""
    return status in (408, 409, 429) or (status >= 500 and status not in (501, 507))


def build_http_error(uri: str, status: int, detail: str) -> StorageError:
    """Return the generic `StorageError` for a request for `uri` that failed with HTTP `status`."""
    if status == 404:
        return NotFoundError(uri, NOT_FOUND_MESSAGE)
    if status == 412:
        return ConflictError(uri, FILE_CHANGED_MESSAGE)
    if is_transient(status):
        return OutageError(uri, f"the bucket is not available ({detail})")
    return StorageError(uri, f"the bucket rejected the request ({detail})")


DirectoryFilter = Callable[[str], bool]
ListingPage = tuple[Iterator[FileInfo], str | None]


class Store(Protocol):
    """A storage backend whose methods make one attempt each.

    `storage.files` adds retries and documents the semantics of each operation.
    """

    def translate_errors(self, uri: str) -> AbstractContextManager[None]:
        """Return a context manager that converts library exceptions to `StorageError`s of `uri`."""

    def get_file_info(self, uri: str) -> FileInfo: ...

    def read_checksum(self, file_info: FileInfo) -> Md5Checksum | None: ...

    def list_page(
        self, prefix: str, page_token: str | None, should_descend: DirectoryFilter
    ) -> ListingPage:
        """Return one page of the files whose URIs start with `prefix`, and the next page's token.

        The token is None on the last page. On a disk, `prefix` must be a directory.
        """

    def read_bytes(self, uri: str) -> bytes: ...

    def read_with_version(self, uri: str) -> tuple[bytes, str]: ...

    def read_range(self, file_info: FileInfo, start: int, stop: int) -> bytes: ...

    def write_bytes(self, uri: str, data: bytes, replace: bool) -> None: ...

    def replace_version(self, uri: str, data: bytes, version: str) -> None: ...

    def move_file(self, source_uri: str, target_uri: str) -> None: ...

    def delete_file(self, uri: str) -> None: ...

    def delete_version(self, file_info: FileInfo) -> None: ...
