"""HTTP routes of the review page. They serve only videos that are in the table."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.export.progress import ProgressCallback
from uvos_stream.job.lease import LeaseHeldError
from uvos_stream.review.exports import ExportRequest, PageExport
from uvos_stream.review.state import CorrectionRequest, MaskPrompt, ReviewState
from uvos_stream.review.task import BackgroundTask
from uvos_stream.structures.rle import compute_rle_box
from uvos_stream.web.guard import AccessSettings, HttpError, Token, add_page

MAX_BODY_BYTES = 2**20


def build_api(review: ReviewState, access: AccessSettings, token: Token) -> FastAPI:
    """Return an ASGI app that serves `review` and is protected by `access` and `token`."""
    api = FastAPI(
        openapi_url=None,
        exception_handlers={UvosError: _handle_error, RequestValidationError: _handle_error},
    )
    add_page(api, Path(__file__).parent / "page", access, token, MAX_BODY_BYTES)

    @api.get("/api/table")
    def get_table() -> dict[str, Any]:
        return {"uri": review.table.uri, "task": review.task}

    @api.get("/api/videos")
    def list_videos(
        start: Annotated[int, Query(ge=0)] = 0,
        status: str = "",
        label: str = "",
        subject: str = "",
        name: str = "",
    ) -> dict[str, Any]:
        return review.catalogue.get_page(start, status, label, subject, name)

    @api.get("/api/thumbnail")
    def get_thumbnail(video: str, frame: int | None = None) -> Response:
        return Response(
            review.get_thumbnail(review.require_video(video), frame), media_type="image/jpeg"
        )

    @api.get("/api/timeline")
    def get_timeline(video: str) -> Response:
        return JSONResponse(review.get_playback(video).timeline)

    @api.get("/api/frames")
    def get_frames(
        video: str,
        start: Annotated[int, Query(ge=0)],
        count: Annotated[int, Query(ge=1, le=32)] = 1,
        side: Annotated[int, Query(ge=64, le=2160)] = 540,
    ) -> Response:
        payload = review.get_playback(video).pack_frames(start, count, side)
        return Response(payload, media_type="application/octet-stream")

    @api.get("/api/corrections")
    def get_corrections(video: str) -> dict[str, Any]:
        review.require_video(video)
        if review.read_only_reason:
            return {"read_only": review.read_only_reason}
        hints = review.editor.read_hints(video)
        return {
            "can_undo": review.editor.can_undo(video),
            "ids": [hint.id for hint in hints if hint.id],
            "file": hints and review.editor.format_hints_file(video),
            "command": review.editor.format_command(video),
        }

    @api.post("/api/segment")
    def segment_prompt(video: str, prompt: MaskPrompt) -> dict[str, Any]:
        mask = review.segment_prompt(video, prompt)
        box = compute_rle_box(mask.counts, *mask.size)
        return {"rle": mask.counts, "bbox": dict(zip("xywh", box, strict=True))}

    @api.post("/api/apply")
    def start_correction(video: str, request: CorrectionRequest) -> BackgroundTask:
        def run_correction(progress: ProgressCallback) -> str:
            editor.apply_hints(video, review.build_hints(video, request), progress)
            return "Applied."

        editor = review.editor
        if not (request.prompts or request.edits):
            raise UsageError("There is no change to apply.")
        editor.check_editable(review.require_video(video))
        return review.start_task(BackgroundTask("apply", video), run_correction)

    @api.post("/api/undo")
    def start_undo(video: str) -> BackgroundTask:
        def run_undo(_: ProgressCallback) -> str:
            editor.undo_correction(video)
            return "Restored the previous rows."

        editor = review.editor
        editor.check_editable(review.require_video(video))
        return review.start_task(BackgroundTask("undo", video), run_undo)

    @api.post("/api/command")
    def get_export_command(request: ExportRequest) -> str:
        return PageExport(review.table, request).command

    @api.post("/api/export")
    def start_export(request: ExportRequest) -> BackgroundTask:
        task = BackgroundTask("export", review.require_video(request.video))
        return review.start_task(task, PageExport(review.table, request).run_export)

    @api.post("/api/stop")
    def stop_task() -> None:
        if review.task:
            review.task.request_stop()

    return api


async def _handle_error(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        messages = (
            f"{field_error['loc'][-1]}: {field_error['msg']}" for field_error in error.errors()[:3]
        )
        return JSONResponse({"detail": f"{'; '.join(messages)}."}, 422)
    if isinstance(error, LeaseHeldError):
        return JSONResponse({"detail": str(error)}, 409)
    return JSONResponse(
        {"detail": str(error)}, error.status if isinstance(error, HttpError) else 422
    )
