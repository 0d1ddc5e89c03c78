"""Resolves a `--where` condition to the frames to write and the subjects to hide in each video."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa

from uvos_stream.export.redact.condition import SplitCondition, split_condition
from uvos_stream.export.selection import (
    Selection,
    filter_rows,
    format_view_query,
    get_text_prompts,
    select_frames,
)
from uvos_stream.masks.reader import MaskTable

_UNDETECTED_ID = 2**31 - 1
"""A placeholder id for any subject that segmentation did not detect."""
_CANDIDATE_SCHEMA = pa.schema(
    [("video", pa.string()), ("id", pa.int32()), ("label", pa.string()), ("kind", pa.string())]
)


@dataclass
class RedactionTarget:
    """The subjects of one video that a redaction must hide or leave visible."""

    hidden_ids: set[int] = field(default_factory=set)
    exempt_ids: set[int] = field(default_factory=set)
    """The subjects that a term on `id` or `label` leaves visible."""
    removed_ids: set[int] = field(default_factory=set)
    """The subjects that must be hidden but have no mask, because a hint removed them."""
    undetected_labels: set[str | None] = field(default_factory=set)
    """The labels for which the condition would also select an undetected subject."""


def select_targets(
    table: MaskTable, where: str | None
) -> tuple[list[Selection], dict[str, RedactionTarget]]:
    """Return the frames to write and, by video, the subjects to hide in them.

    A video is omitted if `where` selects none of its subjects, whether detected or not.
    """
    condition = _split_where(table, where) if where else SplitCondition("true", "true")
    selections = select_frames(table, condition.frames)
    videos = {selection.video for selection in selections}
    targets = _evaluate_subjects(table, videos, condition.subjects)
    targets = {
        video: target
        for video, target in targets.items()
        if target.hidden_ids or target.removed_ids or target.undetected_labels
    }
    return [selection for selection in selections if selection.video in targets], targets


def _split_where(table: MaskTable, where: str) -> SplitCondition:
    def build_split_condition(database: duckdb.DuckDBPyConnection) -> SplitCondition:
        _, selects_subjects = filter_rows(database, where)
        return (
            split_condition(database, where) if selects_subjects else SplitCondition(where, "true")
        )

    return table.run_with_database(format_view_query(where), build_split_condition)


def _evaluate_subjects(
    table: MaskTable, videos: set[str], condition: str
) -> dict[str, RedactionTarget]:
    candidates = _list_candidates(table, videos)
    # If `condition` evaluates to NULL, the candidate is hidden unless its `label` is NULL.
    is_hidden = f"coalesce(({condition})::BOOLEAN, label IS NOT NULL)"

    def filter_candidates(database: duckdb.DuckDBPyConnection) -> list[tuple[Any, ...]]:
        relation = database.from_arrow(pa.Table.from_pylist(candidates, _CANDIDATE_SCHEMA))
        return relation.set_alias("subject_masks").filter(is_hidden).fetchall()

    targets = defaultdict[str, RedactionTarget](RedactionTarget)
    for video, subject_id, label, kind in table.run_with_database(
        format_view_query(condition), filter_candidates
    ):
        match kind:
            case "stored":
                targets[video].hidden_ids.add(subject_id)
            case "removed":
                targets[video].removed_ids.add(subject_id)
            case "undetected":
                targets[video].undetected_labels.add(label)
    for candidate in candidates:
        target = targets[candidate["video"]]
        if candidate["kind"] == "stored" and candidate["id"] not in target.hidden_ids:
            target.exempt_ids.add(candidate["id"])
    return targets


def _list_candidates(table: MaskTable, videos: set[str]) -> list[dict[str, Any]]:
    """Return a row for each subject of `videos` and each label that it may have.

    An unlabelled subject may match any text prompt, or differ from every label, as "" does. So
    both `label = 'person'` and `label != 'presenter'` hide a person who was added by a click.
    """
    stored_subjects = table.query("SELECT video, id, label FROM subjects").to_pylist()
    subjects = [
        subject | {"kind": "stored"} for subject in stored_subjects if subject["video"] in videos
    ]
    for record in table.records.values():
        if record.video in videos and record.plan:
            labels = {hint.id: hint.label for hint in record.plan.hints if hint.label}
            subjects += [
                {
                    "video": record.video,
                    "id": subject_id,
                    "label": labels.get(subject_id),
                    "kind": "removed",
                }
                for subject_id in {hint.id for hint in record.plan.hints if hint.remove}
            ]
    subjects += [
        {"video": video, "id": _UNDETECTED_ID, "label": None, "kind": "undetected"}
        for video in videos
    ]
    possible_labels = [None, "", *get_text_prompts(table)]
    return [
        subject | {"label": label}
        for subject in subjects
        for label in ([subject["label"]] if subject["label"] else possible_labels)
    ]
