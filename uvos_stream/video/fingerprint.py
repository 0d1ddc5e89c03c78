"""Content fingerprints, which detect whether an input changed after its rows were written."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from uvos_stream.storage.files import map_requests, read_checksum, read_range
from uvos_stream.storage.growing_file import get_header_size, pin_file_size
from uvos_stream.storage.heartbeat import record_heartbeat
from uvos_stream.storage.store import FileInfo, Md5Checksum
from uvos_stream.video.source import Source

_SAMPLE_COUNT = 5
_SAMPLE_BYTES = 16 << 10
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """The size and hashes of an input, stored as JSON.

    A copy of an input differs only in `version` and `ctime_hash`.
    """

    size: int
    """The total size in bytes."""
    files: int
    """The number of files."""
    digest: str
    """A hash of the file sizes and of sampled byte ranges, including the last file's header."""
    version: str
    body: str | None = None
    """`digest` without the header, which a recorder rewrites when it closes the file."""
    content_hash: str | None = None
    """A hash of every byte except the last file's header. Earlier versions stored none."""
    checksum: Md5Checksum | None = None
    """Replaces `content_hash` for an object in a bucket, which avoids downloading it."""
    ctime_hash: str | None = None
    """A hash of the files' ctimes, which detects an edit that restored the modification time."""

    @property
    def full_hash(self) -> str:
        """The hash that covers the whole input, or "" if there is none."""
        return self.content_hash or (self.checksum.digest if self.checksum else "")

    def has_same_content(self, other: Fingerprint) -> bool:
        """Return True if `other` describes the same bytes, comparing the hashes that both have."""
        content_hashes = {self.content_hash, other.content_hash} - {None}
        if self.checksum and other.checksum and self.checksum.part_size == other.checksum.part_size:
            return self.checksum == other.checksum
        return self.digest == other.digest and len(content_hashes) <= 1


def compute_fingerprint(source: Source) -> Fingerprint:
    """Return the fingerprint of `source`. This reads every byte, unless its bucket has a checksum.

    >>> from uvos_stream.video.inputs import find_source
    >>> source = find_source("clip.mp4")
    >>> compare_fingerprint(source, compute_fingerprint(source))
    'same'
    """
    source = source.pin_size()
    with source.translate_storage_errors():
        digest, body_digest = _compute_sample_digests(source.files, source.files[-1].size)
        checksum = read_checksum(source.files[0]) if len(source.files) == 1 else None
        content_hash = None if checksum else _hash_content(source.files, source.files[-1].size)
    fingerprint = Fingerprint(
        source.size, len(source.files), digest, "", body_digest, content_hash, checksum
    )
    return update_version(fingerprint, source)


def update_version(fingerprint: Fingerprint, source: Source) -> Fingerprint:
    """Return `fingerprint` with the version fields of `source`, which is a copy of its input.

    `compare_fingerprint` then matches `source` without reading it.
    """
    ctime_hash = _hash_ctimes(source) if fingerprint.full_hash else None
    return replace(fingerprint, version=hash_versions(source), ctime_hash=ctime_hash)


def has_same_version(source: Source, fingerprint: Fingerprint) -> bool:
    """Return True if the file metadata of `source` shows no write since `fingerprint`."""
    has_same_ctimes = not fingerprint.ctime_hash or fingerprint.ctime_hash == _hash_ctimes(source)
    return has_same_ctimes and (source.size, hash_versions(source)) == (
        fingerprint.size,
        fingerprint.version,
    )


def compare_fingerprint(
    source: Source, fingerprint: Fingerprint, *, sample_only: bool = False
) -> Literal["same", "grown", "changed"]:
    """Return the state of `source` relative to its earlier `fingerprint`.

    No data is read if the version and size are unchanged. With `sample_only`, an edit between the
    sampled ranges is not detected.
    """
    with source.translate_storage_errors():
        if has_same_version(source, fingerprint):
            return "same"
        source = source.pin_size()
        if source.size < fingerprint.size or len(source.files) < fingerprint.files:
            return "changed"
        files = source.files[: fingerprint.files]
        last_size = fingerprint.size - sum(file.size for file in files[:-1])
        if not 0 <= last_size <= files[-1].size:
            return "changed"
        digest, body_digest = _compute_sample_digests(files, last_size)
        if digest != fingerprint.digest and not (
            body_digest == fingerprint.body and last_size < files[-1].size
        ):
            return "changed"
        has_same_header = digest == fingerprint.digest
        if not sample_only and not _has_same_content(
            files, last_size, fingerprint, has_same_header
        ):
            return "changed"
    return "same" if source.size == fingerprint.size else "grown"


