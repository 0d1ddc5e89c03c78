"""The list of a table's videos. Records are available immediately, and statistics load later."""

import logging
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from duckdb import ConstantExpression

from uvos_stream.errors import UvosError
from uvos_stream.masks.reader import MaskTable

log = logging.getLogger(__name__)

PAGE_SIZE = 48


@dataclass(frozen=True, slots=True)
class CatalogueEntry:
    """One video in the list. Its fields mirror the columns of the `videos` view."""

    video: str
    status: str
    cause: str | None = None
    duration_s: float | None = None
    frames: int | None = None
    """The row count. This and the following fields are unset until statistics are loaded."""
    doubt: float | None = None
    best_frame: int | None = None
    subjects: int | None = None
    labels: list[str] = field(default_factory=list)


class Catalogue:
    def __init__(self, table: MaskTable) -> None:
        self._table = table
        self._update_lock = threading.Lock()
        self.entries = {
            record.video: CatalogueEntry(
                record.video,
                record.status,
                record.cause,
                record.plan.duration_s if record.plan else None,
            )
            for record in table.records.values()
        }
        self.is_ranked = False
        self.error_message: str | None = None

    def load_statistics(self) -> None:
        """Load the statistics of all videos into `entries`.

        This can be slow, because it scans every row of each video without stored statistics.
        """
        with self._update_lock:
            try:
                self.entries = self._query_entries("")
            except UvosError as error:
                self.error_message = str(error)
            self.is_ranked = True

    def refresh_video(self, video: str) -> None:
        with self._update_lock:
            self.entries = self.entries | self._query_entries(
                f"WHERE video = {ConstantExpression(video)}"
            )

    def get_page(
        self, start: int, status: str, label: str, subject: str, name: str
    ) -> dict[str, Any]:
        """Return up to `PAGE_SIZE` matching entries from offset `start`, by descending doubt.

        `status`, `label`, `subject` and `name` are filters, and an empty filter matches every
        entry. `subject` is `yes` or `no`.
        """
        is_ranked = self.is_ranked
        entries = list(self.entries.values())
        matches = [
            entry
            for entry in entries
            if status in ("", entry.status)
            and (not label or label in entry.labels)
            and (not subject or (entry.frames and bool(entry.subjects) == (subject == "yes")))
            and name.casefold() in entry.video.casefold()
        ]
        matches.sort(key=lambda entry: (entry.status == "failed", -(entry.doubt or 0), entry.video))
        return {
            "videos": matches[start : start + PAGE_SIZE],
            "match_count": len(matches),
            "total_count": len(entries),
            "is_ranked": is_ranked,
            "error": self.error_message,
            "statuses": sorted({entry.status for entry in entries}),
            "labels": sorted({entry_label for entry in entries for entry_label in entry.labels}),
        }

    def _query_entries(self, where_clause: str) -> dict[str, CatalogueEntry]:
        columns = "video, status, cause, duration_s, frames, doubt, best_frame"
        video_rows = self._table.query(f"SELECT {columns} FROM videos {where_clause}").to_pylist()
        entries = {row["video"]: CatalogueEntry(**row, subjects=0) for row in video_rows}
        labels_sql = "coalesce(list(DISTINCT label) FILTER (label IS NOT NULL), []) AS labels"
        counts_sql = f"SELECT video, count(*) AS subjects, {labels_sql} FROM subjects"
        for row in self._table.query(f"{counts_sql} {where_clause} GROUP BY video").to_pylist():
            if row["video"] in entries:  # A running job can commit a video between the queries.
                entries[row["video"]] = replace(entries[row["video"]], **row)
        return entries
