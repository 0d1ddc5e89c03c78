"""Size-limited reading and text decoding of user-supplied files."""

import codecs
from pathlib import Path
from typing import BinaryIO

from uvos_stream.errors import UsageError
from uvos_stream.storage import files
from uvos_stream.storage.disk import DiskStore
from uvos_stream.storage.uri import is_bucket


def read_file(uri: str, max_bytes: int) -> bytes:
    """Read the file, pipe or object at `uri`. Raise `UsageError` if it exceeds `max_bytes`."""
    file_info = files.get_file_info(uri)
    _check_size(file_info.size if file_info else 0, max_bytes, uri)
    if is_bucket(uri):
        return files.read_bytes(uri)
    with DiskStore().translate_errors(uri), Path(uri).open("rb") as stream:
        return read_stream(stream, max_bytes, uri)


def read_stream(stream: BinaryIO, max_bytes: int, name: str) -> bytes:
    """Read `stream` to its end. Raise `UsageError` if it is longer than `max_bytes`."""
    data = stream.read(max_bytes + 1)
    _check_size(len(data), max_bytes, name)
    return data


def decode_text(data: bytes, name: str) -> str:
    """Decode `data` as UTF-8, or as UTF-16 with a byte order mark, which PowerShell writes."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error


def _check_size(size: int, max_bytes: int, name: str) -> None:
    if size > max_bytes:
        limit = f"{max_bytes >> 20} MB" if max_bytes >> 20 else f"{max_bytes >> 10} kB"
        raise UsageError(f"{name} is larger than the limit of {limit}.")
