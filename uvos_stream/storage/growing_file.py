"""Reading a fixed-size prefix of a local file while a recorder appends to it."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from uvos_stream.storage.store import FileInfo

_HEADER_BYTES = 8 << 10
_SAMPLE_BYTES = 4 << 10


def get_header_size(file_size: int) -> int:
    """Return the number of leading bytes that a recorder may rewrite when it closes the file."""
    return min(_HEADER_BYTES, file_size // 2)


def pin_file_size(file_info: FileInfo) -> FileInfo:
    """Return `file_info` with `sample_digest` set, so that its bytes are readable after appends."""
    try:
        with Path(file_info.uri).open("rb") as file:
            return replace(file_info, sample_digest=_hash_samples(file, file_info.size))
    except OSError:  # The first read reports the error.
        return file_info


def has_only_grown(file: BinaryIO, file_info: FileInfo) -> bool:
    """Return whether `file` is the pinned version `file_info` with more bytes appended."""
    is_longer = os.fstat(file.fileno()).st_size > file_info.size
    return (
        bool(file_info.sample_digest)
        and is_longer
        and _hash_samples(file, file_info.size) == file_info.sample_digest
    )


def _hash_samples(file: BinaryIO, file_size: int) -> str:
    digest = hashlib.sha256()
    header_size = get_header_size(file_size)
    for offset in (header_size, file_size // 2, max(header_size, file_size - _SAMPLE_BYTES)):
        file.seek(offset)
        digest.update(file.read(min(_SAMPLE_BYTES, file_size - offset)))
    return digest.hexdigest()
