"""Test helpers: a gateway on uvicorn with in-process replicas, and a real RTSP camera."""

import asyncio
import http.client
import io
import json
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import count

import av
import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.clips import create_numbered_frame, read_frame_number
from tests.servers import find_free_port, find_server_executable
from uvos_stream.live.request import FrameResponse
from uvos_stream.live.server.api import build_api
from uvos_stream.live.server.gateway import Gateway
from uvos_stream.live.server.listener import create_listener, create_web_server
from uvos_stream.live.server.scheduler import ReplicaLostError
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.masks.row import BoxXYWH, MaskRow, Subject
from uvos_stream.masks.writer import build_file_metadata
from uvos_stream.structures.rle import encode_rle_patch
from uvos_stream.video.image import decode_image
from uvos_stream.web.guard import Token

METADATA = build_file_metadata("test-model", {})
PASSWORD = "s3cr3t@pw"


def encode_image(pixels, image_format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def create_jpeg(frame_number=0):
    return encode_image(create_numbered_frame(frame_number))


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class FakeReplicaPool:
    """A pool without a model. Each mask is a fixed box, and `score` is the drawn frame number."""

    def __init__(self, *names, slot_count=1):
        self.slot_count = slot_count
        self.names = list(names or ["only"])
        self.calls = []
        self.unblocked = threading.Event()
        self.unblocked.set()

    async def poll_replicas(self, tracker_ids):
        self.tracker_ids = tracker_ids
        return dict.fromkeys(self.names, self.slot_count)

    async def process_frame(self, replica, tracker_id, request):
        self.calls.append((replica, tracker_id, request))
        await asyncio.sleep(0)
        while not self.unblocked.is_set() and replica in self.names:
            await asyncio.sleep(0.001)
        if replica not in self.names:
            raise ReplicaLostError
        frame = request.frame
        image = frame.image
        if isinstance(image, bytes):
            image = decode_image(image, f"Frame {frame.frame}")
        height, width = image.height, image.width
        box = BoxXYWH(width // 2, height // 4, width // 4, height // 2)
        rle = encode_rle_patch(np.ones((box.h, box.w), bool), box.x, box.y, height, width)
        frame_fields = request.video, frame.frame, 0, frame.time_s, height, width
        mask_fields = rle, box.w * box.h, box, read_frame_number(image.pixels)
        subject = Subject(1, *mask_fields, None, height, width)
        return FrameResponse(MaskRow(*frame_fields, *mask_fields, 1.0, False, (subject,)))


class Endpoint:
    """An HTTP and WebSocket client for a server on loopback."""

    def __init__(self, port, token=None):
        self.port = port
        self.query = f"?token={token}" if token else ""
        self.url = f"http://127.0.0.1:{port}"

    def send_request(self, method, path, body=None, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            headers = {"Content-Type": "application/json", **dict(headers)}
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_json(self, path):
        status, text = self.send_request("GET", path)
        assert status == 200, text
        return json.loads(text)

    def read_metric(self, name):
        lines = self.send_request("GET", f"/metrics{self.query}")[1].splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def is_healthy(self):
        with suppress(OSError):
            return self.send_request("GET", "/healthz")[0] == 200

    def open_socket(self, path="/v1/stream", host=None, **options):
        tcp_socket = socket.create_connection(("127.0.0.1", self.port))
        url = f"ws://{host or f'127.0.0.1:{self.port}'}{path}{self.query}"
        return connect(url, sock=tcp_socket, compression=None, max_queue=None, **options)


def assert_only_stalled_client_is_disconnected(server, frame):
    tcp_socket = socket.socket()
    tcp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    tcp_socket.connect(("127.0.0.1", server.port))
    options = {"compression": None, "max_queue": 1, "ping_interval": None, "close_timeout": 1}
    url = f"ws://127.0.0.1:{server.port}/v1/stream{server.query}"
    with (
        connect(url, sock=tcp_socket, **options) as stalled_socket,
        server.open_socket() as healthy_socket,
    ):
        wait_until(lambda: server.read_metric("uvos_streams") == 2)
        for _ in range(4000):
            stalled_socket.send("invalid text gets a reply without any inference")
        wait_until(lambda: time.sleep(1) or server.read_metric("uvos_streams") == 1, 120)
        healthy_socket.send(frame)
        assert receive_reply(healthy_socket)["frame"] == 0
        replies = []
        with pytest.raises(ConnectionClosedError):
            replies.extend(stalled_socket)
    assert len(replies) < 4000  # The remaining replies were discarded, not buffered.


def receive_reply(connection):
    return json.loads(connection.recv(60))


@contextmanager
def run_server(settings=(), replicas=None, token=None, port=None):
    """Run a gateway on a thread, and yield its `Endpoint`, whose `replicas` is the pool."""
    endpoint = Endpoint(port or find_free_port())
    endpoint.replicas = replicas or FakeReplicaPool()
    stop_event = threading.Event()

    async def serve_gateway():
        serve_settings = ServeSettings.from_layers(overrides=dict(settings))
        gateway = Gateway(serve_settings, METADATA, endpoint.replicas, {}, lambda cameras: None)
        api = build_api(gateway, token or Token())
        server = create_web_server(api)
        server_task = asyncio.create_task(
            server.serve([create_listener("127.0.0.1", endpoint.port)])
        )
        await asyncio.to_thread(stop_event.wait)
        await gateway.close()
        server.should_exit = True
        await server_task

    thread = threading.Thread(target=lambda: asyncio.run(serve_gateway()), daemon=True)
    thread.start()
    try:
        wait_until(endpoint.is_healthy)
        yield endpoint
    finally:
        stop_event.set()
        thread.join(60)


class RtspCamera:
    """A restartable MediaMTX server that publishes numbered H.264 frames at `url`."""

    def __init__(self, directory, create_frame=create_numbered_frame):
        self._executable = find_server_executable("mediamtx")
        self._directory = directory
        self.create_frame = create_frame
        self.port = find_free_port()
        self.url = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{self.port}/door"
        config = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "rtspAuthMethods": ["digest"],
            "authInternalUsers": [
                {"user": "camera", "pass": "camera", "permissions": [{"action": "publish"}]},
                {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"door": {}, "moved": {"source": "redirect", "sourceRedirect": self.url}},
        }
        (directory / "mediamtx.yml").write_text(json.dumps(config))

    def start_server(self):
        self._process = subprocess.Popen(
            [self._executable, "mediamtx.yml"], cwd=self._directory, stdout=subprocess.DEVNULL
        )
        self._stop_event = threading.Event()
        first_frame_event = threading.Event()
        self._publisher_thread = threading.Thread(
            target=self._publish_frames, args=(first_frame_event,), daemon=True
        )
        self._publisher_thread.start()
        assert first_frame_event.wait(60)

    def stop_server(self):
        self._stop_event.set()
        self._process.kill()
        self._process.wait()
        self._publisher_thread.join()

    def __enter__(self):
        self.start_server()
        return self

    def __exit__(self, *_):
        self.stop_server()

    def _publish_frames(self, first_frame_event):
        url = f"rtsp://camera:camera@127.0.0.1:{self.port}/door"
        while not self._stop_event.wait(0.05):
            options = {"rtsp_transport": "tcp"}
            with suppress(av.FFmpegError), av.open(url, "w", "rtsp", options=options) as output:
                stream = output.add_stream("libx264", 20, {"tune": "zerolatency", "g": "5"})
                stream.cctx.height, stream.cctx.width = self.create_frame(0).shape[:2]
                for frame_number in count():
                    frame = av.VideoFrame.from_ndarray(self.create_frame(frame_number), "rgb24")
                    frame.pts = frame_number
                    frame.time_base = Fraction(1, 20)
                    output.mux(stream.encode(frame))
                    first_frame_event.set()
                    if self._stop_event.wait(0.05):
                        return
