"""Interactive corrections: prompt previews, re-segmentation of a video with hints, and undo."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from uvos_stream.errors import InputError, UsageError
from uvos_stream.export.progress import ProgressCallback
from uvos_stream.hints import Hint, Rle, has_automatic_subjects
from uvos_stream.job.assembler import ShardAssembler, compute_shard_edges, open_assembler
from uvos_stream.job.decode_stage import open_video
from uvos_stream.job.in_process import InProcessPipeline
from uvos_stream.job.output import JobOutput
from uvos_stream.job.replacement import finish_replacement
from uvos_stream.job.settings import JobSettings
from uvos_stream.job.transaction import ReplaceTransaction
from uvos_stream.looks.live_tracker import LiveTracker
from uvos_stream.masks.layout import FORMAT_VERSION, get_metadata_uri
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import VideoRecord, read_job_record, read_record
from uvos_stream.masks.row import MaskRow
from uvos_stream.masks.segment_command import format_segment_command
from uvos_stream.masks.source_frames import find_original_source
from uvos_stream.masks.writer import build_file_metadata
from uvos_stream.models.file import find_model
from uvos_stream.models.load import load_runtime, require_instance_model
from uvos_stream.review.backup import (
    create_backup,
    delete_obsolete_backups,
    read_backup,
    restore_backup,
)
from uvos_stream.storage import files
from uvos_stream.structures import Frame, FrameInfo, Pixels, resize_image


class MaskEditor:
    """An editor of a table's masks. Construction raises `UvosError` if the table is read-only."""

    def __init__(self, table: MaskTable) -> None:
        if not (job := table.job_record):
            raise UsageError("Cannot correct a live recording: its source frames are not stored.")
        if job.format < FORMAT_VERSION:
            raise UsageError("The table has format 1. Segment its videos again to correct them.")
        self.table = table
        self.model = find_model(job.model or "rgbl")
        stored_settings = {
            key: value for key, value in job.mask_settings.items() if key != "version"
        }
        self.settings = JobSettings.from_options(
            None, stored_settings, model=job.model or "rgbl", preset=job.preset
        )
        current_settings = self.settings.get_mask_settings(self.model.weights_hash)
        if current_settings != job.mask_settings:
            differences = _describe_differences(job.mask_settings, current_settings)
            raise UsageError(
                f"Cannot edit {table.uri}: it was created by a different model or version "
                f"({differences}). Run `uvos segment --overwrite`."
            )
        require_instance_model(self.model, "A correction")
        files.write_bytes(probe_uri := get_metadata_uri(table.uri, "writable"), b"")
        files.delete_file(probe_uri)
        metadata = build_file_metadata(
            self.model.weights_hash, self.settings.model_dump(mode="json")
        )
        self._output = JobOutput(table.uri, job, metadata, overwrite=True, preempt=False)
        self._tracker_lock = threading.Lock()
        self._loaded_frame = "", -1
        """The `(video, frame)` that `_tracker` processed last."""

    def segment_prompt(self, row: MaskRow, read_pixels: Callable[[int], Pixels], hint: Hint) -> Rle:
        """Return the mask that `hint` selects in the frame of `row`, at the row's full size.

        `read_pixels(max_short_side)` must return that frame with shape (height, width, 3).
        """
        if frame_error := hint.find_frame_error(row.width, row.height, self.settings.roi):
            raise UsageError(f"Invalid prompt: {frame_error}.")
        with self._tracker_lock:
            tracker = self._tracker
            if self._loaded_frame != (row.video, row.frame):
                info = FrameInfo(row.frame, 0, row.pts, 0, row.height, row.width, cut=True)
                tracker.step(Frame(info, read_pixels(self.settings.decode.side)))
                self._loaded_frame = row.video, row.frame
            if not (cropped_mask := tracker.pick(hint, -1)):
                raise UsageError("No object was found at that location. Draw a box around it.")
            frame_mask = cropped_mask.whole(tracker.recent[-1]).astype(np.float32)
        return Rle.from_mask(resize_image(frame_mask, (row.width, row.height)) > 0.5)

    def read_hints(self, video: str) -> tuple[Hint, ...]:
        return self._output.resolve_hints(video, read_record(self.table.uri, video))

    def format_hints_file(self, video: str) -> str:
        """Return the JSON for a `--hints` file that reproduces the current hints of `video`."""
        hints = self.read_hints(video)
        # In a hints file used with text prompts, `automatic` defaults to true.
        if self.settings.find and not has_automatic_subjects(hints):
            hints = (*hints, Hint(automatic=False))
        entries = (hint.model_dump(mode="json", exclude_defaults=True) for hint in hints)
        return json.dumps([{"video": video} | entry for entry in entries], indent=1)

    def format_command(self, video: str) -> str:
        """Return the shell command that segments `video` again with the hints in `hints.json`."""
        record = read_record(self.table.uri, video) or VideoRecord(video, video, None, "unfinished")
        command = format_segment_command(self.table, record, self.table.uri)
        return f"{command} --hints hints.json --overwrite"

    def check_editable(self, video: str) -> None:
        """Raise `UvosError` if a job holds the lease on `video`, or its settings are outdated."""
        output = self._output
        output.lease.check_available(video)
        if read_job_record(output.uri) != output.job:
            raise UsageError(
                f"A job has changed the settings of {output.uri}. Restart `uvos view`."
            )
        record = output.read_record(video)
        if record and record.plan and record.plan.settings_hash != output.settings_hash:
            raise UsageError(
                f"Cannot correct {video}: its rows were made with earlier settings than the "
                "table's. Run the table's `uvos segment --overwrite` command again to finish it."
            )

    def apply_hints(
        self, video: str, new_hints: Sequence[Hint], progress: ProgressCallback
    ) -> None:
        """Segment `video` again with its stored hints and `new_hints`, reporting to `progress`.

        The existing rows are replaced only after all new rows have been written.
        """
        with self._acquire_video(video) as record:
            output = self._output
            hints = (*(output.resolve_hints(video, record) or [Hint(automatic=True)]), *new_hints)
            source = replace(find_original_source(video, record, self.table.root), video=video)
            indexed_video = open_video(source, self.model, self.settings, hints)
            frame_count = len(indexed_video.sampled_frames)
            output.hints = {video: hints}
            root = (self.table.root or record.root) if record and record.root else None
            assembler = open_assembler(
                output, indexed_video, root, compute_shard_edges(frame_count, None)
            )
            if not isinstance(assembler, ShardAssembler):
                raise InputError(f"{video}: {assembler.cause or 'it already has these hints'}.")
            pipeline = InProcessPipeline(
                indexed_video,
                self.model,
                self.settings,
                on_hint_progress=lambda position: progress(position, frame_count, "hint"),
            )
            for joined_rows in pipeline.iter_joined_rows():
                if pipeline.damage:
                    assembler.record_damage(pipeline.damage)
                for shard in assembler.add_rows(joined_rows):
                    assembler.commit_shard(shard)
                progress(joined_rows.stop, frame_count, "frame")
            if isinstance(assembler.transaction, ReplaceTransaction):
                create_backup(assembler.transaction)
            assembler.close()
            delete_obsolete_backups(output, video)

    def can_undo(self, video: str) -> bool:
        return read_backup(self._output, self._output.read_record(video)) is not None

    def undo_correction(self, video: str) -> None:
        with self._acquire_video(video) as record:
            restore_backup(self._output, video, record)

    @contextmanager
    def _acquire_video(self, video: str) -> Iterator[VideoRecord | None]:
        """Hold the lease on an editable `video` while the context is open, and yield its record."""
        output = self._output
        self.check_editable(video)
        output.lease.reserve_video(video)
        with output.lease.keep_alive():
            try:
                yield finish_replacement(output, video)
            finally:
                output.hints = {}

    @cached_property
    def _tracker(self) -> LiveTracker:
        settings = self.settings.model_copy(update={"find": ()})
        runtime = load_runtime(self.model, settings, cv2.getNumberOfCPUs())
        return LiveTracker.for_hints(runtime, self.model, settings)


def _describe_differences(
    stored_settings: Mapping[str, object], current_settings: Mapping[str, object]
) -> str:
    return "; ".join(
        f"it has {key}={stored_settings.get(key)}, and this install has "
        f"{key}={current_settings.get(key)}"
        for key in sorted({*stored_settings, *current_settings})
        if stored_settings.get(key) != current_settings.get(key)
    )
