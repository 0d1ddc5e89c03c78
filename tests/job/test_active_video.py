"""Tests of how `ActiveVideo` schedules blocks on worker slots."""

import asyncio

import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_scene import (
    BLOCK_FRAMES,
    Scene,
    SceneObject,
    commit_all_shards,
    open_scene_video,
)
from uvos_stream.job.active_video import MAX_PARALLEL_SPAN_BLOCKS, MAX_SPAN_BLOCKS

FRAME_COUNT = 400


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", iter_numbered_frames(FRAME_COUNT))


def run_scene(clip, output_directory, scene, slot_count, frames_per_slot=None):
    video, slots = open_scene_video(clip, output_directory, scene, FRAME_COUNT, slot_count)
    slots.frames_per_slot = frames_per_slot or slots.frames_per_slot
    asyncio.run(commit_all_shards(video, slots))
    return slots


def create_stationary_subject_scene():
    scene = Scene(0, FRAME_COUNT, 1, 0)
    scene.objects = [SceneObject(0, frozenset(range(FRAME_COUNT)), 1, 1)]
    return scene


def test_single_slot_runs_maximum_spans_with_known_overlap_masks(clip, tmp_path):
    slots = run_scene(clip, tmp_path, Scene(0, FRAME_COUNT), 1)
    assert [span.start for span in slots.spans] == list(
        range(0, FRAME_COUNT, MAX_SPAN_BLOCKS * BLOCK_FRAMES)
    )
    assert all(span.overlap_masks is not None for span in slots.spans)


def test_multiple_slots_split_long_video_into_multi_block_spans(clip, tmp_path):
    slots = run_scene(clip, tmp_path, Scene(0, FRAME_COUNT, stop_probability=0), 4)
    assert {span.stop - span.start for span in slots.spans} == {
        MAX_PARALLEL_SPAN_BLOCKS * BLOCK_FRAMES
    }
    assert any(span.overlap_masks is None for span in slots.spans)
    assert slots.tracked_frame_count == FRAME_COUNT


def test_single_block_spans_start_early_without_retracking_stationary_subject(clip, tmp_path):
    slots = run_scene(clip, tmp_path, create_stationary_subject_scene(), 8, frames_per_slot=1)
    assert any(span.overlap_masks is None for span in slots.spans)
    assert (len(slots.spans), slots.tracked_frame_count) == (
        FRAME_COUNT // BLOCK_FRAMES,
        FRAME_COUNT,
    )


def test_stationary_subject_discards_at_most_one_round_of_speculative_spans(clip, tmp_path):
    slots = run_scene(clip, tmp_path, create_stationary_subject_scene(), 3)
    assert (
        FRAME_COUNT
        < slots.tracked_frame_count
        <= FRAME_COUNT + 2 * 3 * MAX_PARALLEL_SPAN_BLOCKS * BLOCK_FRAMES
    )


def test_buffered_rows_are_bounded_while_first_span_stalls(clip, tmp_path):
    video, slots = open_scene_video(
        clip, tmp_path, Scene(0, FRAME_COUNT, stop_probability=0), FRAME_COUNT, 2
    )
    slots.stall_event = asyncio.Event()
    slots.report_interval_s = 0.001

    async def run_with_stall():
        commit_task = asyncio.create_task(commit_all_shards(video, slots))
        await asyncio.sleep(0.3)
        assert 0 < video.buffered_row_count <= 3 * MAX_PARALLEL_SPAN_BLOCKS * BLOCK_FRAMES
        slots.stall_event.set()
        await commit_task

    asyncio.run(run_with_stall())
    assert (video.assembler.added_row_count, video.buffered_row_count) == (FRAME_COUNT, 0)


def test_retry_restarts_at_start_of_current_block(clip, tmp_path):
    video, slots = open_scene_video(clip, tmp_path, Scene(0, FRAME_COUNT), 7, 1)

    async def run_until_mid_block():
        async for _ in video.iter_completed_shards(slots, None):
            if video.joiner.position > 50 and video.joiner.position % BLOCK_FRAMES:
                break
        return video.joiner.position

    position = asyncio.run(run_until_mid_block())
    previous_span_count = len(slots.spans)
    asyncio.run(commit_all_shards(video, slots))
    assert slots.spans[previous_span_count].start == position // BLOCK_FRAMES * BLOCK_FRAMES
    assert slots.spans[previous_span_count].overlap_masks is not None
    assert video.assembler.added_row_count == FRAME_COUNT
