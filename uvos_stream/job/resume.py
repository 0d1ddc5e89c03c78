"""The resume rules, which choose an action for each input from its state in the table."""

from dataclasses import dataclass
from typing import Literal

from uvos_stream.errors import InputError
from uvos_stream.job.output import JobOutput
from uvos_stream.masks.records import VideoRecord
from uvos_stream.storage.store import OutageError
from uvos_stream.video.fingerprint import compare_fingerprint, has_same_version
from uvos_stream.video.source import Source

Action = Literal["segment", "resume", "redo", "overwrite", "skip", "reject", "fail"]
"""`redo` and `overwrite` keep the old rows until all new rows are staged, and `redo` also keeps
the shard edges. `refuse` rejects the input and keeps its outdated rows."""

WORK_ACTIONS = ("segment", "resume", "redo", "overwrite")


@dataclass(frozen=True, slots=True)
class ResumeDecision:
    source: Source
    record: VideoRecord | None
    action: Action
    cause: str | None = None


def decide_resume(
    output: JobOutput, source: Source, record: VideoRecord | None, committed_shards: set[int]
) -> ResumeDecision:
    """Return the action for `source`, given its `record` and its `committed_shards`.

    The input is read only if it was modified or copied after `record` was stored.
    """
    try:
        return ResumeDecision(
            source, record, *_choose_action(output, source, record, committed_shards)
        )
    except (InputError, OutageError) as error:
        return ResumeDecision(source, record, "fail", format_cause(error, source))


def resolve_mismatch(output: JobOutput, reason: str) -> tuple[Action, str]:
    """Return the action and the message for rows that are outdated because of `reason`."""
    if output.overwrite:
        return "overwrite", reason
    return "reject", f"{reason}. Its rows are kept; add --overwrite to replace them"


def format_cause(error: Exception | str, source: Source) -> str:
    """Return the message of `error` without the URI of `source` and the final full stop."""
    message = str(error).removeprefix(f"{source.uri} is incomplete: ")
    return message.removeprefix(f"{source.uri}: ").rstrip(".")


def _choose_action(
    output: JobOutput, source: Source, record: VideoRecord | None, committed_shards: set[int]
) -> tuple[Action, str | None]:
    if source.error_message or not source.size:
        return "fail", source.error_message or "the file is empty"
    if record is None or record.plan is None:
        if committed_shards:
            return resolve_mismatch(output, "the table holds rows of it, but no record of them")
        return "segment", None
    plan = record.plan
    if plan.settings_hash != output.settings_hash:
        reason = "its rows were made with other settings"
    elif (
        comparison := compare_fingerprint(source, plan.fingerprint, sample_only=bool(record.damage))
    ) == "changed":
        reason = "it has changed since its rows were made"
    elif output.resolve_hints(source.video, record) != plan.hints:
        reason = "its hints have changed"
        if output.overwrite and committed_shards:
            return "redo", reason
    elif comparison == "grown":
        return "redo", "it has grown"
    elif record.damage and not has_same_version(source, plan.fingerprint):
        # A repair may have changed only bytes that the fingerprint does not sample.
        return "redo", "it was damaged, and has been written since"
    else:
        is_complete = not (record.damage or record.replacing) and committed_shards.issuperset(
            plan.firsts
        )
        return "skip" if is_complete else "resume", None
    return resolve_mismatch(output, reason) if committed_shards else ("segment", None)
