"""Storage of the files that belong to a transaction or an undo backup, outside the table's rows."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from uvos_stream.masks.layout import compute_video_key, get_metadata_uri
from uvos_stream.masks.records import VideoRecord, read_record
from uvos_stream.storage import files
from uvos_stream.storage.store import FileInfo
from uvos_stream.storage.uri import join_uri

RECORD_NAME = "record.json"
SHARD_SUFFIX = ".staged"  # With .parquet, a glob over the table would read each row twice.

_FILE_NAME = re.compile(r"(?:([0-9a-f-]+)_)?([0-9a-z][\w.-]*)")
_SHARD_NAME = re.compile(rf"([0-9]+)(?:-([0-9]+)-[0-9a-f]+)?{re.escape(SHARD_SUFFIX)}")


@dataclass(frozen=True, slots=True)
class StagedShard:
    name: str
    entry: FileInfo
    row_count: int
    """0 if the file name does not contain the row count."""


@dataclass(frozen=True, slots=True)
class FileGroup:
    """The files named `<group_id>_<name>` in `directory`.

    The legacy layout has one group per video, with no prefix. Its `group_id` is None.
    """

    directory: str
    group_id: str | None

    @classmethod
    def from_transaction(cls, table_uri: str, video: str, transaction_id: str | None) -> FileGroup:
        return cls(get_metadata_uri(table_uri, "staged", compute_video_key(video)), transaction_id)

    def get_uri(self, name: str) -> str:
        return join_uri(self.directory, f"{self.group_id}_{name}" if self.group_id else name)

    def write_shard(self, first_frame: int, row_count: int, data: bytes) -> None:
        # The name is unique, so a file that was deleted to cancel a move is never recreated.
        name = f"{first_frame:09d}-{row_count}-{secrets.token_hex(8)}{SHARD_SUFFIX}"
        files.write_bytes(self.get_uri(name), data)

    def list_shards(self) -> dict[int, StagedShard]:
        """Return the group's shards by first frame, preferring the duplicate with more rows."""
        shards = [
            (int(match[1]), StagedShard(name, entry, int(match[2] or 0)))
            for group_id, name, entry in _list_files(self.directory)
            if group_id == self.group_id and (match := _SHARD_NAME.fullmatch(name))
        ]
        return dict(sorted(shards, key=lambda pair: (pair[0], pair[1].row_count)))


def delete_unreferenced_groups(
    table_uri: str,
    video: str,
    directory: str,
    is_referenced: Callable[[VideoRecord, str | None], bool],
) -> None:
    """Delete the groups in `directory` for which `is_referenced(record, group_id)` is False.

    The record is read after the listing. A group's id is stored in the record before its first file
    is written, and is never reused after its removal, so delayed deletes are safe.
    """
    if listed_files := _list_files(directory):
        record = read_record(table_uri, video)
        # Delete records first, because shards without a record are never used.
        for group_id, _, entry in sorted(listed_files, key=lambda file: file[1] != RECORD_NAME):
            if not (record and is_referenced(record, group_id)):
                files.delete_file(entry.uri)


def delete_obsolete_staged_files(
    table_uri: str, video: str, *, keep_unprefixed: bool = False
) -> None:
    """Delete the staged files of `video`, except those of its current transaction.

    `keep_unprefixed` also keeps files in the legacy layout while the video has no transaction.
    """

    def is_referenced(record: VideoRecord, group_id: str | None) -> bool:
        if group_id is None and not record.transaction_id:
            return record.replacing or keep_unprefixed
        return group_id == record.transaction_id

    directory = FileGroup.from_transaction(table_uri, video, None).directory
    delete_unreferenced_groups(table_uri, video, directory, is_referenced)


def create_pending_uri(table_uri: str, video: str) -> str:
    """Return an unused URI for a shard that is about to be moved into the table."""
    return get_metadata_uri(
        table_uri, "pending", f"{compute_video_key(video)}.{secrets.token_hex(8)}{SHARD_SUFFIX}"
    )


def delete_pending_files(table_uri: str, video: str | None = None) -> None:
    """Cancel the in-progress shard writes of `video`, or of all videos if it is None.

    A writer whose transaction is still current retries its write.
    """
    for _, name, entry in _list_files(get_metadata_uri(table_uri, "pending")):
        if video is None or name.startswith(f"{compute_video_key(video)}."):
            files.delete_file(entry.uri)


def _list_files(directory: str) -> list[tuple[str | None, str, FileInfo]]:
    """Return (group id, name, entry) for each file in `directory`, except temporary dot files."""
    return [
        (match[1], match[2], entry)
        for entry in files.iter_files(directory)
        if (match := _FILE_NAME.fullmatch(entry.uri.rpartition("/")[2]))
    ]
