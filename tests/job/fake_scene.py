"""A seeded synthetic scene, an oracle tracker for it, and fake slots with random interleaving."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import numpy as np

from tests.job.fake_job import claim_output, index_source, plan_assembler, to_record_batch
from uvos_stream.job.active_video import ActiveVideo
from uvos_stream.job.retries import WorkerError
from uvos_stream.job.span import SpanRows
from uvos_stream.looks.seam import Seam, Survey
from uvos_stream.masks.row import BoxXYWH, MaskRow, Subject

BLOCK_FRAMES = 5
LEAD_IN_FRAMES = 4


@dataclass(frozen=True)
class SceneObject:
    index: int
    visible_positions: frozenset
    motion_stop: int
    shot_index: int


def split_blocks(frame_count, block_frames=BLOCK_FRAMES):
    return [
        range(start, min(start + block_frames, frame_count))
        for start in range(0, frame_count, block_frames)
    ]


class Scene:
    """Random objects that appear, are occluded for two frames, stop moving and disappear.

    A block selects an object only if it moves in that block's context or is in its overlap masks.
    """

    def __init__(
        self,
        seed,
        frame_count,
        object_count=12,
        cut_count=2,
        stop_probability=0.5,
        dropped_positions=(),
    ):
        rng = random.Random(seed)
        self.frame_count = frame_count
        self.dropped_positions = dropped_positions
        self.cuts = sorted({0, *rng.sample(range(frame_count), cut_count)})
        self.objects = []
        for index in range(object_count):
            start = rng.randrange(frame_count)
            stop = min(
                start + rng.randint(1, 40),
                *(cut for cut in [*self.cuts, frame_count] if cut > start),
            )
            occlusion_start = start + rng.randint(1, 12)
            positions = frozenset(range(start, stop)) - {occlusion_start, occlusion_start + 1}
            motion_stop = (
                start + rng.randint(1, 5) if rng.random() < stop_probability else frame_count
            )
            self.objects.append(
                SceneObject(index, positions, motion_stop, self.get_shot_index(start))
            )

    def get_shot_index(self, position):
        return sum(cut <= position for cut in self.cuts)

    def track_block(self, block, overlap_masks, video="video"):
        """Return the keyframe pass and the rows of `block`, with each object's index as label."""
        track_masks = (overlap_masks or Seam()).masks().values()
        inherited_indices = {int(mask.argmax()) for masks in track_masks for mask in masks.values()}
        context = range(block.start - LEAD_IN_FRAMES, block.stop)
        selected_objects = [
            scene_object
            for scene_object in self.objects
            if scene_object.index in inherited_indices
            or any(
                position in context
                for position in scene_object.visible_positions
                if position < scene_object.motion_stop
            )
        ]
        random.Random(block.start).shuffle(selected_objects)
        objects_by_key = dict(enumerate(selected_objects, 1))
        boundary_masks = (
            self._build_overlap_masks(objects_by_key, block.start),
            self._build_overlap_masks(objects_by_key, block.stop),
        )
        rows = [
            self._build_row(video, objects_by_key, position)
            for position in block
            if position not in self.dropped_positions
        ]
        return Survey(
            block, *boundary_masks, len(selected_objects) > 4, overlap_masks is None
        ), rows

    def assert_rows_correct(self, rows):
        """Assert that `rows` give each object one id in all its frames, in order of appearance."""
        assert [row.frame for row in rows] == [
            position
            for position in range(self.frame_count)
            if position not in self.dropped_positions
        ]
        ids_by_label = {}
        for row in rows:
            expected_labels = {
                str(scene_object.index)
                for scene_object in self.objects
                if row.frame in scene_object.visible_positions
            }
            assert {subject.label for subject in row.subjects} == expected_labels
            for subject in row.subjects:
                assert subject.id == ids_by_label.setdefault(subject.label, len(ids_by_label) + 1)

    def _build_overlap_masks(self, objects_by_key, boundary):
        one_hot_masks = np.eye(len(self.objects), dtype=bool)[:, None]
        return Seam.of(
            {
                key: {
                    position: one_hot_masks[scene_object.index]
                    for position in scene_object.visible_positions
                    if boundary - LEAD_IN_FRAMES <= position < boundary
                }
                for key, scene_object in objects_by_key.items()
                if scene_object.shot_index == self.get_shot_index(boundary)
            }
        )

    def _build_row(self, video, objects_by_key, frame):
        subjects = tuple(
            Subject(key, "4", 1, BoxXYWH(0, 0, 1, 1), 1, str(scene_object.index), 2, 2)
            for key, scene_object in objects_by_key.items()
            if frame in scene_object.visible_positions
        )
        return MaskRow(
            video, frame, frame, frame, 2, 2, "4", 0, None, None, 0, frame in self.cuts, subjects
        )


