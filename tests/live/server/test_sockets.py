import json
import struct
import time

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.clips import create_numbered_frame
from tests.live.helpers import create_jpeg, encode_image, receive_reply, run_server, wait_until
from uvos_stream.masks.row import ROW_SCHEMA


def receive_close_status(socket):
    with pytest.raises(ConnectionClosed) as exc_info:
        socket.recv(60)
    return exc_info.value.rcvd.code, exc_info.value.rcvd.reason


def test_each_frame_gets_one_row_and_each_connection_one_video(server):
    videos = set()
    for _ in range(2):
        with server.open_socket("/v1/stream?name=door") as socket:
            for frame_number, image_format in enumerate(["JPEG", "PNG", "JPEG"]):
                socket.send(
                    encode_image(
                        create_numbered_frame(frame_number + 5),
                        image_format,
                        progressive=frame_number == 2,
                    )
                )
                row = receive_reply(socket)
                assert set(row) == {*ROW_SCHEMA.names, "wall_time"}
                assert (row["frame"], row["score"]) == (frame_number, frame_number + 5)
                videos.add(row["video"])
    assert len(videos) == 2
    assert all(video.startswith("live://door/20") for video in videos)
    wait_until(lambda: server.read_metric("uvos_streams") == 0)
    assert server.read_metric('uvos_frames_total{outcome="served"}') == 6
    assert server.read_metric("uvos_delay_seconds_count") == 6


def test_overloaded_stream_serves_newest_frame_and_replies_in_order(server):
    server.replicas.unblocked.clear()
    with server.open_socket() as socket:
        socket.send(create_jpeg(0))
        wait_until(lambda: server.replicas.calls)
        for frame_number in range(1, 40):
            socket.send(create_jpeg(frame_number))
        socket.send(b"an invalid frame must not evict a valid frame")
        wait_until(lambda: server.read_metric('uvos_frames_total{outcome="error"}'))
        server.replicas.unblocked.set()
        replies = [receive_reply(socket) for _ in range(41)]
    assert replies[1:39] == [
        {"frame": frame_number, "dropped": True} for frame_number in range(1, 39)
    ]
    assert (replies[0]["score"], replies[39]["score"], replies[39]["frame"]) == (0, 39, 39)
    assert set(replies[40]) == {"frame", "error"}


def create_oversized_header(image_format, width, height):
    """Return a small `image_format` file whose header declares `width` and `height`."""
    data = encode_image(create_numbered_frame(0), image_format)
    if image_format == "PNG":
        return data[:16] + struct.pack(">II", width, height) + data[24:]
    offset = data.index(b"\xff\xc0") + 5
    return data[:offset] + struct.pack(">HH", height, width) + data[offset + 4 :]


def test_invalid_frame_gets_error_reply_and_stream_continues():
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    header_errors = [
        (b"", "not a JPEG or PNG"),
        (b"\xff\xd8\xff", "not a JPEG or PNG"),
        (encode_image(create_numbered_frame(0), "GIF"), "not a JPEG or PNG"),
        ("hello", "binary message"),
        ('{"time_s": NaN}', "binary message"),
        (encode_image(noise, "PNG"), "limits.message_bytes"),
        (create_oversized_header("PNG", 50_000, 50_000), "50000x50000"),
        (create_oversized_header("JPEG", 4000, 3000), "4000x3000"),
        (create_oversized_header("PNG", 9000, 1), "8192"),
        (
            encode_image(create_numbered_frame(0), "PNG")[:33]
            + create_oversized_header("PNG", 5000, 5000)[8:],
            "5000x5000",
        ),
        (encode_image(create_numbered_frame(0), progressive=True) + b"\xff\xda" * 100, "scans"),
    ]
    truncated_jpeg_error = (create_jpeg()[:-400], "not a complete")
    with run_server({"limits.message_bytes": 100_000}) as server, server.open_socket() as socket:
        for frame_number, (message, cause) in enumerate([*header_errors, truncated_jpeg_error]):
            assert not server.replicas.calls
            socket.send(message)
            reply = receive_reply(socket)
            assert reply["frame"] == frame_number
            assert cause in reply["error"]
        socket.send(create_jpeg(7))
        assert receive_reply(socket)["score"] == 7


