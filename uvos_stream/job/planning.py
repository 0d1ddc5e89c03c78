"""Planning of an opened video: the choice of its transaction and of the shards to compute."""

import secrets
from dataclasses import dataclass, replace

import numpy as np

from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.output import JobOutput
from uvos_stream.job.replacement import finish_replacement
from uvos_stream.job.resume import WORK_ACTIONS, ResumeDecision, decide_resume, resolve_mismatch
from uvos_stream.job.staged_files import RECORD_NAME, FileGroup
from uvos_stream.job.transaction import (
    AppendTransaction,
    ReplaceTransaction,
    Transaction,
    choose_transaction_id,
    read_row_counts,
)
from uvos_stream.masks.records import ShardPlan, VideoRecord, encode_record, read_record_at
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError


@dataclass(frozen=True, slots=True)
class PlannedVideo:
    transaction: Transaction
    record: VideoRecord
    finished_shards: set[int]
    """The first frames of the shards that are already complete."""


def plan_video(
    output: JobOutput, video: IndexedVideo, root: str | None, edges: tuple[int, ...]
) -> PlannedVideo | ResumeDecision:
    """Resume the stored plan of `video`, or store a new plan with the shard `edges`.

    The resume decision is re-evaluated, because another job may have written the video since it was
    listed. Return the planned video, or the decision if it requires no processing.
    """
    source = video.source
    plan = _create_plan(output, video, edges)
    record = VideoRecord(
        source.video, source.uri, root, "unfinished", None, plan, video.index.damage
    )
    while True:
        stored_record = finish_replacement(output, source.video)
        committed_shards = set(output.list_shards(source.video))
        decision = _recompute_decision(output, video, stored_record, committed_shards)
        if decision.action not in WORK_ACTIONS:
            if output.read_record(source.video) == stored_record:
                return decision
            continue
        if stored_record and decision.action == "resume":
            planned_video = _resume_plan(output, record, stored_record, committed_shards)
        elif not committed_shards:
            planned_video = _start_plan(output, record, stored_record)
        elif stored_record and stored_record.plan and decision.action == "redo":
            aligned_plan = _create_plan(output, video, _align_edges(stored_record.plan, edges))
            planned_video = _stage_plan(
                output, video, replace(record, plan=aligned_plan), stored_record
            )
        else:
            planned_video = _stage_plan(output, video, record, stored_record)
        if planned_video:
            return planned_video


def _recompute_decision(
    output: JobOutput,
    video: IndexedVideo,
    stored_record: VideoRecord | None,
    committed_shards: set[int],
) -> ResumeDecision:
    """Return the resume decision for `video`, checking its hints and sampled frames as well."""
    source = video.source
    decision = decide_resume(output, source, stored_record, committed_shards)
    if decision.action in WORK_ACTIONS and video.hints != output.resolve_hints(
        source.video, stored_record
    ):
        cause = "its hints were changed while this job was opening it. Run again"
        return ResumeDecision(source, stored_record, "fail", cause)
    if (
        decision.action == "resume"
        and stored_record
        and stored_record.plan
        and not _matches_video(stored_record.plan, video)
    ):
        cause = "its frames are not those that its rows were made from"
        action = resolve_mismatch(output, cause) if committed_shards else ("segment", None)
        return ResumeDecision(source, stored_record, *action)
    return decision


def _resume_plan(
    output: JobOutput, record: VideoRecord, stored_record: VideoRecord, committed_shards: set[int]
) -> PlannedVideo | None:
    """Resume the plan of `stored_record`. Return None if `stored_record` is stale."""
    assert stored_record.plan
    assert record.plan
    plan = replace(stored_record.plan, fingerprint=record.plan.fingerprint)
    record = replace(
        record,
        plan=plan,
        damage=record.damage or stored_record.damage,
        backup_id=stored_record.backup_id,
    )
    if stored_record.status == "incomplete":  # Keep this status in case the current attempt fails.
        record = replace(record, status=stored_record.status, cause=stored_record.cause)
    if stored_record.damage:
        frame_counts = dict(zip(plan.firsts, np.diff(plan.edges), strict=True))
        row_counts = read_row_counts(output, record.video).items()
        committed_shards = {
            first_frame
            for first_frame, row_count in row_counts
            if row_count == frame_counts.get(first_frame)
        }
    transaction_id = choose_transaction_id(stored_record, f"a{plan.rows_hash}")
    transaction = AppendTransaction(output, record.video, transaction_id)
    return (
        PlannedVideo(transaction, record, committed_shards)
        if transaction.claim_video(record, stored_record)
        else None
    )