class FakeSlotProvider:
    """A `SlotProvider` whose slots track `scene`, and fail calls with probability `error_rate`."""

    report_interval_s = 1
    thread_count = 1

    def __init__(self, scene, video, slot_count, rng, error_rate=0.0):
        self.scene = scene
        self.video = video
        self.rng = rng
        self.error_rate = error_rate
        self.slots_per_video = slot_count
        self._idle_slots = asyncio.Semaphore(slot_count)
        self.frames_per_slot = scene.frame_count / slot_count
        self.spans = []
        self.tracked_frame_count = 0
        self.stall_event = None
        """An optional event that the video's first span waits for before it advances."""

    @asynccontextmanager
    async def acquire_slot(self):
        async with self._idle_slots:
            yield FakeWorkerSlot(self)


class FakeWorkerSlot:
    """A `WorkerSlot` whose calls yield to the event loop a random number of times."""

    def __init__(self, provider):
        self.provider = provider
        self.scene = provider.scene

    async def begin_span(self, _, span, edges):
        await self._simulate_remote_call()
        self.span = span
        self.position = span.start
        self.stop_positions = {*edges, span.stop}
        self.provider.spans.append(span)
        return self._track_current_block(span.overlap_masks)

    async def set_overlap_masks(self, overlap_masks):
        await self._simulate_remote_call()
        return self._track_current_block(overlap_masks)

    async def advance_span(self, _):
        await self._simulate_remote_call(can_stall=not self.span.start)
        rng = self.provider.rng
        parts = []
        while not parts or (self.position not in self.stop_positions and rng.random() < 0.7):
            if self.position == self.keyframe_pass.block.stop:
                self._track_current_block(self.keyframe_pass.closing)
            start = self.position
            stop = rng.randint(1, BLOCK_FRAMES) + self.position
            self.position = min(
                stop,
                self.keyframe_pass.block.stop,
                *(edge for edge in self.stop_positions if edge > start),
            )
            rows = to_record_batch(row for row in self.rows if start <= row.frame < self.position)
            parts.append(SpanRows([self.keyframe_pass], self.position, rows))
            self.provider.tracked_frame_count += self.position - start
        return SpanRows.from_parts(parts)

    async def _simulate_remote_call(self, can_stall=False):
        provider = self.provider
        for _ in range(provider.rng.randrange(8)):
            await asyncio.sleep(0)
        if provider.stall_event and can_stall:
            await provider.stall_event.wait()
        if provider.rng.random() < provider.error_rate:
            raise WorkerError("model", "the model crashed")

    def _track_current_block(self, overlap_masks):
        block = split_blocks(self.scene.frame_count)[self.position // BLOCK_FRAMES]
        self.keyframe_pass, self.rows = self.scene.track_block(
            block, overlap_masks, self.provider.video
        )
        return self.keyframe_pass


def open_scene_video(
    clip, output_directory, scene, shard_frames, slot_count, seed=0, error_rate=0.0
):
    """Plan or resume `clip` as `scene`, and return its `ActiveVideo` and a slot provider."""
    output, (source,) = claim_output([clip], output_directory)
    video = ActiveVideo(
        index_source(source, split_blocks(scene.frame_count)),
        plan_assembler(output, source, shard_frames),
    )
    return video, FakeSlotProvider(scene, source.video, slot_count, random.Random(seed), error_rate)


async def commit_all_shards(video, slots):
    """Track `video` on `slots` and commit its shards, retrying worker errors without limit."""
    while video.joiner.blocks:
        with suppress(WorkerError):
            async for shards in video.iter_completed_shards(slots, None):
                for shard in shards:
                    video.assembler.commit_shard(shard)
