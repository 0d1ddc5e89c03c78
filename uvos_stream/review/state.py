"""The state of the review server, and the request models of its API."""

import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

from pydantic import Field

from uvos_stream.config import Section
from uvos_stream.errors import UsageError, UvosError
from uvos_stream.export.progress import ProgressCallback
from uvos_stream.hints import MAX_ID, Hint, Points, Rle
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import MaskRow
from uvos_stream.review.catalogue import Catalogue
from uvos_stream.review.playback import Playback, create_thumbnail
from uvos_stream.review.task import BackgroundTask
from uvos_stream.storage.store import StorageError
from uvos_stream.web.guard import HttpError

if TYPE_CHECKING:
    from uvos_stream.review.corrections import MaskEditor


class MaskPrompt(Section):
    """Points and a box on one frame. With `is_refinement`, they edit the subject's stored mask."""

    id: int = Field(ge=1, le=MAX_ID)
    frame: int
    points: Points = ()
    not_points: Points = ()
    box: tuple[float, float, float, float] | None = None
    is_refinement: bool = False


class SubjectEdit(Section):
    id: int = Field(ge=1, le=MAX_ID)
    label: str | None = None
    remove: bool = False


class CorrectionRequest(Section):
    prompts: list[MaskPrompt] = Field([], max_length=1000)
    edits: list[SubjectEdit] = Field([], max_length=1000)


class ReviewState:
    """The table, caches and current background task of the review server."""

    def __init__(self, table: MaskTable) -> None:
        self.table = table
        self.catalogue = Catalogue(table)
        self.task: BackgroundTask | None = None
        self._task_thread: threading.Thread | None = None
        self._task_lock = threading.Lock()
        self._get_cached_playback = lru_cache(2)(lambda video: Playback(table, video))
        self.get_thumbnail = lru_cache(2048)(self._create_thumbnail)
        self._get_editor_or_reason = cache(self._open_editor)
        self._first_thumbnail_event = threading.Event()
        threading.Thread(target=self._load_statistics, daemon=True).start()

    def require_video(self, video: str) -> str:
        """Return `video` if it is in the table, or raise `HttpError` with status 404."""
        if video not in self.catalogue.entries:
            raise HttpError(404, "The table has no such video.")
        return video

    def get_playback(self, video: str) -> Playback:
        return self._get_cached_playback(self.require_video(video))

    @property
    def read_only_reason(self) -> str | None:
        """The reason that the table cannot be edited, or None if it is editable."""
        return reason if isinstance(reason := self._get_editor_or_reason(), str) else None

    @property
    def editor(self) -> MaskEditor:
        if isinstance(editor_or_reason := self._get_editor_or_reason(), str):
            raise HttpError(403, f"The table is read-only. {editor_or_reason}")
        return editor_or_reason

    def segment_prompt(self, video: str, prompt: MaskPrompt) -> Rle:
        """Return the mask that `prompt` selects in its frame of `video`."""
        playback = self.get_playback(video)
        row = playback.get_row(prompt.frame)
        hint = Hint.from_fields(prompt.model_dump(exclude={"is_refinement"}), "Invalid prompt")
        if prompt.is_refinement and not prompt.box and (mask := _find_subject_mask(row, prompt.id)):
            hint = hint.model_copy(update={"mask": mask})
        return self.editor.segment_prompt(row, partial(playback.read_pixels, prompt.frame), hint)

    def build_hints(self, video: str, request: CorrectionRequest) -> list[Hint]:
        """Return the hints that apply the corrections in `request` to `video`.

        Each subject is identified by a mask: the result of its prompt, as previewed on the page, or
        otherwise its stored mask in its best frame.
        """
        playback = self.get_playback(video)
        subjects_by_id = {subject["id"]: subject for subject in playback.timeline["subjects"]}
        masks = [
            (prompt.id, prompt.frame, self.segment_prompt(video, prompt))
            for prompt in request.prompts
        ]
        hinted_ids = {hint.id for hint in self.editor.read_hints(video)}
        hinted_ids |= {prompt.id for prompt in request.prompts}
        for subject_id in sorted({edit.id for edit in request.edits} - hinted_ids):
            if subject_id not in subjects_by_id:
                raise UsageError(f"The video has no subject {subject_id}.")
            frame = subjects_by_id[subject_id]["best_frame"]
            if mask := _find_subject_mask(playback.get_row(frame), subject_id):
                masks.append((subject_id, frame, mask))
        # A hint replaces a subject that a text prompt matched, so it must inherit the label.
        return [
            Hint(
                id=subject_id,
                frame=frame,
                mask=mask,
                label=subjects_by_id.get(subject_id, {}).get("label"),
            )
            for subject_id, frame, mask in masks
        ] + [Hint.from_fields(edit.model_dump(), f"Subject {edit.id}") for edit in request.edits]

    def start_task(
        self, task: BackgroundTask, target: Callable[[ProgressCallback], str]
    ) -> BackgroundTask:
        """Run `target` as `task` and return `task`, or raise `HttpError` if another is active."""

        def run_and_invalidate_caches(progress: ProgressCallback) -> str:
            message = target(progress)
            if task.kind != "export":
                self._get_cached_playback.cache_clear()
                self.get_thumbnail.cache_clear()
                self.catalogue.refresh_video(task.video)
            return message

        with self._task_lock:
            if self.task and self.task.is_active:
                raise HttpError(409, f"Wait for the running {self.task.kind} task, or stop it.")
            self._task_thread = task.start_thread(run_and_invalidate_caches)
            self.task = task
        return task

    def close(self) -> None:
        """Stop the current task and wait for its thread, so that no partial file remains."""
        if self.task and self._task_thread:
            self.task.request_stop()
            self._task_thread.join()

    def _create_thumbnail(self, video: str, frame: int | None) -> bytes:
        try:
            return create_thumbnail(self.table, video, frame)
        finally:
            self._first_thumbnail_event.set()

    def _load_statistics(self) -> None:
        if len(self.table.records) > 1000:  # Listing a large table would delay the first thumbnail.
            self._first_thumbnail_event.wait(2)
        self.catalogue.load_statistics()

    def _open_editor(self) -> MaskEditor | str:
        """Return an editor for the table, or the reason that the table is read-only."""
        # Imported lazily, because browsing does not require a model.
        from uvos_stream.review.corrections import MaskEditor

        try:
            return MaskEditor(self.table)
        except StorageError as error:
            return f"The table is not writable: {error.cause}."
        except UvosError as error:
            return str(error)


def _find_subject_mask(row: MaskRow, subject_id: int) -> Rle | None:
    masks = (
        Rle(size=(row.height, row.width), counts=subject.rle)
        for subject in row.subjects
        if subject.id == subject_id
    )
    return next(masks, None)