def _start_plan(
    output: JobOutput, record: VideoRecord, stored_record: VideoRecord | None
) -> PlannedVideo | None:
    """Store the plan of `record` for a video with no shards.

    Return None if `stored_record` is stale.
    """
    assert record.plan
    if stored_record and stored_record.plan:
        # Fence off any writer of the old plan, which may be about to add its first shard.
        barrier = AppendTransaction(output, record.video, secrets.token_hex(8))
        if not barrier.claim_video(stored_record, stored_record):
            return None
        barrier.revoke_earlier_writes()
        if output.list_shards(record.video):
            return None
        stored_record = replace(stored_record, transaction_id=barrier.transaction_id)
    transaction_id = choose_transaction_id(None, f"a{record.plan.rows_hash}")
    transaction = AppendTransaction(output, record.video, transaction_id)
    return (
        PlannedVideo(transaction, record, set())
        if transaction.claim_video(record, stored_record)
        else None
    )


def _stage_plan(
    output: JobOutput, video: IndexedVideo, record: VideoRecord, stored_record: VideoRecord | None
) -> PlannedVideo | None:
    """Begin or join the transaction that replaces the video's shards with those of `record`.

    Return None if `stored_record` is stale.
    """
    assert record.plan
    transaction_id = choose_transaction_id(stored_record, f"b{record.plan.rows_hash}")
    transaction = ReplaceTransaction(output, record.video, transaction_id, record.plan)
    if not transaction.claim_video(
        stored_record or replace(record, plan=None, damage=None), stored_record
    ):
        return None
    legacy_group = FileGroup.from_transaction(output.uri, record.video, None)
    staged_record = read_record_at(legacy_group.get_uri(RECORD_NAME))  # legacy layout
    is_reusable = staged_record and _is_reusable(staged_record, record.plan, video)
    record_uri = transaction.group.get_uri(RECORD_NAME)
    try:
        # The first job to create the staged record determines the shard edges.
        is_created = files.create_file(
            record_uri, encode_record(staged_record if staged_record and is_reusable else record)
        )
    except NotFoundError:
        return None
    if is_created and is_reusable:
        transaction.copy_shards(legacy_group)
    transaction.revoke_earlier_writes()
    if not ((staged_record := read_record_at(record_uri)) and staged_record.plan):
        return None
    plan = replace(staged_record.plan, fingerprint=record.plan.fingerprint)
    damage = record.damage or staged_record.damage
    record = replace(record, plan=plan, damage=damage, left_out=staged_record.left_out)
    return PlannedVideo(transaction, record, transaction.resume_staged_shards(plan))


def _is_reusable(staged_record: VideoRecord, plan: ShardPlan, video: IndexedVideo) -> bool:
    """Return True if the legacy `staged_record`, which has no content hash, matches `plan`."""
    if not staged_record.plan or not _matches_video(staged_record.plan, video):
        return False
    if staged_record.damage and staged_record.plan.fingerprint.version != plan.fingerprint.version:
        return False
    return (staged_record.plan.settings_hash, staged_record.plan.hints) == (
        plan.settings_hash,
        plan.hints,
    )


def _create_plan(output: JobOutput, video: IndexedVideo, edges: tuple[int, ...]) -> ShardPlan:
    assert video.fingerprint
    first_frames = tuple(video.sampled_frames[list(edges[:-1])].tolist())
    cuts = None if video.cuts is None else tuple(video.cuts)
    return ShardPlan(
        output.settings_hash,
        video.fingerprint,
        edges,
        first_frames,
        video.duration_s,
        cuts,
        video.hints,
    )


def _align_edges(old_plan: ShardPlan, edges: tuple[int, ...]) -> tuple[int, ...]:
    """Return `edges` aligned to `old_plan`, so that each new shard replaces exactly one old shard.

    Aligned shards have the same first frames, and therefore the same file names.
    """
    retained_edges = (edge for edge in old_plan.edges[:-1] if edge < edges[-1])
    return tuple(
        sorted(
            {*retained_edges, *(edge for edge in edges if edge >= old_plan.frame_count), edges[-1]}
        )
    )


def _matches_video(plan: ShardPlan, video: IndexedVideo) -> bool:
    """Return True if `plan` has the same fingerprint and the same sampled frames as `video`."""
    assert video.fingerprint
    if (
        not plan.fingerprint.has_same_content(video.fingerprint)
        or len(video.sampled_frames) != plan.frame_count
    ):
        return False
    return tuple(video.sampled_frames[list(plan.edges[:-1])]) == plan.firsts
