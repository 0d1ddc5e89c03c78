"""Benchmarks of throughput, and of the whole `uvos segment` command."""

import shutil
import subprocess
import tempfile
from dataclasses import replace

from benchmarks.subjects.result import Check, check_minimum
from uvos_stream.masks.reader import MaskTable

SHARDING_CONFIGS = ((1, 1024), (2, 37))
"""Pairs of `workers.models` and `shard.frames`."""


def evaluate_subject_scaling(results):
    """Compare eight subjects with one, by CPU time on one thread, excluding model loading."""
    single_subject_result, multi_subject_result = results
    for result in results:
        fps = len(result.rows) / result.cpu_s
        yield f"{result.clip}{fps:.1f} frames/s, {result.describe_tracks()}"
    has_passed = multi_subject_result.has_stable_ids and multi_subject_result.recall_percent >= 90
    yield Check(
        "eight subjects, all detected",
        f"in {multi_subject_result.recall_percent:.0f}% of their frames",
        has_passed,
    )
    yield check_minimum(
        "eight subjects, throughput as a percentage of one subject's",
        100 * single_subject_result.cpu_s / multi_subject_result.cpu_s,
        50,
    )


def evaluate_shard_invariance(results, options):
    """Check that batch jobs produce the same masks and ids as `iter_rows` did for `results`."""
    from benchmarks.harness import UVOS_COMMAND

    videos = [result.clip.request.video for result in results]
    for worker_count, shard_frames in SHARDING_CONFIGS:
        sharding_arguments = [
            "--set",
            f"workers.models={worker_count}",
            "--set",
            f"shard.frames={shard_frames}",
        ]
        with tempfile.TemporaryDirectory() as output_directory:
            command = [
                *UVOS_COMMAND,
                "segment",
                *videos,
                "--out",
                output_directory,
                *options.to_arguments(),
                *sharding_arguments,
            ]
            subprocess.run(command, check=True, capture_output=True)
            table = MaskTable(output_directory)
            mismatch_count = sum(
                len(_to_comparable_set(table.rows(video.name)) ^ _to_comparable_set(result.rows))
                for video, result in zip(videos, results, strict=True)
            )
        name = f"invariance, {worker_count} workers and shards of {shard_frames}"
        yield Check(name, f"{mismatch_count} unmatched rows", mismatch_count == 0)


def _to_comparable_set(rows):
    """Return `rows` as a set without their scores, which the table rounds to float32."""
    return {
        (
            replace(row, score=None, presence=0, subjects=()),
            *((subject.id, subject.rle) for subject in row.subjects),
        )
        for row in rows
    }


def evaluate_throughput(_, catalogue, options):
    from benchmarks import peers, speed
    from tests.clips import read_first_frames

    videos = [clip.request.video for clip in catalogue.find_clips("davis16/val/*.mp4")]
    shutil.unpack_archive(
        catalogue.video_directory / "davis16/truth.zip",
        gt_directory := catalogue.temporary_directory / "truth",
    )
    paper_fps = peers.measure_paper_pipeline(read_first_frames(videos[0], 9)[1:])
    yield f"{'paper pipeline':30}{paper_fps:.2f} frames/s"
    for preset, target in (("balanced", 50), ("best", 4)):
        model = options.model or "rgbl"
        directory = catalogue.temporary_directory
        fps, _ = speed.measure_uvos(
            videos, gt_directory, directory, model, preset, options.to_set_arguments()
        )
        yield f"{preset:30}{fps:.2f} frames/s"
        yield check_minimum(f"{preset}, speedup over the paper pipeline", fps / paper_fps, target)
