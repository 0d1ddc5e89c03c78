"""The export entry point: validates options, writes each selected video and collects failures."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from threading import Event, Lock

from duckdb import DuckDBPyRelation

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.export import clips, coco, cutout, datasets, id_maps, yolo
from uvos_stream.export.datasets import FramePathBuilder
from uvos_stream.export.destination import to_local_path, validate_output_paths, write_atomically
from uvos_stream.export.options import DEFAULT_VAL_SHARE, FORMATS, REDACTION_STYLES, CutoutOptions
from uvos_stream.export.overlay import write_overlay
from uvos_stream.export.progress import ProgressCallback, ProgressDisplay
from uvos_stream.export.redact.checks import check_targets_are_supported
from uvos_stream.export.redact.targets import select_targets
from uvos_stream.export.redact.warnings import iter_warnings
from uvos_stream.export.redact.writer import get_file_suffix, write_redacted_file
from uvos_stream.export.report import VideoCard, build_card, write_report
from uvos_stream.export.selection import (
    Selection,
    explain_empty_selection,
    select_frames,
    select_videos,
)
from uvos_stream.export.video_writer import H264
from uvos_stream.masks.query_output import write_csv
from uvos_stream.masks.reader import MaskTable

_THREAD_COUNT = min(os.cpu_count() or 1, 8)


@dataclass
class ExportResult:
    """The outcome of `export`.

    Attributes:
        path: The output file if the export is a single file, and otherwise the output directory.
        videos: The number of exported videos. For `clips`, it is the number of clips.
        failures: An error message for each video that was skipped, or whose source could not be
            read for the thumbnails of a report.
        incomplete_count: The number of the table's inputs that lack some or all of their rows.
        warnings: Messages that say what to check in the output, or why `where` matched nothing.
    """

    path: Path
    videos: int = 0
    failures: list[str] = field(default_factory=list)
    incomplete_count: int = 0
    warnings: list[str] = field(default_factory=list)


def export(
    out: str | Path,
    format: str,
    to: str | Path,
    *,
    where: str | None = None,
    root: str | Path | None = None,
    overwrite: bool = False,
    cutout_options: CutoutOptions | None = None,
    ids: bool = False,
    polygons: bool = False,
    val_share: float | None = None,
    style: str | None = None,
    progress: bool | ProgressCallback = False,
) -> ExportResult:
    """Export the mask table `out` in `format` to the path `to`, as `uvos export` does.

    Each file is written atomically. A video that fails, for example because its source is missing
    or has changed, is reported in the result's `failures`, and the other videos are still exported.

    Args:
        out: The directory or bucket URI of the mask table.
        format: One of "overlay", "cutout", "clips", "redact", "png", "coco", "yolo", "csv" and
            "report".
        to: The local output path: a file for "csv" and "report", and otherwise a directory.
        where: A SQL condition on the columns of the views `masks` and `videos`, which selects
            frames. A condition that names `id` or `label` selects subjects. None selects all rows.
        root: The current location of the source videos, if they have moved since segmentation.
        overwrite: Whether to replace existing output files.
        cutout_options: The codec, edge and background options. Only for "cutout".
        ids: Whether to write indexed PNGs of subject ids instead of binary masks. Only for "png".
        polygons: Whether to encode masks as polygons instead of RLE. Only for "coco".
        val_share: The fraction of images in the validation split, in [0, 1). None means 0.2. Only
            for "yolo".
        style: "blur", "pixelate" or "fill". None means "blur". Only for "redact".
        progress: True to show progress on stderr, or a callback that receives the completed count,
            the total count and their unit. Worker threads call it, one at a time.

    Returns:
        An `ExportResult` with the output path, the number of videos, the failures and the warnings.

    Raises:
        UsageError: If an option or `where` is invalid, `out` is not a mask table, an output path
            exists or is unsafe to write, or the table lacks masks that "redact" needs. No file has
            been written.
        UvosError: If the table cannot be read, or a file that covers all videos, such as the CSV
            or the COCO annotations, cannot be written.

    Example:
        >>> from uvos_stream.export.run import export
        >>> result = export("masks", "coco", "coco_dataset", where="frame = 0")
        >>> result.videos, result.failures
        (1, [])
        >>> sorted(path.name for path in result.path.rglob("*.*"))
        ['clip_00000.jpg', 'instances_default.json']
    """
    if format not in FORMATS:
        raise UsageError(f"Unknown format {format}. Choose one of: {', '.join(FORMATS)}.")
    if cutout_options and format != "cutout":
        raise UsageError("--codec, --feather, --grow and --background are for --format cutout.")
    if ids and format != "png":
        raise UsageError("--ids is for --format png. COCO has ids already.")
    if polygons and format != "coco":
        raise UsageError("--polygons is for --format coco.")
    if val_share is not None and format != "yolo":
        raise UsageError("--val-share is for --format yolo.")
    if val_share is not None and not 0 <= val_share < 1:
        raise UsageError(f"--val-share must be at least 0 and under 1, not {val_share}.")
    if style and format != "redact":
        raise UsageError("--style is for --format redact.")
    if style and style not in REDACTION_STYLES:
        raise UsageError(f"Unknown style {style}. Choose one of: {', '.join(REDACTION_STYLES)}.")
    options = cutout_options or CutoutOptions()
    cutout.validate_options(options)
    with ExitStack() as stack:
        if progress is True:
            progress = stack.enter_context(closing(ProgressDisplay()))
        table = MaskTable(out, root=root)
        exporter = _Exporter(
            table, to_local_path(to), where, overwrite, progress or None, options.background
        )
        match format:
            case "csv":
                exporter.export_csv()
            case "report":
                exporter.export_report()
            case "png" if ids:
                mapping_paths = [
                    id_maps.get_mapping_path(exporter.destination, selection)
                    for selection in exporter.selections
                ]
                exporter.export_frames(
                    id_maps.write_id_maps, [datasets.get_png_path], mapping_paths
                )
            case "png":
                exporter.export_frames(datasets.write_masks, [datasets.get_png_path])
            case "coco":
                write_annotations = partial(coco.write_annotations, use_polygons=polygons)
                exporter.export_dataset(
                    write_annotations, [datasets.COCO_FILE], datasets.get_coco_image_path
                )
            case "yolo":
                _export_yolo(exporter, DEFAULT_VAL_SHARE if val_share is None else val_share)
            case "overlay":
                exporter.export_videos(
                    write_overlay, [selection.fill_gaps() for selection in exporter.selections]
                )
            case "clips":
                clip_selections = [
                    clip_selection
                    for selection in exporter.selections
                    for clip_selection in clips.iter_subject_selections(selection)
                ]
                exporter.export_videos(clips.write_clip, clip_selections, count_frames=False)
            case "redact":
                _export_redaction(exporter, style or REDACTION_STYLES[0])
            case "cutout":
                _export_cutout(exporter, options)
    if where and not exporter.result.videos and not exporter.result.failures:
        exporter.result.warnings.append(explain_empty_selection(table, where))
    return exporter.result


def _export_yolo(exporter: _Exporter, val_share: float) -> None:
    written_selections = exporter.export_dataset(
        partial(yolo.write_labels, val_share=val_share),
        [yolo.DATA_FILE, *yolo.SPLIT_FILES.values()],
        datasets.get_yolo_image_path,
        datasets.get_yolo_label_path,
    )
    if val_share and sum(len(selection.frames) for selection in written_selections) == 1:
        exporter.result.warnings.append("The data set has one image, so its val split is empty.")


def _export_redaction(exporter: _Exporter, style: str) -> None:
    selections, targets = select_targets(exporter.table, exporter.where)
    check_targets_are_supported(exporter.table, targets, exporter.where)
    write_file = partial(write_redacted_file, targets=targets, style=style)
    written_selections = exporter.export_videos(
        write_file, selections, get_file_suffix, count_frames=False
    )
    exporter.result.warnings += iter_warnings(exporter.table, written_selections, targets)


def _export_cutout(exporter: _Exporter, options: CutoutOptions) -> None:
    if options.codec == "png":
        exporter.export_frames(
            partial(cutout.write_cutout_frames, options=options), [datasets.get_png_path]
        )
        return
    exporter.export_videos(
        partial(cutout.write_cutout_video, options=options),
        [selection.fill_gaps() for selection in exporter.selections],
        lambda _: cutout.VIDEO_FORMATS[options.codec].suffix,
    )


class _Exporter:
    """Validates the output paths of one export, runs its writers, and accumulates `result`."""

    def __init__(
        self,
        table: MaskTable,
        destination: Path,
        where: str | None,
        overwrite: bool,
        on_progress: ProgressCallback | None,
        background: str | None,
    ) -> None:
        self.table = table
        self.destination = destination
        self.where = where
        self._overwrite = overwrite
        self._on_progress = on_progress
        self._background = background
        incomplete_count = sum(record.status != "done" for record in table.records.values())
        self.result = ExportResult(destination, incomplete_count=incomplete_count)

    @cached_property
    def selections(self) -> list[Selection]:
        return select_frames(self.table, self.where)

    def export_csv(self) -> None:
        self._validate_paths([self.destination])

        def write_relation(videos: DuckDBPyRelation) -> int:
            with (
                write_atomically(self.destination) as temporary_path,
                temporary_path.open("w", encoding="utf-8", newline="") as file,
            ):
                return write_csv(videos, file)

        self.result.videos = select_videos(self.table, self.where, write_relation)

    def export_report(self) -> None:
        self._validate_paths([self.destination])
        summaries = select_videos(
            self.table, self.where, DuckDBPyRelation.to_arrow_table
        ).to_pylist()
        subjects_by_video = (
            {selection.video: selection.frames_by_subject for selection in self.selections}
            if self.where
            else {}
        )

        def build_video_card(summary: dict, advance_progress: Callable[[], None]) -> VideoCard:
            card = build_card(self.table, summary, subjects_by_video.get(summary["video"]))
            advance_progress()
            return card

        nonempty_summaries = [summary for summary in summaries if summary["frames"]]
        cards = self._run_tasks(
            nonempty_summaries, build_video_card, len(nonempty_summaries), "video", _THREAD_COUNT
        )
        write_report(self.table, summaries, cards, self.destination)
        self.result.videos = len(summaries)
        self.result.failures += [card.source_error for card in cards if card.source_error]

    def export_frames(
        self,
        write_frames: Callable[[Selection, Path], None],
        path_builders: Sequence[FramePathBuilder],
        extra_paths: Sequence[Path] = (),
    ) -> list[Selection]:
        """Call `write_frames` for each selection, and return the selections that succeeded.

        Each frame's paths from `path_builders`, and `extra_paths`, are validated first.
        """
        selections = self.selections
        directory = self.destination
        frame_paths = (
            build_path(directory, selection, frame)
            for selection in selections
            for frame in selection.frames
            for build_path in path_builders
        )
        self._validate_paths(chain(extra_paths, frame_paths))
        return self._write_selections(
            selections, lambda selection: write_frames(selection, directory), _THREAD_COUNT
        )

    def export_dataset(
        self,
        write_annotations: Callable[[MaskTable, list[Selection], Path], None],
        file_names: Sequence[str],
        *path_builders: FramePathBuilder,
    ) -> list[Selection]:
        """Write a data set's images and annotations, and return the selections that succeeded.

        The first of `path_builders` gives the image paths. `write_annotations` receives only the
        selections that succeeded, and writes `file_names` and the paths of the other builders.
        """
        write_images = partial(datasets.write_images, build_path=path_builders[0])
        written_selections = self.export_frames(
            write_images, path_builders, [self.destination / name for name in file_names]
        )
        if written_selections or not self.result.failures:
            write_annotations(self.table, written_selections, self.destination)
        return written_selections

    def export_videos(
        self,
        write_file: Callable[[Selection, Path], None],
        selections: list[Selection],
        get_suffix: Callable[[Selection], str] = lambda _: H264.suffix,
        *,
        count_frames: bool = True,
    ) -> list[Selection]:
        """Call `write_file` for each of `selections`, and return the selections that succeeded.

        The files are written sequentially, because each encoder already uses every core.
        """
        paths = {
            selection.name: self.destination / f"{selection.name}{get_suffix(selection)}"
            for selection in selections
        }
        self._validate_paths(paths.values())
        written_selections = self._write_selections(
            selections,
            lambda selection: write_file(selection, paths[selection.name]),
            1,
            count_frames,
        )
        if len(written_selections) == 1:
            self.result.path = paths[written_selections[0].name]
        return written_selections

    def _validate_paths(self, output_paths: Iterable[Path]) -> None:
        validate_output_paths(
            self.destination, output_paths, self.table, self._overwrite, self._background
        )

    def _write_selections(
        self,
        selections: list[Selection],
        write_selection: Callable[[Selection], None],
        thread_count: int,
        count_frames: bool = True,
    ) -> list[Selection]:
        """Call `write_selection` for each of `selections`, and return those that succeeded.

        Progress is counted in frames if `count_frames` is set, and otherwise in files. Formats that
        also write frames without a row count files.
        """

        def run_task(selection: Selection, advance_progress: Callable[..., None]) -> Selection:
            write_selection(
                replace(selection, on_frame=partial(advance_progress, int(count_frames)))
            )
            advance_progress(int(not count_frames))
            return selection

        total_count = sum(len(selection.frames) if count_frames else 1 for selection in selections)
        written_selections = self._run_tasks(
            selections, run_task, total_count, "frame" if count_frames else "file", thread_count
        )
        self.result.videos = len(written_selections)
        return written_selections

    def _run_tasks[T, R](
        self,
        items: Sequence[T],
        run_task: Callable[[T, Callable[..., None]], R],
        total_count: int,
        unit: str,
        thread_count: int,
    ) -> list[R]:
        """Call `run_task` for each of `items` in a thread pool, and return the successful results.

        A `UvosError` is appended to `result.failures`, and does not cancel the other tasks.
        """
        results = []
        stop_event = Event()
        pool = ThreadPoolExecutor(thread_count)
        completed_count = 0
        progress_lock = Lock()

        def advance_progress(increment: int = 1) -> None:
            nonlocal completed_count
            # Only the main thread receives KeyboardInterrupt, so the workers poll `stop_event`.
            if stop_event.is_set():
                raise CancelledError
            with progress_lock:
                completed_count += increment
                if self._on_progress:
                    self._on_progress(completed_count, total_count, unit)

        try:
            for future in [pool.submit(run_task, item, advance_progress) for item in items]:
                try:
                    results.append(future.result())
                except UvosError as error:
                    if str(error) not in self.result.failures[-1:]:
                        self.result.failures.append(str(error))
        finally:
            stop_event.set()
            pool.shutdown(cancel_futures=True)
        return results
