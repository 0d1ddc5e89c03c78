from dataclasses import replace

import numpy as np

from tests.clips import read_frame_number
from tests.live.helpers import FakeReplicaPool, create_jpeg, receive_reply, run_server, wait_until
from tests.tables import create_mask_row
from uvos_stream import Client
from uvos_stream.live.request import FrameResponse
from uvos_stream.live.server import history
from uvos_stream.masks.reader import MaskTable
from uvos_stream.video.image import decode_image

CUT_BIT = 128


class BitmaskReplicaPool(FakeReplicaPool):
    """A pool in which each set bit of the frame number is a subject with key `10 * (bit + 1)`."""

    async def process_frame(self, replica, tracker_id, request):
        await super().process_frame(replica, tracker_id, request)
        frame_number = read_frame_number(decode_image(request.frame.image, "frame").pixels)
        keys = np.array([[10 * (bit + 1) * (frame_number >> bit & 1) for bit in range(7)]])
        row = create_mask_row(request.video, request.frame.frame, keys)
        return FrameResponse(replace(row, cut=frame_number >= CUT_BIT))


def request_subjects(socket, frame_number):
    """Send the frame `frame_number`, and return `(id, bbox.x)` for each subject in the reply."""
    socket.send(create_jpeg(frame_number))
    return [(subject["id"], subject["bbox"]["x"]) for subject in receive_reply(socket)["subjects"]]


def test_ids_start_at_one_are_unique_across_cuts_and_survive_migration(output_uri):
    with (
        run_server({"record.out": output_uri}, BitmaskReplicaPool("a")) as server,
        server.open_socket() as socket,
    ):
        assert request_subjects(socket, 0b100) == [(1, 2)]
        assert request_subjects(socket, 0) == []
        assert request_subjects(socket, 0b101) == [(1, 2), (2, 0)]
        assert request_subjects(socket, CUT_BIT | 0b001) == [(3, 0)]
        server.replicas.names[:] = ["b", "c"]
        wait_until(lambda: server.read_metric("uvos_replicas") == 2)
        assert request_subjects(socket, 0b001) == [(3, 0)]
        with server.open_socket() as second_socket:
            assert request_subjects(second_socket, 0b010) == [(1, 1)]
    result = MaskTable(output_uri).query(
        "SELECT list(id ORDER BY id) AS subject_ids FROM subjects GROUP BY video"
    )
    assert sorted(result["subject_ids"].to_pylist()) == [[1], [1, 2, 3]]


def test_id_map_evicts_least_recently_seen_subjects(monkeypatch):
    monkeypatch.setattr(history, "MAX_RETAINED_IDS", 2)
    with run_server(replicas=BitmaskReplicaPool()) as server, server.open_socket() as socket:
        for frame_number in (0b011, 0b001, 0b100):
            request_subjects(socket, frame_number)
        assert request_subjects(socket, 0b111) == [(1, 0), (3, 2), (4, 1)]


class TruncatingReplicaPool(FakeReplicaPool):
    """A pool that marks each frame with an odd number as exceeding the subject limit."""

    async def process_frame(self, replica, tracker_id, request):
        response = await super().process_frame(replica, tracker_id, request)
        return replace(response, is_truncated=response.row.score % 2 == 1)


def test_truncated_row_is_flagged_counted_and_recorded(output_uri):
    with (
        run_server({"record.out": output_uri}, TruncatingReplicaPool()) as server,
        server.open_socket() as socket,
    ):
        for frame_number, expected_flag in ((1, True), (2, None)):
            socket.send(create_jpeg(frame_number))
            assert receive_reply(socket).get("left_out") is expected_flag
        assert server.read_metric("uvos_rows_left_out_total") == 1
        with Client(server.url) as client:
            for frame_number, expected_flag in ((2, False), (1, True)):
                client.segment(create_jpeg(frame_number))
                assert client.left_out is expected_flag
    assert MaskTable(output_uri).query("FROM masks").num_rows == 4
