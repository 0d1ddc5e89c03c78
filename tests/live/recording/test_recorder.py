import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.live.helpers import METADATA, create_jpeg, receive_reply, run_server, wait_until
from tests.tables import read_shards
from uvos_stream.errors import UsageError, UvosError
from uvos_stream.live.recording.recorder import Recorder, validate_output_uri
from uvos_stream.masks.layout import iter_shards
from uvos_stream.masks.row import ROW_SCHEMA, MaskRow


def create_row_reply(frame, video="live://a/1"):
    empty_row = MaskRow(video, frame, 0, 0.0, 2, 2, "4", 0, None, None, 0.0, False, ())
    return empty_row.to_dict() | {"wall_time": "2030-01-01T00:00:00.000001+00:00"}


def read_frame_numbers(output_uri):
    return sorted(read_shards(output_uri)["frame"].to_pylist())


def test_recorded_rows_are_readable_while_stream_is_open(output_uri):
    with (
        run_server({"record.out": output_uri, "record.every_s": 0.1}) as server,
        server.open_socket() as socket,
    ):
        start_time = datetime.now(UTC)
        socket.send(b"no row")
        socket.send(create_jpeg())
        receive_reply(socket)
        reply = receive_reply(socket)
        wait_until(lambda: server.read_metric("uvos_rows_recorded_total"))
        table = pq.read_table(output_uri)
    assert table.schema.remove(len(ROW_SCHEMA)).equals(ROW_SCHEMA)
    assert table.schema.metadata[b"uvos.model"] == b"test-model"
    assert table.to_pylist() == [reply | {"wall_time": datetime.fromisoformat(reply["wall_time"])}]
    assert start_time <= table["wall_time"][0].as_py() <= datetime.now(UTC)


def test_close_commits_spooled_rows_to_bucket(output_uri, bucket):
    with Recorder(validate_output_uri(bucket), interval_s=3600) as recorder:
        for frame in range(6):
            recorder.add_row(create_row_reply(frame, f"live://a/{frame % 2}"), METADATA)
    assert read_frame_numbers(bucket) == list(range(6))
    assert sorted(first_frame for _, first_frame, _ in iter_shards(bucket)) == [0, 1]
    assert not [path for path in Path(output_uri).parent.rglob("*") if path.is_file()]


def test_recorder_commits_other_spool_once_and_only_after_its_process_dies(output_uri):
    program = f"""
from uvos_stream.live.recording.recorder import Recorder
recorder = Recorder({output_uri!r}, 3600)
for row in {[create_row_reply(frame) for frame in range(3)]}:
    recorder.add_row(row, {METADATA})
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.readline()
        Recorder(output_uri).close()
        assert not list(iter_shards(output_uri))
        process.kill()
    [segment] = Path(output_uri).parent.rglob("*.jsonl")
    truncated_segment = segment.read_bytes() + b'{"video": "live'
    for _ in range(2):  # Simulate a crash between committing the segment and deleting it.
        segment.write_bytes(truncated_segment)
        Recorder(output_uri).close()
        assert read_frame_numbers(output_uri) == [0, 1, 2]
        assert not segment.exists()


def test_rows_stay_spooled_while_output_is_unwritable(output_uri, caplog):
    Path(output_uri).touch()
    with pytest.raises(UsageError, match="Cannot record in"):
        validate_output_uri(output_uri)
    recorder = Recorder(output_uri, interval_s=0.05)
    recorder.add_row(create_row_reply(0), METADATA)
    wait_until(lambda: "Cannot write the rows spooled in" in caplog.text)
    Path(output_uri).unlink()
    wait_until(lambda: list(iter_shards(output_uri)))
    assert read_frame_numbers(output_uri) == [0]

    shutil.rmtree(output_uri)
    Path(output_uri).touch()
    recorder.add_row(create_row_reply(1), METADATA)
    with pytest.raises(UvosError, match="They remain in"):
        recorder.close()
    Path(output_uri).unlink()
    Recorder(output_uri).close()
    assert read_frame_numbers(output_uri)[-1] == 1
