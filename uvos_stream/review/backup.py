"""Backups for undo: a video's rows and record from before its last correction."""

import secrets

from uvos_stream.errors import UvosError
from uvos_stream.job.output import JobOutput
from uvos_stream.job.staged_files import (
    RECORD_NAME,
    SHARD_SUFFIX,
    FileGroup,
    delete_unreferenced_groups,
)
from uvos_stream.job.transaction import ReplaceTransaction
from uvos_stream.masks.layout import compute_video_key, get_metadata_uri
from uvos_stream.masks.records import VideoRecord, encode_record, read_record_at
from uvos_stream.storage import files


class UndoError(UvosError):
    """No backup exists, or the video changed after its record was read."""


def create_backup(transaction: ReplaceTransaction) -> None:
    """Copy the rows that `transaction` will replace. The copy becomes the backup on commit."""
    output = transaction.output
    video = transaction.video
    record = transaction.verify_current()
    if record.replacing or record.transaction_id != transaction.transaction_id:
        return  # Another job has committed the same rows.
    backup_id = f"{transaction.transaction_id}-{secrets.token_hex(8)}"
    group = _get_group(output, video, backup_id)
    for first_frame, shard_file in output.list_shards(video).items():
        files.write_bytes(
            group.get_uri(f"{first_frame:09d}{SHARD_SUFFIX}"), files.read_bytes(shard_file.uri)
        )
    files.write_bytes(group.get_uri(RECORD_NAME), encode_record(record))
    transaction.backup_id = backup_id


def read_backup(output: JobOutput, record: VideoRecord | None) -> VideoRecord | None:
    """Return the backup's record, or None if there is no usable backup.

    A usable backup has the same input and settings as `record`, and different hints.
    """
    if not (record and record.plan):
        return None
    backup = read_record_at(_get_group(output, record.video, record.backup_id).get_uri(RECORD_NAME))
    if not (backup and backup.plan) or backup.plan.hints == record.plan.hints:
        return None
    has_same_settings = backup.plan.settings_hash == record.plan.settings_hash
    has_same_input = backup.plan.fingerprint.has_same_content(record.plan.fingerprint)
    return backup if has_same_settings and has_same_input else None


def restore_backup(output: JobOutput, video: str, record: VideoRecord | None) -> None:
    """Replace the rows of `video`, whose current record is `record`, with those of its backup."""
    backup = read_backup(output, record)
    if not (record and backup and backup.plan):
        raise UndoError(f"{video} has no backup to restore.")
    transaction = ReplaceTransaction(output, video, secrets.token_hex(8), backup.plan)
    if not transaction.claim_video(record, record):
        raise UndoError(f"Cannot undo: another job changed {video} concurrently.")
    transaction.revoke_earlier_writes()
    first_frames = transaction.copy_shards(_get_group(output, video, record.backup_id))
    if backup.status == "done":
        first_frames.update(backup.plan.firsts)
    # A new id refers to an empty file group, so the undo cannot itself be undone.
    transaction.backup_id = secrets.token_hex(8)
    transaction.commit_video(backup, first_frames, None)
    delete_obsolete_backups(output, video)


def delete_obsolete_backups(output: JobOutput, video: str) -> None:
    """Delete the backups of `video`, except the current backup and any that is being written."""

    def is_referenced(record: VideoRecord, group_id: str | None) -> bool:
        transaction_id = (group_id or "").rpartition("-")[0]
        return group_id == record.backup_id or transaction_id == record.transaction_id

    directory = _get_group(output, video, None).directory
    delete_unreferenced_groups(output.uri, video, directory, is_referenced)


def _get_group(output: JobOutput, video: str, backup_id: str | None) -> FileGroup:
    return FileGroup(get_metadata_uri(output.uri, "undo", compute_video_key(video)), backup_id)
