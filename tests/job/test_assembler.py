"""Tests that only complete shards are committed, however their frames are split into batches."""

import random

import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import (
    build_markers,
    claim_output,
    commit_rows,
    plan_assembler,
    read_markers,
)
from uvos_stream.job.assembler import compute_shard_edges


@pytest.mark.parametrize("seed", range(8))
def test_assembler_commits_one_row_per_frame_for_any_batch_split(tmp_path, seed):
    rng = random.Random(seed)
    output_directory = tmp_path / "out"
    output, sources = claim_output(
        [write_video(tmp_path / "a.mp4", iter_numbered_frames(40))], output_directory
    )
    assembler = plan_assembler(output, next(iter(sources)), shard_frames=rng.randint(1, 50))
    edges = [0, *sorted(rng.sample(range(1, 40), 9)), 40]
    committed_count = 0
    for batch_index in range(10):
        committed_count += commit_rows(assembler, edges[batch_index], edges[batch_index + 1])
        assert len(list(output_directory.glob("v-*/*"))) == committed_count
    assert assembler.close().status == "done"
    assert committed_count == len(assembler.plan.firsts)
    assert read_markers(output_directory) == {"a.mp4": build_markers(40)}


def test_shard_edges_use_short_first_shard_only_with_default_size():
    assert compute_shard_edges(100, 50, is_first_video=True) == (0, 50, 100)
    assert compute_shard_edges(2000, None, is_first_video=True) == (0, 8, 1024, 2000)
    assert compute_shard_edges(2000, None) == (0, 1024, 2000)
    assert compute_shard_edges(5, None, is_first_video=True) == (0, 5)
    assert compute_shard_edges(0, None) == (0,)
