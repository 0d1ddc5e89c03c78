import json
import socket
from itertools import pairwise

import pyarrow.parquet as pq
import pytest
from websockets.exceptions import ConnectionClosedOK

from tests.live.helpers import PASSWORD, receive_reply, run_server, wait_until

ALLOW_LOOPBACK = {"cameras.allow": ["127.0.0.1"]}


def add_camera(server, url, name="door"):
    return server.send_request("POST", "/v1/cameras", {"name": name, "url": url})


def test_camera_is_streamed_recorded_and_reconnected_after_restart(camera, output_uri, caplog):
    with run_server(ALLOW_LOOPBACK | {"record.out": output_uri, "record.every_s": 0.2}) as server:
        status, response_body = add_camera(server, camera.url)
        assert (status, json.loads(response_body)["url"]) == (
            201,
            f"rtsp://127.0.0.1:{camera.port}/door",
        )
        assert add_camera(server, camera.url)[0] == 409
        with server.open_socket("/v1/cameras/door/rows") as subscriber:
            rows = [receive_reply(subscriber) for _ in range(10)]
            # `score` is the frame number drawn in the image.
            for previous_row, row in pairwise(rows[1:]):
                frame_delta = row["frame"] - previous_row["frame"]
                assert row["score"] - previous_row["score"] == frame_delta > 0
                assert row["time_s"] - previous_row["time_s"] == pytest.approx(frame_delta / 20)
            camera.stop_server()
            error_message = wait_until(lambda: server.get_json("/v1/cameras/door")["error"])
            assert server.read_metric('uvos_cameras{state="reconnecting"}') == 1
            camera.start_server()
            while rows[-1]["video"] == rows[0]["video"]:
                rows.append(receive_reply(subscriber))
            assert [entry["state"] for entry in server.get_json("/v1/cameras")] == ["streaming"]
            assert server.send_request("DELETE", "/v1/cameras/door")[0] == 204
            with pytest.raises(ConnectionClosedOK):  # noqa: PT012
                while True:
                    subscriber.recv(60)
        assert server.get_json("/v1/cameras") == []
        assert server.send_request("DELETE", "/v1/cameras/door")[0] == 404
    table = pq.read_table(output_uri)
    recorded_frames = {(row["video"], row["frame"]) for row in table.to_pylist()}
    assert recorded_frames >= {(row["video"], row["frame"]) for row in rows}
    assert "Camera door" in caplog.text
    assert (
        "s3cr3t" not in f"{response_body}{error_message}{rows}{caplog.text}{table.schema.metadata}"
    )


@pytest.mark.parametrize(
    ("url_replacement", "cause"),
    [
        (("/door", "/moved"), "redirects are not followed"),
        ((PASSWORD, "s3cr3t-wrong"), "401"),
        (("/door", "/nothing?key=s3cr3t"), "400"),
    ],
)
def test_unreadable_camera_reports_cause_without_password(camera, url_replacement, cause, caplog):
    with run_server(ALLOW_LOOPBACK) as server:
        add_camera(server, camera.url.replace(*url_replacement))
        error = wait_until(lambda: server.get_json("/v1/cameras/door")["error"])
        assert cause in error
        assert not server.replicas.calls
    assert "s3cr3t" not in error + caplog.text


def test_camera_exceeding_pixel_limit_is_not_segmented(camera):
    with run_server(ALLOW_LOOPBACK | {"limits.pixels": 5000}) as server:
        add_camera(server, camera.url)
        assert "limits.pixels" in wait_until(lambda: server.get_json("/v1/cameras/door")["error"])
        assert not server.replicas.calls


def test_add_camera_rejects_disallowed_hosts_and_invalid_bodies():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        netloc = f"127.0.0.1:{listener.getsockname()[1]}"
        with run_server() as server:
            status, response_body = add_camera(server, f"rtsp://{netloc}/")
            assert status == 403
            assert "--allow-camera" in response_body
        with run_server({"cameras.allow": [netloc]}) as server:
            bodies = [
                {"name": "a", "url": "file:///tmp/s3cr3t.mp4"},
                {"name": "a", "url": f"http://user:s3cr3t@{netloc}/"},
                {"name": "../a", "url": f"rtsp://user:s3cr3t@{netloc}/"},
                {"name": "a", "url": f"rtsp://user:s3cr3t@{netloc}/", "out": "/tmp"},
                {"url": f"rtsp://user:s3cr3t@{netloc}/"},
            ]
            for body in bodies:
                status, response_body = server.send_request("POST", "/v1/cameras", body)
                assert status == 422
                assert "s3cr3t" not in response_body
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_unresponsive_camera_counts_toward_stream_limit_and_can_be_removed():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        run_server(ALLOW_LOOPBACK | {"limits.streams": 1}) as server,
    ):
        url = f"rtsp://127.0.0.1:{listener.getsockname()[1]}/"
        add_camera(server, url)
        assert add_camera(server, url, "second")[0] == 503
        with listener.accept()[0] as connection:
            assert connection.recv(1000).startswith(b"OPTIONS")
            assert server.send_request("DELETE", "/v1/cameras/door")[0] == 204
            assert connection.recv(1000) == b""
