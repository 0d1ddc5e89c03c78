"""Tests of `VideoReader` random access, decoding cost and memory use, and of frame sampling."""

import pickle
import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.clips import (
    create_numbered_frame,
    iter_numbered_frames,
    open_reader,
    read_frame_number,
    write_video,
)
from uvos_stream.video import reader as reader_module
from uvos_stream.video.index import VideoIndex
from uvos_stream.video.sampling import estimate_frame_rate, select_frames


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "a.mp4"
    return write_video(path, iter_numbered_frames(600, cuts=[100, 101, 250, 599]))


def build_index(pts, time_base):
    pts = np.array(pts)
    times_s = pts * time_base.numerator / time_base.denominator
    return VideoIndex(pts, times_s, time_base, 1, 1, keyframes=np.zeros(1, int))


@pytest.mark.parametrize("chunk_size", [1, 7, 100, 251])
def test_cuts_are_independent_of_read_boundaries(long_clip, chunk_size):
    frame_infos = []
    with open_reader(long_clip, end=11) as reader:
        for start in range(0, len(reader), chunk_size):
            reader.close()
            frame_infos += [frame.info for frame in reader.iter_frames(start, start + chunk_size)]
        assert [info.position for info in frame_infos] == list(range(264))
        assert [info.position for info in frame_infos if info.cut] == reader.find_cuts()
        assert reader.find_cuts() == [0, 100, 101, 250]


def test_overlapping_reads_decode_each_frame_once(tmp_path):
    path = write_video(tmp_path / "a.mp4", iter_numbered_frames(600), options={"g": "9999"})
    with open_reader(path) as reader:
        for start in range(0, 600, 50):
            frame_numbers = [
                read_frame_number(frame.pixels)
                for frame in reader.iter_frames(start - 30, start + 80)
            ]
            assert frame_numbers == list(range(max(start - 30, 0), min(start + 80, 600)))
        assert reader.decoded_frame_count == 600


def test_random_access_returns_correct_frames(long_clip):
    with open_reader(long_clip) as reader:
        for start in np.random.default_rng(0).integers(0, 598, 60).tolist():
            frames = reader.iter_frames(start, start + 2)
            assert [read_frame_number(frame.pixels) for frame in frames] == [start, start + 1]


def test_sampling_seeks_past_skipped_frames_and_preserves_indices(long_clip):
    with open_reader(long_clip, fps=0.5, start=4, end=20) as reader:
        frames = list(reader.iter_frames())
        assert [read_frame_number(frame.pixels) for frame in frames] == list(range(96, 480, 48))
        assert [frame.info.frame for frame in frames] == list(range(96, 480, 48))
        assert [frame.info.position for frame in frames] == list(range(8))
        assert frames[0].info.cut
        assert reader.frame_rate == 0.5
        assert reader.decoded_frame_count < 384 / 4


def test_empty_selection_decodes_no_frames(long_clip):
    with open_reader(long_clip, start=999) as reader:
        assert (len(reader), list(reader.iter_frames()), reader.decoded_frame_count) == (0, [], 0)


def test_frame_cache_respects_byte_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_module, "_MAX_CACHE_BYTES", 4 << 20)
    # The decoded pixels total 32 MB.
    path = write_video(tmp_path / "a.mp4", [create_numbered_frame(0, 360, 500)] * 60)
    with open_reader(path) as reader:
        tracemalloc.start()
        frame_count = sum(1 for _ in reader.iter_frames())
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert frame_count == 60
    assert 4 << 20 < peak_bytes < 8 << 20


def test_source_and_index_pickle_compactly(long_clip):
    with open_reader(long_clip) as reader:
        data = pickle.dumps((reader.source, reader.index))
    assert len(data) < 600 * 24
    assert pickle.loads(data)[0] == reader.source


def test_reader_imports_neither_torch_nor_ray():
    code = (
        "import sys, uvos_stream.video.reader; sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    intervals=st.lists(st.integers(1, 3000), max_size=40),
    time_base=st.sampled_from([Fraction(1, 1000), Fraction(1001, 30000), Fraction(1, 24)]),
    fps=st.sampled_from([Fraction(1, 10), Fraction(1), Fraction(3), Fraction(25, 2), Fraction(30)]),
    start=st.integers(0, 20),
)
def test_select_frames_picks_first_frame_at_or_after_each_step(intervals, time_base, fps, start):
    pts = np.cumsum([0, *intervals]).tolist()
    times_s = [timestamp * time_base for timestamp in pts]
    first_indices = [
        index
        for index, time_s in enumerate(times_s)
        if index == 0 or time_s * fps // 1 > times_s[index - 1] * fps // 1
    ]
    sampled_frames = select_frames(build_index(pts, time_base), float(fps), start, start + 10)
    assert sampled_frames.tolist() == [
        index for index in first_indices if start <= times_s[index] < start + 10
    ]


def test_frame_rate_estimate_ignores_pauses_and_timestamp_rounding():
    pts = np.rint(np.arange(300) * 1000 / 30).astype(int)
    pts[150:] += 60_000
    assert estimate_frame_rate(
        build_index(pts, Fraction(1, 1000)), np.arange(300)
    ) == pytest.approx(30, 1e-3)


def test_frame_rate_estimate_supports_one_frame_per_hour():
    index = build_index([0, 3600, 7200], Fraction(1))
    assert estimate_frame_rate(index, np.arange(3)) == pytest.approx(1 / 3600, 1e-3)
