"""Tests that rows and ids are independent of slot count, worker errors, shard size and resumes."""

import asyncio
import random

import pyarrow.parquet as pq
import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_scene import Scene, commit_all_shards, open_scene_video, split_blocks
from uvos_stream.masks.row import MaskRow

FRAME_COUNT = 83


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", iter_numbered_frames(FRAME_COUNT))


def run_scene(
    clip, output_directory, scene, seed=0, *, shard_frames=FRAME_COUNT, slot_count=1, error_rate=0.0
):
    """Segment or resume `scene` in `output_directory`. Return the video and its slot provider."""
    video, slots = open_scene_video(
        clip, output_directory, scene, shard_frames, slot_count, seed, error_rate
    )
    asyncio.run(commit_all_shards(video, slots))
    video.close()
    assert video.buffered_row_count == video.assembler.remaining_frame_count == 0
    return video, slots


def read_sorted_rows(output_directory):
    return [
        MaskRow.from_dict(row)
        for row in pq.read_table(output_directory).sort_by("frame").to_pylist()
    ]


def get_shard_inodes(output_directory):
    return {path: path.stat().st_ino for path in sorted(output_directory.glob("v-*/*"))}


@pytest.mark.parametrize("seed", range(30))
def test_ids_are_independent_of_slot_count_errors_and_shard_size(clip, tmp_path, seed):
    scene = Scene(seed, FRAME_COUNT)
    rng = random.Random(seed)
    serial_video, _ = run_scene(clip, tmp_path / "serial", scene)
    scene.assert_rows_correct(expected := read_sorted_rows(tmp_path / "serial"))
    options = {"shard_frames": rng.randint(3, 40), "slot_count": rng.randint(2, 8)}
    parallel_video, _ = run_scene(
        clip, tmp_path / "parallel", scene, seed, error_rate=seed % 3 / 20, **options
    )
    assert read_sorted_rows(tmp_path / "parallel") == expected
    assert parallel_video.assembler.added_row_count == FRAME_COUNT
    keyframe_passes = [scene.track_block(block, None)[0] for block in split_blocks(FRAME_COUNT)]
    assert (
        parallel_video.joiner.has_omitted_subjects
        == serial_video.joiner.has_omitted_subjects
        >= any(keyframe_pass.left_out for keyframe_pass in keyframe_passes)
    )


@pytest.mark.parametrize("seed", range(30))
def test_resume_recreates_missing_shards_without_rewriting_others(clip, tmp_path, seed):
    scene = Scene(seed, FRAME_COUNT)
    rng = random.Random(seed)
    run_scene(clip, tmp_path, scene, shard_frames=rng.randint(2, 20))
    expected = read_sorted_rows(tmp_path)
    shard_paths = list(get_shard_inodes(tmp_path))
    trailing_paths = shard_paths[rng.randrange(len(shard_paths)) :]
    random_paths = rng.sample(shard_paths, len(shard_paths) // 3)
    for path in trailing_paths if seed % 2 else random_paths:
        path.unlink()
    remaining_inodes = get_shard_inodes(tmp_path)
    run_scene(clip, tmp_path, scene, seed, slot_count=3, error_rate=0.05)
    assert read_sorted_rows(tmp_path) == expected
    assert remaining_inodes.items() <= get_shard_inodes(tmp_path).items()


def test_resume_tracks_only_blocks_of_missing_shards(clip, tmp_path):
    run_scene(clip, tmp_path, scene := Scene(0, FRAME_COUNT), shard_frames=7)
    shard_paths = list(get_shard_inodes(tmp_path))
    shard_paths[3].unlink()
    shard_paths[10].unlink()
    _, slots = run_scene(clip, tmp_path, scene)
    assert [(span.start, span.stop) for span in slots.spans] == [(20, 30), (70, 80)]


def test_resume_uses_earlier_state_when_shard_metadata_is_missing(clip, tmp_path):
    run_scene(clip, tmp_path, scene := Scene(1, FRAME_COUNT), shard_frames=10)
    shard_paths = list(get_shard_inodes(tmp_path))
    pq.write_table(pq.read_table(shard_paths[3]).replace_schema_metadata(), shard_paths[3])
    shard_paths[4].unlink()
    _, slots = run_scene(clip, tmp_path, scene)
    assert slots.spans[0].start == 30
    scene.assert_rows_correct(read_sorted_rows(tmp_path))


@pytest.mark.parametrize("seed", range(5))
def test_damaged_video_resumes_with_same_ids(clip, tmp_path, seed):
    scene = Scene(seed, FRAME_COUNT, cut_count=0, dropped_positions={3, *range(19, 33), 60})
    run_scene(clip, tmp_path, scene, shard_frames=7)
    scene.assert_rows_correct(expected := read_sorted_rows(tmp_path))
    # Delete the shard that follows an empty shard and a short shard.
    list(get_shard_inodes(tmp_path))[4].unlink()
    video, _ = run_scene(clip, tmp_path, scene, seed, slot_count=3)
    assert video.assembler.record.status == "incomplete"
    assert read_sorted_rows(tmp_path) == expected