def test_text_message_sets_next_frame_timestamp(server):
    with server.open_socket() as socket:
        for time_s in (100, 100.25, 103):
            socket.send(json.dumps({"time_s": time_s}))
            socket.send(create_jpeg())
            assert receive_reply(socket)["time_s"] == time_s - 100


def test_stream_limit_rejects_connection_until_another_closes():
    with run_server({"limits.streams": 1}) as server:
        with server.open_socket() as first_socket:
            first_socket.send(create_jpeg())
            receive_reply(first_socket)
            with server.open_socket() as second_socket:
                code, reason = receive_close_status(second_socket)
            assert code == 1013
            assert "limits.streams" in reason
            first_socket.send(create_jpeg(3))
            assert receive_reply(first_socket)["score"] == 3
        wait_until(lambda: server.read_metric("uvos_streams") == 0)
        with server.open_socket() as third_socket:
            third_socket.send(create_jpeg(4))
            assert receive_reply(third_socket)["score"] == 4


def test_idle_timeout_applies_only_without_pending_frames():
    with run_server({"limits.idle_s": 0.5}) as server:
        server.replicas.unblocked.clear()
        with server.open_socket() as socket:
            socket.send(create_jpeg(1))
            time.sleep(0.8)
            server.replicas.unblocked.set()
            assert receive_reply(socket)["score"] == 1
            assert "limits.idle_s" in receive_close_status(socket)[1]


@pytest.mark.parametrize("name", ["", "../up", "a%0Ab", "x" * 65])
def test_invalid_stream_name_closes_socket_with_1008(server, name):
    with server.open_socket(f"/v1/stream?name={name}") as socket:
        assert receive_close_status(socket)[0] == 1008


def test_health_check_reflects_replica_loss_while_socket_stays_open(server):
    with server.open_socket() as socket:
        server.replicas.unblocked.clear()
        socket.send(create_jpeg())
        wait_until(lambda: server.replicas.calls)
        server.replicas.names.clear()
        assert receive_reply(socket) == {"frame": 0, "dropped": True}
        assert server.send_request("GET", "/healthz")[0] == 503
        socket.send(create_jpeg(9))
        server.replicas.unblocked.set()
        server.replicas.names.append("successor")
        assert receive_reply(socket)["score"] == 9
        assert server.is_healthy()


def test_openapi_lists_routes_and_docs_pages_are_disabled(server):
    assert {"/v1/cameras", "/healthz", "/metrics"} <= set(server.get_json("/openapi.json")["paths"])
    assert [server.send_request("GET", path)[0] for path in ("/docs", "/redoc")] == [404, 404]


@pytest.mark.parametrize("can_skip_inference", [True, False])
def test_stream_becomes_real_time_after_pipelined_frame(can_skip_inference):
    settings = {"limits.spare_looks": can_skip_inference, "limits.backlog_s": 60}
    with run_server(settings) as server, server.open_socket() as socket:
        for _ in range(2):
            socket.send(create_jpeg())
            receive_reply(socket)
        server.replicas.unblocked.clear()
        socket.send(create_jpeg())
        wait_until(lambda: len(server.replicas.calls) == 3)
        socket.send(create_jpeg())
        # The error reply to this invalid hint confirms that the preceding frame has arrived.
        socket.send(json.dumps({"hint": {"id": 0}}))
        assert "hint" in receive_reply(socket)
        server.replicas.unblocked.set()
        receive_reply(socket)
        receive_reply(socket)
    assert [call[2].is_real_time for call in server.replicas.calls] == [False] * 3 + [
        can_skip_inference
    ]