def _has_same_content(
    files: tuple[FileInfo, ...], last_size: int, fingerprint: Fingerprint, has_same_header: bool
) -> bool:
    """Return False if a hash of all the bytes of `files` differs from that in `fingerprint`."""
    if fingerprint.content_hash:
        return _hash_content(files, last_size) == fingerprint.content_hash
    # A checksum includes the header, which a recorder rewrites when it closes a grown file.
    if fingerprint.checksum and has_same_header:
        if read_checksum(files[0]) == fingerprint.checksum:
            return True
        return (
            _compute_checksum(files[0], last_size, fingerprint.checksum.part_size)
            == fingerprint.checksum
        )
    return True


def truncate_to_fingerprint(
    source: Source, fingerprint: Fingerprint, *, sample_only: bool = False
) -> Source | None:
    """Return `source` without the data appended since `fingerprint`, or None if it has changed."""
    if compare_fingerprint(source, fingerprint, sample_only=sample_only) == "changed":
        return None
    *files, last_file = source.pin_size().files[: fingerprint.files]
    last_size = fingerprint.size - sum(file.size for file in files)
    if last_size < last_file.size:
        last_file = replace(last_file, size=last_size)
        last_file = pin_file_size(last_file) if last_file.sample_digest else last_file
    return replace(source, files=(*files, last_file))


def hash_versions(source: Source) -> str:
    """Return a hash of the ETags or modification times of all the files of `source`."""
    versions = "\n".join(file.version for file in source.files)
    return hashlib.sha256(versions.encode()).hexdigest()[:16]


def _hash_ctimes(source: Source) -> str:
    return hashlib.sha256(repr([file.ctime_ns for file in source.files]).encode()).hexdigest()[:16]


@lru_cache(maxsize=64)  # A job compares an input twice, and an export several times.
def _hash_content(files: tuple[FileInfo, ...], last_size: int) -> str:
    """Return the `content_hash` of `files`, with the last file truncated to `last_size` bytes."""
    content_hash = hashlib.sha256()
    for file_hash in map_requests(
        files[0].uri, lambda file: _hash_range(file, 0, file.size), files[:-1]
    ):
        record_heartbeat()
        content_hash.update(file_hash)
    content_hash.update(_hash_range(files[-1], get_header_size(last_size), last_size))
    return content_hash.hexdigest()[:32]


@lru_cache(maxsize=64)
def _compute_checksum(file: FileInfo, size: int, part_size: int) -> Md5Checksum:
    """Return the checksum that a bucket would store for the first `size` bytes of `file`."""
    if not part_size:
        return Md5Checksum(0, _hash_range(file, 0, size, "md5").hex())
    part_hashes = b"".join(
        _hash_range(file, start, min(start + part_size, size), "md5")
        for start in range(0, size, part_size)
    )
    return Md5Checksum(part_size, hashlib.md5(part_hashes, usedforsecurity=False).hexdigest())


def _hash_range(file: FileInfo, start: int, stop: int, algorithm: str = "sha256") -> bytes:
    range_hash = hashlib.new(algorithm, usedforsecurity=False)
    for offset in range(start, stop, _CHUNK_BYTES):
        range_hash.update(read_range(file, offset, min(offset + _CHUNK_BYTES, stop)))
    return range_hash.digest()


def _compute_sample_digests(files: Sequence[FileInfo], last_size: int) -> tuple[str, str]:
    """Return (`digest`, `body`) of `files`, with the last file truncated to `last_size` bytes."""
    sizes = [*(file.size for file in files[:-1]), last_size]
    digest, body_digest = (hashlib.sha256(repr(sizes).encode()) for _ in range(2))
    for file_index in _compute_sample_offsets(len(files) - 1):
        file = files[file_index]
        size = sizes[file_index]
        if size <= _SAMPLE_COUNT * _SAMPLE_BYTES:
            samples = read_range(file, 0, size)
        else:
            starts = _compute_sample_offsets(size - _SAMPLE_BYTES)
            samples = b"".join(read_range(file, start, start + _SAMPLE_BYTES) for start in starts)
        digest.update(samples)
        body_digest.update(samples[get_header_size(size) :])
    return digest.hexdigest()[:32], body_digest.hexdigest()[:32]


def _compute_sample_offsets(max_offset: int) -> list[int]:
    """Return up to `_SAMPLE_COUNT` evenly spaced integers from 0 to `max_offset` inclusive."""
    return sorted({max_offset * step // (_SAMPLE_COUNT - 1) for step in range(_SAMPLE_COUNT)})
