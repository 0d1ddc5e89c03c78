"""Storage backend for local and mounted file systems."""

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from uvos_stream.storage.growing_file import has_only_grown
from uvos_stream.storage.store import (
    FILE_CHANGED_MESSAGE,
    NOT_FOUND_MESSAGE,
    ConflictError,
    DirectoryFilter,
    FileInfo,
    ListingPage,
    NotFoundError,
    StorageError,
)
from uvos_stream.storage.uri import join_uri


class DiskStore:
    @contextmanager
    def translate_errors(self, uri: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise NotFoundError(uri, NOT_FOUND_MESSAGE) from error
        except OSError as error:
            raise StorageError(uri, error.strerror or str(error)) from error
        except UnicodeEncodeError as error:
            raise StorageError(uri, "the locale cannot encode the file name") from error

    def get_file_info(self, uri: str) -> FileInfo:
        try:
            stat_result = Path(uri).stat()
        except NotADirectoryError as error:
            raise FileNotFoundError from error
        if stat.S_ISDIR(stat_result.st_mode):
            raise FileNotFoundError
        return _build_file_info(uri, stat_result)

    def list_page(
        self, prefix: str, page_token: str | None, should_descend: DirectoryFilter
    ) -> ListingPage:
        return (
            _walk_directory(prefix, should_descend) if Path(prefix).is_dir() else iter(())
        ), None

    def read_checksum(self, file_info: FileInfo) -> None:
        """Return None, because a file system stores no checksum."""

    def read_bytes(self, uri: str) -> bytes:
        return Path(uri).read_bytes()

    def read_with_version(self, uri: str) -> tuple[bytes, str]:
        # Two writes can have the same modification time, so the version is a hash of the content.
        data = self.read_bytes(uri)
        return data, hashlib.sha256(data).hexdigest()

    def read_range(self, file_info: FileInfo, start: int, stop: int) -> bytes:
        with Path(file_info.uri).open("rb") as file:
            file.seek(start)
            data = file.read(stop - start)
            latest_info = _build_file_info(file_info.uri, os.fstat(file.fileno()))
            is_same = (latest_info.size, latest_info.version) == (file_info.size, file_info.version)
            if not is_same and not has_only_grown(file, file_info):
                raise ConflictError(file_info.uri, FILE_CHANGED_MESSAGE)
        return data

    def write_bytes(self, uri: str, data: bytes, replace: bool) -> None:
        with replace_atomically(Path(uri), replace=replace) as temporary_path:
            _write_and_sync(temporary_path, data)

    def replace_version(self, uri: str, data: bytes, version: str) -> None:
        path = Path(uri)
        with _create_temporary_path(path) as temporary_path:
            _write_and_sync(temporary_path, data)
            with FileLock(path.with_name(".lock")):
                if self.read_with_version(uri)[1] != version:
                    raise ConflictError(uri, FILE_CHANGED_MESSAGE)
                temporary_path.replace(path)

    def move_file(self, source_uri: str, target_uri: str) -> None:
        Path(target_uri).parent.mkdir(parents=True, exist_ok=True)
        Path(source_uri).replace(target_uri)

    def delete_file(self, uri: str) -> None:
        Path(uri).unlink()

    def delete_version(self, file_info: FileInfo) -> None:
        if self.get_file_info(file_info.uri) != file_info:
            raise ConflictError(file_info.uri, FILE_CHANGED_MESSAGE)
        self.delete_file(file_info.uri)


@contextmanager
def replace_atomically(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` unless the block raises.

    If `replace` is False and `path` exists, raise `ConflictError` instead of renaming.
    """
    with _create_temporary_path(path) as temporary_path:
        yield temporary_path
        (Path.replace if replace else _rename_if_absent)(temporary_path, path)


@contextmanager
def _create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused path in the directory of `path`, and delete any file left there on exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Arrow ignores names that start with a dot, and DuckDB's *.parquet globs ignore the suffix.
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary_path
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _write_and_sync(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _rename_if_absent(temporary_path: Path, path: Path) -> None:
    try:
        os.link(temporary_path, path)
    except FileExistsError as error:
        raise ConflictError(str(path), "the file already exists") from error
    except OSError as error:
        # exFAT and some network file systems do not support hard links.
        with FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists():
                raise ConflictError(str(path), "the file already exists") from error
            temporary_path.replace(path)


def _build_file_info(uri: str, stat_result: os.stat_result) -> FileInfo:
    error_message = None if stat.S_ISREG(stat_result.st_mode) else "it is not a regular file"
    return FileInfo(
        uri,
        stat_result.st_size,
        str(stat_result.st_mtime_ns),
        error_message,
        None,
        stat_result.st_ctime_ns,
    )


def _walk_directory(
    directory: str,
    should_descend: DirectoryFilter,
    ancestor_paths: tuple[str, ...] = (),
    real_path: str | None = None,
) -> Iterator[FileInfo]:
    """Yield the files below `directory` in URI order, following symbolic links.

    `real_path` is `directory` with links resolved. The caller passes it if it is known, because
    resolving is slow. `ancestor_paths` holds the resolved paths of the enclosing directories.
    """
    real_path = real_path or os.path.realpath(directory)
    if real_path in ancestor_paths:  # A symbolic link forms a cycle.
        return
    prefix = join_uri(directory, "")
    try:
        with os.scandir(directory) as entries:
            children = {child.name + "/" * _is_directory(child): child for child in entries}
    except OSError as error:
        yield FileInfo(prefix, 0, "", error.strerror)
        return
    for name in sorted(children):
        child = children.pop(name)
        uri = prefix + child.name
        if not name.endswith("/"):
            try:
                yield _build_file_info(uri, os.stat(uri))  # noqa: PTH116
            except OSError as error:
                if os.path.lexists(uri):
                    yield FileInfo(uri, 0, "", error.strerror)
        elif should_descend(uri):
            is_link = child.is_symlink() or child.is_junction()
            child_real_path = None if is_link else join_uri(real_path, child.name)
            yield from _walk_directory(
                uri, should_descend, (*ancestor_paths, real_path), child_real_path
            )


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False
