"""Exports requested from the review page, and the equivalent `uvos export` commands."""

import shlex
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import Field

from uvos_stream.config import Section
from uvos_stream.errors import UvosError
from uvos_stream.export.options import CutoutOptions
from uvos_stream.export.progress import ProgressCallback
from uvos_stream.export.run import export
from uvos_stream.export.selection import format_id_condition, quote_for_shell
from uvos_stream.masks.reader import MaskTable

EXPORT_DIRECTORY = Path("exports")


class ExportRequest(Section):
    """An export request. It has no path: the page writes only below `EXPORT_DIRECTORY`."""

    video: str
    ids: list[int] = Field(min_length=1, max_length=10_000)
    format: Literal["overlay", "cutout", "clips", "redact", "png", "coco", "yolo"]
    background: Literal["blur", "white", "black", "#00b140"] | None = None


class PageExport:
    """One export, whose output is a new subdirectory of `EXPORT_DIRECTORY`."""

    def __init__(self, table: MaskTable, request: ExportRequest) -> None:
        self._table = table
        self._request = request
        self._condition = format_id_condition(request.video, request.ids)
        directories = (
            (EXPORT_DIRECTORY / f"{request.format}-{suffix}").absolute() for suffix in count(1)
        )
        self._output_directory = next(
            directory for directory in directories if not directory.exists()
        )
        self._background = request.background if request.format == "cutout" else None

    @property
    def command(self) -> str:
        """The shell command that is equivalent to `run_export`."""
        table = self._table
        export_format = self._request.format
        arguments = ["uvos", "export", table.uri, "--format", export_format]
        if export_format == "png":
            arguments += ["--ids"]
        if self._background:
            arguments += ["--codec", "h264", "--background", self._background]
        if table.root:
            arguments += ["--root", table.root]
        arguments += ["--to", str(self._output_directory), "--where"]
        return f"{shlex.join(arguments)} {quote_for_shell(self._condition)}"

    def run_export(self, progress: ProgressCallback) -> str:
        """Run the export, reporting to `progress`, and return the status message for the page."""
        table = self._table
        export_format = self._request.format
        background = self._background
        result = export(
            table.uri,
            export_format,
            self._output_directory,
            where=self._condition,
            root=table.root,
            cutout_options=CutoutOptions("h264", background=background) if background else None,
            ids=export_format == "png",
            progress=progress,
        )
        if result.failures or not result.videos:
            raise UvosError(" ".join(result.failures) or "No frame contains the selected subjects.")
        return " ".join([*result.warnings, f"Exported to {result.path}"])
