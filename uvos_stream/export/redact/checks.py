"""Rejects a redaction for which the table lacks masks, and suggests a command that fixes it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from duckdb import ConstantExpression

from uvos_stream.errors import InputError, UsageError
from uvos_stream.export.redact.targets import RedactionTarget
from uvos_stream.export.selection import (
    Selection,
    find_unmatched_prompts,
    format_id_condition,
    get_setting,
    get_text_prompts,
    quote_for_shell,
)
from uvos_stream.hints import has_automatic_subjects
from uvos_stream.masks.layout import compute_video_key
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import VideoRecord, read_record
from uvos_stream.masks.segment_command import format_segment_command
from uvos_stream.models.part_prompts import find_parent_object
from uvos_stream.settings import MAX_SUBJECTS

MAX_LISTED_ERRORS = 5
MAX_LISTED_IDS = 50


def check_targets_are_supported(
    table: MaskTable, targets: Mapping[str, RedactionTarget], where: str | None
) -> None:
    """Raise `UsageError` if a video lacks masks for subjects that `where` selects for hiding."""
    unmatched_prompts = set(find_unmatched_prompts(table))
    videos_by_error = defaultdict[str, list[str]](list)
    removal_terms = {}
    for video, target in sorted(targets.items()):
        if not (record := table.records.get(compute_video_key(video))):
            continue  # A live recording has no frames, so opening its source fails later.
        if error := _find_error(table, record, target, unmatched_prompts, where):
            videos_by_error[error].append(video)
        elif target.removed_ids and record.plan and has_automatic_subjects(record.plan.hints):
            removal_terms[video] = f"NOT ({format_id_condition(record.video, target.removed_ids)})"
    if removal_terms:
        option = _format_where(where, " AND ".join(removal_terms.values()))
        error = (
            "a hint or a correction removed subjects, which have no mask and would stay visible. "
            f"To leave them visible, export with {option}. To hide them, undo the removal."
        )
        videos_by_error[error] = list(removal_terms)
    lines = [
        f"{video}{f' and {len(other_videos):,} more' if other_videos else ''}: {error}"
        for error, (video, *other_videos) in videos_by_error.items()
    ]
    if omitted_count := len(lines[MAX_LISTED_ERRORS:]):
        lines[MAX_LISTED_ERRORS:] = [f"And {omitted_count:,} more."]
    if lines:
        raise UsageError("\n".join(lines))


def _find_error(
    table: MaskTable,
    record: VideoRecord,
    target: RedactionTarget,
    unmatched_prompts: set[str],
    where: str | None,
) -> str | None:
    """Return why the video of `record` cannot be redacted and how to fix it, or None if it can."""
    id_list_remedy = ""
    if 0 < len(target.hidden_ids) <= MAX_LISTED_IDS:
        option = _format_where(where, format_id_condition(record.video, target.hidden_ids))
        id_list_remedy = f" To hide only the subjects that it has, export with {option}."
    text_prompts = get_text_prompts(table)
    if target.undetected_labels and (cause := _find_incomplete_search(table, record, target)):
        object_prompts = [find_parent_object(prompt) or prompt for prompt in text_prompts] or [
            "person"
        ]
        command = _format_new_table_command(table, record, {"find": object_prompts})
        return f"{cause}. To hide everyone, run `{command}`, and export that.{id_list_remedy}"
    if missing_prompts := sorted(unmatched_prompts & target.undetected_labels):
        cause = f"nothing in the table matched --find {', '.join(map(repr, missing_prompts))}."
        if unmatched_prompts.issuperset(text_prompts):
            remedy = (
                "Segment again with another text prompt, a lower subjects.presence, or --point."
            )
            return f"{cause} {remedy}{id_list_remedy}"
        literals = ", ".join(str(ConstantExpression(prompt)) for prompt in missing_prompts)
        option = _format_where(where, f"label NOT IN ({literals})")
        return f"{cause} If the videos contain none, export with {option}."
    return None


def _find_incomplete_search(
    table: MaskTable, record: VideoRecord, target: RedactionTarget
) -> str | None:
    """Return why segmentation may have missed subjects in the video of `record`, or None.

    Subjects that were selected by hints alone need no exhaustive search.
    """
    if (
        not (table.job_record and record.plan)
        or record.plan.settings_hash != table.job_record.settings_hash
    ):
        return "its rows were created with settings that differ from those of the table's last job"
    text_prompts = get_text_prompts(table)
    is_automatic = has_automatic_subjects(record.plan.hints)
    if not text_prompts and is_automatic:
        return "its subjects are automatic, and automatic selection omits bystanders"
    if text_prompts and not is_automatic:
        return "its hints replaced the matches of --find"
    for prompt in text_prompts:
        if prompt in target.undetected_labels and find_parent_object(prompt):
            return f"--find matches whole objects, and {prompt!r} is a part"
    return None


def _format_where(where: str | None, term: str) -> str:
    return f"--where {quote_for_shell(f'({where}) AND {term}' if where else term)}"


def _format_new_table_command(
    table: MaskTable, record: VideoRecord, overrides: Mapping[str, Any]
) -> str:
    """Return the `uvos segment` command that segments the video of `record` with `overrides`.

    Its output is a new table, because all videos of a table must have the same settings.
    """
    return format_segment_command(table, record, f"{table.uri}-2", overrides)


def check_rows_are_complete(selection: Selection, row_count: int, max_subject_count: int) -> None:
    """Raise an `InputError` if some frames or subjects of the video may have no mask.

    `row_count` and `max_subject_count` describe the rows that were read for the redaction.
    """
    table = selection.table
    record = table.records[compute_video_key(selection.video)]
    assert record.plan
    if record.status != "done" or row_count != record.plan.frame_count:
        state = record.status if record.status != "done" else "missing rows"
        raise InputError(
            f"{selection.video}: it is {state}, so some frames may have no mask. "
            f"Run `{format_segment_command(table, record, table.uri)}`."
        )
    subject_limit = get_setting(table, "subjects.most")
    if record.left_out or (subject_limit and max_subject_count >= subject_limit):
        command = _format_new_table_command(table, record, {"subjects.most": MAX_SUBJECTS})
        remedy = (
            "That is the highest limit." if subject_limit == MAX_SUBJECTS else f"Run `{command}`."
        )
        raise InputError(
            f"{selection.video}: it reached the limit of subjects.most={subject_limit}, so some "
            f"subjects may have no mask. {remedy}"
        )


def check_rows_are_current(selection: Selection) -> None:
    """Raise an `InputError` if the rows were replaced since the table's records were read."""
    initial_record = selection.table.records[compute_video_key(selection.video)]
    current_record = read_record(selection.table.uri, selection.video)
    assert initial_record.plan
    if not (
        current_record
        and current_record.plan
        and current_record.plan.rows_hash == initial_record.plan.rows_hash
    ):
        raise InputError(f"{selection.video}: its rows were replaced during the export. Run again.")
