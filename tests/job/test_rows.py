"""Tests of `iter_rows` and the in-process stages that it runs."""

import subprocess
import sys

import pytest

import uvos_stream
from tests.clips import iter_numbered_frames, read_sample_frames, remux_video, write_video
from tests.trackers import SMALL_VIEW_SETTINGS
from uvos_stream.job.decode_stage import DecodeStage, open_video
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import find_model
from uvos_stream.video.inputs import find_source


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(
        tmp_path_factory.mktemp("clip") / "a.mp4", iter_numbered_frames(48, cuts=[24])
    )


def test_all_public_names_are_importable():
    assert [getattr(uvos_stream, name).__name__ for name in dir(uvos_stream)] == uvos_stream.__all__


def test_iter_rows_yields_ordered_rows_without_importing_ray_or_torch(clip):
    assert list(uvos_stream.iter_rows(clip, start=10)) == []  # This also caches the ONNX graphs.
    script = (
        "import sys, uvos_stream;"
        "rows = uvos_stream.iter_rows(sys.argv[1], start=0.9, end=1.05);"
        "print([(row.frame, row.cut) for row in rows]);"
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, clip], text=True)
    assert stdout.splitlines() == ["[(22, True), (23, False), (24, True), (25, False)]", "set()"]


def test_subject_id_persists_across_blocks_and_ends_at_cut(tmp_path):
    bird_frames = read_sample_frames(60)
    video = write_video(
        tmp_path / "a.mp4",
        bird_frames + [255 - frame[::-1] for frame in bird_frames[:14]],
        frame_rate=8,
    )
    # These settings give blocks of 48 frames.
    settings = SMALL_VIEW_SETTINGS | {"looks.per_second": 2, "looks.wide_per_second": 1}
    rows = list(uvos_stream.iter_rows(video, settings=settings))
    ids = [{subject.id for subject in row.subjects} for row in rows]
    assert 1 in ids[0] & ids[47] & ids[48]
    assert rows[60].cut
    assert min(set().union(*ids[60:])) == max(set().union(*ids[:60])) + 1


def test_iter_rows_raises_eagerly_for_missing_video_and_lazily_for_truncated_video(clip, tmp_path):
    with pytest.raises(uvos_stream.InputError, match=r"missing\.mp4"):
        uvos_stream.iter_rows(tmp_path / "missing.mp4")
    truncated_clip = remux_video(
        clip, tmp_path / "truncated.mp4", container_options={"movflags": "faststart"}
    )
    truncated_clip.write_bytes(truncated_clip.read_bytes()[:-200])
    rows = uvos_stream.iter_rows(truncated_clip, end=0.1)
    assert [next(rows).frame for _ in range(3)] == [0, 1, 2]
    with pytest.raises(uvos_stream.InputError, match="incomplete"):
        next(rows)


def test_chunk_size_is_bounded_by_chunk_mb(clip):
    settings = JobSettings.from_options(None, {"workers.chunk_mb": 0.1})
    model = find_model(settings.model)
    video = open_video(find_source(clip), model, settings)
    chunks = list(DecodeStage(video, model, settings).iter_chunks(0, 48))
    assert all(sum(frame.pixels.nbytes for frame in chunk.frames) <= 100_000 for chunk in chunks)
    assert [frame.info.frame for chunk in chunks for frame in chunk.frames] == list(range(48))
    assert [chunk.is_last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
