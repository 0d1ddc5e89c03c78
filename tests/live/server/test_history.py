"""Tests of hints and replica migration, with the real model in in-process replicas."""

import asyncio
import json

import pytest

from tests.clips import find_innermost_point
from tests.live.helpers import FakeReplicaPool, create_jpeg, receive_reply, run_server, wait_until
from tests.trackers import match_ground_truth
from uvos_stream import Client, UsageError
from uvos_stream.live.server.scheduler import ReplicaLostError
from uvos_stream.live.server.segmenter import StreamSegmenter
from uvos_stream.models.file import find_model
from uvos_stream.settings import Settings


class ModelReplicaPool(FakeReplicaPool):
    def __init__(self):
        super().__init__("a")
        self.segmenter = StreamSegmenter(find_model("rgbl"), Settings())

    async def process_frame(self, replica, tracker_id, request):
        if replica not in self.names:
            raise ReplicaLostError
        return await asyncio.to_thread(self.segmenter.process_frame, tracker_id, request)


@pytest.fixture(scope="module")
def model_server():
    with run_server(replicas=ModelReplicaPool()) as server:
        yield server


def force_migration(server):
    """Rename the replica of `server`, so that its streams migrate to a new tracker."""
    server.replicas.names[:] = [server.replicas.names[0] + "'"]


def test_migration_preserves_ids_and_sets_no_cut(model_server, two_subject_scene):
    with Client(model_server.url) as client:
        rows = []
        for frame_number, image in enumerate(two_subject_scene[0][:10]):
            if frame_number in (3, 7):
                force_migration(model_server)
            rows.append(client.segment(image))
    first_matches, *later_matches = (
        match_ground_truth(*pair) for pair in zip(rows, two_subject_scene[1], strict=False)
    )
    assert sorted(first_matches.values()) == [1, 2]
    assert later_matches == [first_matches] * 9
    assert [row.cut for row in rows] == [True] + [False] * 9


def test_real_time_stream_survives_migration_and_accepts_hint(model_server, two_subject_scene):
    images, ground_truths = two_subject_scene
    with Client(model_server.url) as client:
        client.send(images[0])
        client.send(images[0])
        client.receive(60)
        client.receive(60)
        rows = []
        for frame_number, image in enumerate(images):
            if frame_number == 6:
                force_migration(model_server)
            if frame_number == 11:
                client.hint(9, frame=12, points=[find_innermost_point(ground_truths[10] == 2)])
            rows.append(client.segment(image))
    first_matches, *later_matches = (
        match_ground_truth(*pair) for pair in zip(rows, ground_truths, strict=True)
    )
    assert sorted(first_matches.values()) == [1, 2]
    assert later_matches == [first_matches] * 10 + [{9: 2}] * 5


def test_hint_on_recent_frame_applies_to_later_rows_and_survives_migration(
    model_server, two_subject_scene
):
    images, ground_truths = two_subject_scene
    with Client(model_server.url) as client:
        for image in images[:9]:
            client.segment(image)
        client.hint(5, frame=1, points=[find_innermost_point(ground_truths[1] == 2)], label="hiker")
        for frame_number in range(9, 16):
            if frame_number == 12:
                force_migration(model_server)
            row = client.segment(images[frame_number])
            assert (
                match_ground_truth(row, ground_truths[frame_number]),
                row.subjects[0].label,
            ) == (
                {5: 2},
                "hiker",
            )
        client.hint(6, label="nothing")
        with pytest.raises(UsageError, match="id 6 needs points"):
            client.segment(images[15])


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        ({"id": 1, "points": [[112, 0]]}, "outside the frame"),
        ({"id": 1, "points": [[1, 1]], "frame": 0}, "not recent"),
        ({"id": 1, "points": [[1, 1]], "frame": 9}, "not recent"),
        ({"id": 1, "mask": "/etc/passwd"}, "no `mask`"),
        ({"id": 1}, "needs points"),
    ],
)
def test_only_invalid_hint_gets_reply_and_consumes_no_frame_number(server, hint, message):
    with server.open_socket() as socket:
        for time_s in (0, 6):
            socket.send(json.dumps({"time_s": time_s}))
            socket.send(create_jpeg())
            receive_reply(socket)
        socket.send(json.dumps({"hint": {"id": 2, "points": [[5, 5]]}}))
        socket.send(json.dumps({"hint": hint}))
        reply = receive_reply(socket)
        assert (reply["hint"], message in reply["error"]) == (1, True)
        socket.send(create_jpeg())
        assert receive_reply(socket)["frame"] == 2
        (hint_request,) = wait_until(lambda: server.replicas.calls[-1][2].hints)
        assert (hint_request.hint.id, hint_request.hint.frame) == (2, 1)
