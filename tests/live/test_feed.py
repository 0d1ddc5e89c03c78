import json
import subprocess
import sys
from contextlib import closing
from itertools import islice

import pyarrow.parquet as pq
import pytest

from tests.clips import create_numbered_frame, iter_numbered_frames, write_video
from tests.live.helpers import PASSWORD, run_server
from tests.servers import find_free_port
from uvos_stream.errors import InputError, UsageError
from uvos_stream.live.client.connection import Client, ConnectionLost
from uvos_stream.live.feed import stream
from uvos_stream.web.guard import Token

TIMES_MS = [40 * frame + 500 * (frame > 5) for frame in range(12)]
EXPECTED_FRAMES_AND_TIMES = [
    (frame, pytest.approx(time_ms / 1000)) for frame, time_ms in enumerate(TIMES_MS)
]


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "my clip.mkv", iter_numbered_frames(12), times_ms=TIMES_MS)


def test_stream_command_prints_and_records_every_frame(server, clip, output_uri):
    command = [sys.executable, "-m", "uvos_stream", "stream", clip, "--server", server.url]
    result = subprocess.run(
        [*command, "--out", output_uri], capture_output=True, text=True, check=True
    )
    printed_rows = [json.loads(line) for line in result.stdout.splitlines()]
    table = pq.read_table(output_uri)
    assert [row["score"] for row in printed_rows] == table["score"].to_pylist() == list(range(12))
    assert table["time_s"].to_pylist()[5:7] == pytest.approx([0.2, 0.74])
    assert table.schema.metadata[b"uvos.model"] == b"test-model"
    assert printed_rows[0]["video"].startswith("live://my_clip/")


def test_file_stream_resumes_as_new_video_after_server_restart(clip):
    port = find_free_port()
    replies = stream(clip, f"127.0.0.1:{port}")
    with run_server(port=port):
        rows = list(islice(replies, 4))
    with run_server(port=port):
        rows += replies
    assert [row["score"] for row in rows] == list(range(12))
    assert len({row["video"] for row in rows}) == 2
    assert [(row["frame"], row["time_s"]) for row in rows] == EXPECTED_FRAMES_AND_TIMES


def replace_replica(server):
    """Replace the replica of `server`, so that the next frame raises `ReplicaLostError`."""
    server.replicas.names = [f"{server.replicas.names[0]}+"]


def test_file_stream_preserves_frame_numbers_and_times_after_replica_failure(clip, output_uri):
    with run_server({"record.out": output_uri}) as server:
        rows = []
        for row in stream(clip, server.url):
            rows.append(row)
            if row["frame"] in (2, 5):
                replace_replica(server)
        assert server.read_metric('uvos_frames_total{outcome="dropped"}')
    for actual_rows in (rows, pq.read_table(output_uri).to_pylist()):
        assert [(row["frame"], row["time_s"]) for row in actual_rows] == EXPECTED_FRAMES_AND_TIMES
        assert [row["score"] for row in actual_rows] == list(range(12))


def test_client_resends_dropped_frame_with_same_number(server):
    with Client(server.url) as client:
        rows = [client.segment(create_numbered_frame(0), time_s=100)]
        replace_replica(server)
        rows += [
            client.segment(create_numbered_frame(frame), time_s=100 + frame) for frame in (1, 2)
        ]
        client.send(create_numbered_frame(1), frame=1)
        assert "must be 3 or more" in client.receive()["error"]
    assert [(row.frame, row.time_s) for row in rows] == [(0, 0), (1, 1), (2, 2)]


def test_unclosed_stream_commits_rows_at_interpreter_exit(server, clip, output_uri):
    code = "import sys; from uvos_stream.live.feed import stream\n"
    code += "replies = stream(*sys.argv[1:3], out=sys.argv[3]); next(replies)"
    command = [sys.executable, "-c", code, clip, server.url, output_uri]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr, pq.read_table(output_uri).num_rows) == (0, "", 1)


def test_rows_are_not_duplicated_when_client_and_server_record_to_same_table(clip, output_uri):
    with run_server({"record.out": output_uri, "record.every_s": 0.01}) as server:
        list(stream(clip, server.url, out=output_uri))
    assert sorted(pq.read_table(output_uri)["frame"].to_pylist()) == list(range(12))


def test_camera_stream_reconnects_after_camera_restart(server, camera, caplog):
    with closing(stream(camera.url, server.url)) as replies:
        rows = (reply for reply in replies if "video" in reply)
        row_before_restart = next(rows)
        camera.stop_server()
        camera.create_frame = lambda frame_number: create_numbered_frame(200, scene_seed=1)
        camera.start_server()
        row_after_restart = next(row for row in islice(rows, 150) if row["score"] == 200)
    assert "Reconnecting" in caplog.text
    assert row_after_restart["time_s"] > row_before_restart["time_s"]
    assert PASSWORD not in caplog.text + row_after_restart["video"]


def test_client_accepts_arrays_and_raises_descriptive_errors():
    with run_server(token=Token("key", is_always_required=True)) as server:
        with pytest.raises(UsageError, match="UVOS_TOKEN"):
            Client(server.url)
        with Client(server.url, token="key") as client:
            with pytest.raises(InputError, match="not a JPEG"):
                client.segment(b"text")
            with pytest.raises(InputError, match="too large"):
                client.send(bytes(17 * 2**20))
            row = client.segment(create_numbered_frame(9))
            assert (row.score, row.mask().shape) == (9, (64, 112))
    with pytest.raises(ConnectionLost, match="Is `uvos serve` running"):
        Client(server.url)


@pytest.mark.parametrize(("source", "cause"), [("99", "webcam 99"), ("absent.mp4", "absent.mp4")])
def test_unreadable_source_error_names_source(server, source, cause):
    with pytest.raises(InputError, match=cause):
        list(stream(source, server.url))
