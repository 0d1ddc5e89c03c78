import asyncio
from collections import Counter

import pytest

from tests.live.helpers import FakeReplicaPool, create_jpeg
from uvos_stream.live.limits import LimitSettings
from uvos_stream.live.metrics import LiveMetrics
from uvos_stream.live.server import scheduler
from uvos_stream.live.server.stream import Stream

FRAME = create_jpeg()


@pytest.fixture(autouse=True)
def _zero_poll_interval(monkeypatch):
    monkeypatch.setattr(scheduler, "POLL_INTERVAL_S", 0)


class LoadGenerator:
    """Streams that share one pool. Each submits its burst size of frames per event loop cycle."""

    def __init__(self, replicas, burst_sizes):
        self.replicas = replicas
        self.burst_sizes = burst_sizes
        stream_scheduler = scheduler.StreamScheduler(replicas)
        self.streams = [
            Stream(
                "s", stream_scheduler, LiveMetrics(), LimitSettings(backlog_s=0), lambda reply: None
            )
            for _ in burst_sizes
        ]
        self.tasks = [asyncio.create_task(stream.serve_frames()) for stream in self.streams]
        self.watch_task = asyncio.create_task(stream_scheduler.watch_replicas())

    async def submit_frames(self, call_count):
        """Submit frames until the pool has received `call_count` calls, and return the calls."""
        self.replicas.calls.clear()
        while len(self.replicas.calls) < call_count:
            for stream, burst_size in zip(self.streams, self.burst_sizes, strict=True):
                # With a burst size of 0, the stream waits for each reply.
                for _ in range(burst_size or stream.get_idle_time_s() > 0):
                    stream.submit_frame(FRAME)
            await asyncio.sleep(0)
        return self.replicas.calls


def test_streams_get_equal_throughput_regardless_of_send_rate():
    async def run_scenario():
        return await LoadGenerator(FakeReplicaPool(), [1, 1, 3, 20]).submit_frames(80)

    frame_counts = Counter(request.video for _, _, request in asyncio.run(run_scenario()))
    assert len(frame_counts) == 4
    assert max(frame_counts.values()) - min(frame_counts.values()) <= 1


def test_overloaded_streams_rebalance_to_new_replica_once():
    async def run_scenario():
        load_generator = LoadGenerator(FakeReplicaPool("a"), [1] * 8)
        await load_generator.submit_frames(20)
        load_generator.replicas.names.append("b")
        await load_generator.submit_frames(40)
        return await load_generator.submit_frames(40)

    assignments = {
        (replica, tracker_id, request.video)
        for replica, tracker_id, request in asyncio.run(run_scenario())
    }
    assert Counter(replica for replica, _, _ in assignments) == {"a": 4, "b": 4}


def test_stream_without_drops_keeps_its_tracker_until_closed():
    async def run_scenario():
        load_generator = LoadGenerator(FakeReplicaPool("a"), [0, 0, 0])
        initial_assignments = {call[:2] for call in await load_generator.submit_frames(10)}
        load_generator.replicas.names.append("b")
        assert {call[:2] for call in await load_generator.submit_frames(20)} == initial_assignments
        assert len(load_generator.replicas.tracker_ids) == 3
        load_generator.tasks[0].cancel()
        await asyncio.sleep(0.01)
        assert len(load_generator.replicas.tracker_ids) == 2

    asyncio.run(run_scenario())


def test_replica_with_multiple_slots_processes_streams_concurrently():
    async def run_scenario():
        replicas = FakeReplicaPool(slot_count=3)
        replicas.unblocked.clear()
        await LoadGenerator(replicas, [5] * 4).submit_frames(3)
        await asyncio.sleep(0.01)
        return [request.video for _, _, request in replicas.calls]

    videos = asyncio.run(run_scenario())
    assert len(videos) == len(set(videos)) == 3
