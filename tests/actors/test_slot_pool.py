"""Tests of the slot pool's memory limits, on simulated clusters too large to start for real."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from uvos_stream.actors import slot_pool, worker_slots
from uvos_stream.actors.calls import ActorClient
from uvos_stream.actors.node_memory import NodeMemory
from uvos_stream.actors.nodes import NodeReport
from uvos_stream.actors.placement import Placement
from uvos_stream.errors import InputError
from uvos_stream.job.memory_estimate import VideoShape
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import find_model

MODEL = find_model("rgbl")
SMALL_SHAPE = VideoShape(360, 640, 24, 100)
FULL_HD_SHAPE = VideoShape(1080, 1920, 30, 3520)
SHAPES = [
    SMALL_SHAPE,
    VideoShape(720, 1280, 60, 2000),
    FULL_HD_SHAPE,
    VideoShape(2160, 3840, 24, 500),
]


class FakeActor:
    def __init__(self, cluster, node_id):
        async def load_stage(*_):
            return node_id

        async def inspect_node(*_):
            return NodeReport(node_id, None, None)

        self.node_id = node_id
        self.retained_bytes = Counter()  # By slot index. It models an allocator that never frees.
        self.load_stage = SimpleNamespace(remote=load_stage)
        self.inspect_node = SimpleNamespace(remote=inspect_node)
        self.discard_span = SimpleNamespace(remote=lambda index: self.retained_bytes.pop(index, 0))
        cluster.created_count += 1


class FakeCluster:
    """A simulated Ray cluster that places groups on its nodes in order.

    `nodes` maps each node's name to its CPU or GPU count and its memory in GB.
    """

    def __init__(self, monkeypatch, nodes, device):
        self.memory = {
            name: NodeMemory.from_limit(memory_gb * 1e9) for name, (_, memory_gb) in nodes.items()
        }
        self.free_resources = Counter({name: count for name, (count, _) in nodes.items()})
        self.resource_count = self.free_resources.total()
        self.device = device
        self.actors = {}
        self.created_count = 0
        self.running_counts = Counter()
        self.peak_running_counts = Counter()
        util = SimpleNamespace(
            placement_group=self.reserve_group,
            placement_group_table=lambda group: {"bundles_to_node_id": {0: group.node_id}},
            remove_placement_group=self.release_group,
        )
        fake_ray = SimpleNamespace(util=util, kill=self.actors.pop)
        for module in (worker_slots, slot_pool):
            monkeypatch.setattr(module, "ray", fake_ray)
        monkeypatch.setattr(
            worker_slots.WorkerGroup, "_create_actor", lambda *args, **_: self.create_actor(*args)
        )
        monkeypatch.setattr(slot_pool, "put_object", lambda value: value)
        monkeypatch.setattr(slot_pool, "get_declared_memory", lambda _: self.memory)
        monkeypatch.setattr(
            slot_pool, "fetch_node_memory", lambda name: asyncio.sleep(0, self.memory[name])
        )
        self.time_s = 0
        monkeypatch.setattr(slot_pool, "time", SimpleNamespace(monotonic=lambda: self.time_s))

    def reserve_group(self, _):
        node_id = next(iter(+self.free_resources))
        self.free_resources[node_id] -= 1
        return SimpleNamespace(node_id=node_id, ready=lambda: asyncio.sleep(0))

    def release_group(self, group):
        self.free_resources[group.node_id] += 1
        for actor in [actor for actor in self.actors if actor.group is group]:
            del self.actors[actor]

    def create_actor(self, group, actor_class, _):
        actor = FakeActor(self, group.placement_group.node_id)
        actor.group = group.placement_group
        estimator = self.pool.estimator
        is_model = actor_class is worker_slots.ModelActor
        self.actors[actor] = estimator.model_bytes if is_model else estimator.slot_bytes / 2
        self.check_memory(actor.node_id)
        return ActorClient(actor)

    def check_memory(self, node_id):
        usage_bytes = sum(
            idle_bytes + actor.retained_bytes.total()
            for actor, idle_bytes in self.actors.items()
            if actor.node_id == node_id
        )
        assert usage_bytes <= self.memory[node_id].available_bytes

    @asynccontextmanager
    async def start_pool(self, group_count=None):
        is_gpu = self.device == "cuda"
        bundle = {"GPU": 1, "CPU": 2} if is_gpu else {"CPU": 1}
        model_count = 2 if is_gpu else 1
        slot_count = 16 if is_gpu else 1
        placement = Placement(bundle, self.device, model_count, slot_count, float("inf"), None, [])
        settings = JobSettings.from_options(None, {}, preset="best")
        self.open_shapes = []

        async def run_scaling_loop():
            while True:
                sizes = set(map(self.pool.estimator.estimate_span_bytes, set(self.open_shapes)))
                self.pool.scale_groups(
                    group_count or self.resource_count, self.resource_count, sizes
                )
                self.time_s += 1
                assert self.time_s < 2000, "a request is never served"
                await yield_to_event_loop(10)

        async with asyncio.TaskGroup() as tasks:
            self.pool = slot_pool.SlotPool(MODEL, settings, placement, tasks)
            tasks.create_task(run_scaling_loop())
            yield
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    async def segment_video(self, shape, span_count, iteration_count=100):
        async with self.pool.acquire_slot():
            pass
        self.open_shapes.append(shape)
        try:
            await asyncio.gather(
                *(self.run_span(shape, iteration_count) for _ in range(span_count))
            )
        finally:
            self.open_shapes.remove(shape)

    async def run_span(self, shape, iteration_count):
        async with self.pool.acquire_slot(shape) as slot:
            retained_bytes = slot.model.handle.retained_bytes
            span_bytes = self.pool.estimator.estimate_span_bytes(shape)
            retained_bytes[slot.index] = max(retained_bytes[slot.index], span_bytes)
            self.check_memory(slot.node_id)
            self.running_counts[slot.node_id] += 1
            self.peak_running_counts |= self.running_counts
            await yield_to_event_loop(iteration_count)
            self.running_counts[slot.node_id] -= 1


async def yield_to_event_loop(iteration_count):
    for _ in range(iteration_count):
        await asyncio.sleep(0)


def segment_sequentially(cluster, shapes, span_count=40, group_count=None):
    """Return, for each of `shapes`, the peak number of concurrent spans on each node."""

    async def run_scenario():
        peaks = []
        async with cluster.start_pool(group_count):
            for shape in shapes:
                cluster.peak_running_counts.clear()
                await cluster.segment_video(shape, span_count)
                peaks.append(dict(cluster.peak_running_counts))
        return peaks

    return asyncio.run(run_scenario())


@pytest.mark.parametrize(
    ("device", "nodes", "expected"),
    [
        ("cpu", {"a": (16, 64)}, {"a": 16}),
        ("cpu", {"a": (16, 14.5)}, {"a": 4}),
        ("cpu", {"tiny": (4, 2), "a": (8, 7.5), "b": (4, 64)}, {"a": 2, "b": 4}),
        ("cuda", {"a": (1, 64)}, {"a": 16}),
        ("cuda", {"a": (1, 15)}, {"a": 3}),
    ],
)
def test_each_node_runs_as_many_1080p_spans_as_fit_in_memory(monkeypatch, device, nodes, expected):
    assert segment_sequentially(FakeCluster(monkeypatch, nodes, device), [FULL_HD_SHAPE]) == [
        expected
    ]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_concurrency_drops_for_large_video_and_recovers_afterwards(monkeypatch, device):
    cluster = FakeCluster(monkeypatch, {"a": (16 if device == "cpu" else 1, 16.5)}, device)
    initial_peaks, large_video_peaks, final_peaks = segment_sequentially(
        cluster, [SMALL_SHAPE, FULL_HD_SHAPE, SMALL_SHAPE], span_count=60
    )
    assert large_video_peaks["a"] <= 4
    assert initial_peaks == final_peaks == {"a": 16}


def test_actors_are_not_restarted_when_memory_is_sufficient(monkeypatch):
    cluster = FakeCluster(monkeypatch, {"a": (4, 64)}, "cpu")
    assert segment_sequentially(cluster, [*SHAPES, SMALL_SHAPE], span_count=8) == [{"a": 4}] * 5
    assert cluster.created_count == 3 * 4


def test_single_group_job_moves_to_node_with_enough_memory(monkeypatch):
    cluster = FakeCluster(monkeypatch, {"small": (4, 2), "large": (4, 8)}, "cpu")
    peaks = segment_sequentially(cluster, [SMALL_SHAPE, FULL_HD_SHAPE], span_count=1, group_count=1)
    assert peaks == [{"small": 1}, {"large": 1}]


def test_oversized_video_fails_without_affecting_other_videos(monkeypatch):
    cluster = FakeCluster(monkeypatch, {"a": (2, 2), "b": (2, 1)}, "cpu")

    async def run_scenario():
        async with cluster.start_pool():
            with pytest.raises(
                InputError, match=r"largest CPU node has 2\.00 GB.*decode\.side=540"
            ):
                await cluster.segment_video(FULL_HD_SHAPE, 1)
            await cluster.segment_video(SMALL_SHAPE, 4)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("seed", range(20))
def test_mixed_videos_finish_without_exceeding_node_memory(monkeypatch, seed):
    rng = random.Random(seed)
    device = rng.choice(["cpu", "cuda"])
    max_count = 12 if device == "cpu" else 2
    nodes = {name: (rng.randint(1, max_count), rng.uniform(0.3, 20)) for name in "ab"}
    nodes["large"] = rng.randint(1, max_count), rng.uniform(7, 20)
    cluster = FakeCluster(monkeypatch, nodes, device)

    async def segment_videos():
        for _ in range(3):
            await cluster.segment_video(rng.choice(SHAPES), rng.randint(1, 4), rng.randint(1, 200))

    async def run_scenario():
        async with cluster.start_pool(rng.randint(1, cluster.resource_count)):
            await asyncio.gather(*(segment_videos() for _ in range(4)))

    asyncio.run(run_scenario())
