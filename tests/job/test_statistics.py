"""Tests that a job stores a video's statistics, whether it resumes or replaces the video."""

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import run_fake_job
from tests.masks.test_statistics import corrupt_shards
from uvos_stream.masks.reader import MaskTable


def test_statistics_are_stored_after_resume_and_after_replacement(tmp_path):
    def query_video_statuses():
        sql = "SELECT status, frames FROM videos"
        return [
            tuple(video.values()) for video in MaskTable(output_directory).query(sql).to_pylist()
        ]

    output_directory = tmp_path / "out"
    full_content = write_video(clip := tmp_path / "a.ts", iter_numbered_frames(60)).read_bytes()
    clip.write_bytes(full_content[: len(full_content) // 376 * 188])
    run_fake_job([clip], output_directory, kill_position=8)
    assert query_video_statuses() == [("unfinished", 8)]
    frame_count = 8 + run_fake_job([clip], output_directory).frames
    shard_contents = {path: path.read_bytes() for path in output_directory.glob("v-*/*")}
    corrupt_shards(output_directory, str(clip))
    assert query_video_statuses() == [("done", frame_count)]

    for path, data in shard_contents.items():
        path.write_bytes(data)
    clip.write_bytes(full_content)
    run_fake_job([clip], output_directory)
    corrupt_shards(output_directory, str(clip))
    assert query_video_statuses() == [("done", 60)]
    assert (output_directory / "_uvos/statistics.json").exists()
