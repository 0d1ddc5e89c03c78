"""An fsspec file system through which DuckDB reads bucket objects with this package's client.

That client applies the user's credentials and endpoint. An Arrow reader cannot be used instead,
because its threads outlive the query and hang the interpreter at exit.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from fsspec import AbstractFileSystem

from uvos_stream.storage.ranged_file import RangedFile
from uvos_stream.storage.store import FileInfo


class BucketFileSystem(AbstractFileSystem):
    """A read-only file system of the file versions in `file_infos`, addressed by `get_path`."""

    protocol = "uvos"
    cachable = False

    def __init__(self, file_infos: Iterable[FileInfo]) -> None:
        super().__init__()
        self._file_infos = {info.uri.partition("://")[2]: info for info in file_infos}

    @classmethod
    def get_path(cls, file_info: FileInfo) -> str:
        return f"{cls.protocol}://{file_info.uri.partition('://')[2]}"

    def glob(self, path: str, maxdepth: int | None = None, **_: Any) -> list[str]:
        return [self._strip_protocol(path)]  # A `*` in an object key is a literal character.

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._get_file_info(path).size}

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(0, UTC)

    def _open(self, path: str, **_: Any) -> RangedFile:
        return RangedFile(self._get_file_info(path))

    def _get_file_info(self, path: str) -> FileInfo:
        return self._file_infos[self._strip_protocol(path)]
