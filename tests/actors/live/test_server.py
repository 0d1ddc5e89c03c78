"""Tests of `uvos serve` in a subprocess. They share one server, which the last test stops."""

import re
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psutil
import pyarrow.parquet as pq
import pytest
from websockets.exceptions import ConnectionClosedOK

from tests.clips import read_sample_frames
from tests.live.helpers import (
    Endpoint,
    RtspCamera,
    assert_only_stalled_client_is_disconnected,
    encode_image,
    receive_reply,
    wait_until,
)
from tests.servers import find_free_port
from uvos_stream.live.client.connection import Client
from uvos_stream.live.feed import stream
from uvos_stream.structures import compute_iou

UVOS_COMMAND = [sys.executable, "-m", "uvos_stream"]
FRAMES = [encode_image(pixels) for pixels in read_sample_frames(8)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    server = Endpoint(find_free_port())
    server.output_directory = directory / "masks"
    server.log_path = directory / "log"
    options = f"--port {server.port} --preset fast --out masks --allow-camera 127.0.0.1"
    options += " --set record.every_s=3 --set replicas.max=2 --set limits.idle_s=600"
    with server.log_path.open("w") as log_file:
        server.process = subprocess.Popen(
            [*UVOS_COMMAND, "serve", *options.split()],
            cwd=directory,
            stdout=log_file,
            stderr=log_file,
        )
    try:
        wait_until(
            lambda: server.process.poll() or "Serving on" in server.log_path.read_text(), 600
        )
        assert server.is_healthy(), server.log_path.read_text()
        yield server
    finally:
        server.process.terminate()
        server.process.wait(120)


def list_server_processes(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def kill_replicas(server, deployment):
    kill_count = 0
    for process in list_server_processes(server):
        with suppress(psutil.NoSuchProcess):
            if re.match(f"ray::ServeReplica:uvos:{deployment}", " ".join(process.cmdline())):
                process.kill()
                kill_count += 1
    assert kill_count


def read_recorded_keys(server):
    keys = [
        (row["video"], row["frame"]) for row in pq.read_table(server.output_directory).to_pylist()
    ]
    assert len(set(keys)) == len(keys)
    return set(keys)


def test_server_runs_at_normal_priority_on_loopback_and_rejects_port_conflict(server):
    for process in list_server_processes(server):
        with suppress(psutil.NoSuchProcess):
            assert process.nice() == psutil.Process().nice(), process
            for connection in process.net_connections():
                assert connection.laddr.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), process
    result = subprocess.run(
        [*UVOS_COMMAND, "serve", "--port", str(server.port)], capture_output=True
    )
    assert result.returncode == 2
    assert b"Choose another --host or --port" in result.stderr
    assert server.send_request("GET", "/", headers={"Origin": "http://other.test"})[0] == 403


def test_replicas_scale_with_streams_and_streams_are_isolated(server):
    with Client(server.url) as client:
        expected_rows = [
            client.segment(frame, time_s=index / 24) for index, frame in enumerate(FRAMES)
        ]
    assert all(row.area for row in expected_rows)
    assert [row.cut for row in expected_rows] == [True] + [False] * 7
    with ExitStack() as stack:
        client = stack.enter_context(Client(server.url))
        noisy_client = stack.enter_context(Client(server.url))
        for index, frame in enumerate(FRAMES):
            noisy_client.send(FRAMES[-index] if index % 3 else frame[:2000])
            assert client.segment(frame, time_s=index / 24).rle == expected_rows[index].rle
        wait_until(lambda: server.read_metric("uvos_replicas") == 2, 180)
        assert client.segment(FRAMES[-1]).area


def test_websocket_survives_model_replica_crash(server):
    with Client(server.url) as client:
        row_before = client.segment(FRAMES[0])
        kill_replicas(server, "model")
        row_after = client.segment(FRAMES[0])
    assert (row_after.video, row_after.cut) == (row_before.video, False)
    assert [subject.id for subject in row_after.subjects] == [
        subject.id for subject in row_before.subjects
    ]
    assert compute_iou(row_after.mask(), row_before.mask()) > 0.9


def test_server_disconnects_only_stalled_client(server):
    assert_only_stalled_client_is_disconnected(server, FRAMES[0])
    assert "GeneratorExit" not in server.log_path.read_text()


def test_clients_cameras_and_rows_survive_gateway_crash(server, tmp_path):
    with RtspCamera(tmp_path) as camera:
        assert (
            server.send_request("POST", "/v1/cameras", {"name": "door", "url": camera.url})[0]
            == 201
        )
        with closing(stream(camera.url, server.url)) as replies:
            rows = (reply for reply in replies if "video" in reply)
            received_rows = [next(rows)]
            wait_until(lambda: server.read_metric("uvos_rows_recorded_total"))
            committed_files = {
                path: path.read_bytes() for path in server.output_directory.rglob("*.parquet")
            }
            with Client(server.url) as client:
                uncommitted_row = client.segment(FRAMES[0])
                kill_replicas(server, "gateway")
            while received_rows[-1]["video"] == received_rows[0]["video"]:
                received_rows.append(next(rows))
        with server.open_socket("/v1/cameras/door/rows") as subscriber:
            received_rows.append(receive_reply(subscriber))
        assert server.send_request("DELETE", "/v1/cameras/door")[0] == 204
    expected_keys = {
        (uncommitted_row.video, uncommitted_row.frame),
        *((row["video"], row["frame"]) for row in received_rows),
    }
    wait_until(lambda: read_recorded_keys(server) >= expected_keys)
    assert all(path.read_bytes() == data for path, data in committed_files.items())


def test_sigterm_flushes_recorded_rows_and_stops_all_processes(server):
    processes = list_server_processes(server)
    startup_log = server.log_path.read_text()
    with server.open_socket() as client:
        client.send(FRAMES[0])
        row = receive_reply(client)
        server.process.terminate()
        with pytest.raises(ConnectionClosedOK, match="stopping"):
            client.recv(60)
    assert server.process.wait(120) == 0
    assert (row["video"], 0) in read_recorded_keys(server)
    wait_until(lambda: not any(map(is_alive, processes)))
    assert not re.search("s3cr3t|SIGTERM received", server.log_path.read_text())
    assert not re.search(
        "SIGTERM|Traceback|ray.kill", server.log_path.read_text().removeprefix(startup_log)
    )


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
