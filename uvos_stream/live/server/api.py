"""HTTP and WebSocket routes of the live server."""

from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from uvos_stream.errors import UsageError
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.protocol import NAME_PATTERN
from uvos_stream.live.recording.recorder import compute_table_id
from uvos_stream.live.server import sockets
from uvos_stream.live.server.gateway import Gateway
from uvos_stream.live.server.pulled_camera import CameraState, CameraStatus
from uvos_stream.web.guard import HttpError, Token, add_page

PAGE_DIRECTORY = Path(__file__).parent / "page"
DESCRIPTION = """Live masks of a video's subjects. OpenAPI cannot describe the two WebSockets:

- `/v1/stream?name=NAME`: each binary message is one JPEG or PNG frame, and gets one JSON reply, in
  order: its row, `{"frame": n, "dropped": true}` or `{"frame": n, "error": "..."}`. The text
  message `{"time_s": SECONDS}` sets the next frame's timestamp, and `"frame": N` sets its number.
  `{"hint": {"id": 1, "points": [[X, Y]]}}` selects a subject, and gets a reply only if invalid.
- `/v1/cameras/{name}/rows`: sends each row of a camera as it is produced.

A server that has a token requires `Authorization: Bearer TOKEN` or `?token=TOKEN`.
"""


class AddCameraRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(pattern=f"^{NAME_PATTERN.pattern}$", examples=["door"])
    url: str = Field(max_length=1000, examples=["rtsp://user:password@10.1.0.7/main"])


def build_api(gateway: Gateway, token: Token) -> FastAPI:
    """Return an ASGI app that serves `gateway` and is protected by `token`."""
    api = FastAPI(
        title="uvos-stream",
        version=version("uvos-stream"),
        description=DESCRIPTION,
        docs_url=None,  # /docs and /redoc load scripts from external hosts.
        redoc_url=None,
        exception_handlers={
            HttpError: _handle_error,
            UsageError: _handle_error,
            RequestValidationError: _handle_error,
        },
    )
    add_page(api, PAGE_DIRECTORY, gateway.settings.access, token)

    @api.websocket("/v1/stream")
    async def serve_stream(socket: WebSocket, name: str = "stream") -> None:
        await sockets.serve_stream_socket(socket, gateway, name)

    @api.websocket("/v1/cameras/{name}/rows")
    async def serve_camera_rows(socket: WebSocket, name: str) -> None:
        await sockets.serve_camera_socket(socket, gateway, name)

    @api.get("/v1/cameras")
    async def list_cameras() -> list[CameraStatus]:
        """Return the status of every pulled camera."""
        return [camera.status for camera in gateway.cameras.values()]

    @api.post("/v1/cameras", status_code=201)
    async def add_camera(camera: AddCameraRequest) -> CameraStatus:
        """Start pulling a camera, and return its status.

        The response is 403 if the host is not allowed, 409 if `name` is in use, and 503 if
        `limits.streams` is reached.
        """
        return gateway.add_camera(camera.name, RtspAddress.from_url(camera.url)).status

    @api.get("/v1/cameras/{name}")
    async def get_camera(name: str) -> CameraStatus:
        """Return the status of the camera `name`."""
        return gateway.get_camera(name).status

    @api.delete("/v1/cameras/{name}", status_code=204)
    async def remove_camera(name: str) -> None:
        """Stop pulling the camera `name`. Its recorded rows are not deleted."""
        await gateway.remove_camera(name)

    @api.get("/v1/info")
    async def get_info() -> dict[str, Any]:
        """Return the limits, the file metadata (model and settings) and the output table's id."""
        output_uri = gateway.settings.record.out
        return {
            "limits": gateway.settings.limits.model_dump(),
            "metadata": gateway.metadata,
            "table": output_uri and compute_table_id(output_uri),
        }

    @api.get("/healthz", response_class=PlainTextResponse)
    async def check_health() -> str:
        """Respond with 200 if a frame can be served, and with 503 otherwise."""
        if not gateway.scheduler or gateway.shutdown_event.is_set():
            raise HttpError(503, "No model replica is running.")
        return "ok"

    @api.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        metrics = gateway.metrics
        metrics.replicas.set(len(gateway.scheduler))
        states = [camera.status.state for camera in gateway.cameras.values()]
        for state in get_args(CameraState):
            metrics.cameras.labels(state).set(states.count(state))
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return api


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        # FastAPI's default response would echo the request body, including the password.
        messages = "; ".join(field_error["msg"] for field_error in error.errors())
        detail = f'Send JSON such as {{"name": "door", "url": "rtsp://HOST/PATH"}}. {messages}.'
        return JSONResponse({"detail": detail}, 422)
    return JSONResponse(
        {"detail": str(error)}, error.status if isinstance(error, HttpError) else 422
    )
