"""Tests of frame-accurate decoding from any start position, across containers and codecs."""

from functools import partial

import av
import numpy as np
import pytest
from av.stream import Disposition

from tests.clips import (
    SAMPLE_CLIP,
    create_numbered_frame,
    iter_numbered_frames,
    open_reader,
    read_all_frames,
    read_frame_number,
    remux_video,
    write_video,
)
from uvos_stream.video import container

FRAME_COUNT = 60
B_FRAME_OPTIONS = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP_OPTIONS = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
HEVC_OPTIONS = {"x265-params": "keyint=12:bframes=3:b-adapt=0:open-gop=1:log-level=none:pools=none"}
INTERLACED_OPTIONS = {"flags": "+ildct+ilme", "x264-params": "tff=1"}
MPEG_OPTIONS = {"g": "12", "bf": "2", "qmax": "4"}
VPX_OPTIONS = {"g": "12", "deadline": "realtime", "cpu-used": "8"}
ALT_REF_OPTIONS = {"g": "30", "auto-alt-ref": "1", "lag-in-frames": "16", "cpu-used": "5"}

WRITE_OPTIONS = {
    "b-frames.mp4": {"options": B_FRAME_OPTIONS},
    "open-gop.mp4": {"options": OPEN_GOP_OPTIONS},
    "open-gop.mkv": {"options": OPEN_GOP_OPTIONS},
    "open-gop.ts": {"options": OPEN_GOP_OPTIONS},
    "open-gop.h264": {"options": OPEN_GOP_OPTIONS},
    "b-frames.h264": {"options": B_FRAME_OPTIONS},
    "b-frames.avi": {"options": B_FRAME_OPTIONS},
    "b-frames.flv": {"options": B_FRAME_OPTIONS},
    "refresh.mp4": {"options": {"x264-params": "intra-refresh=1"}},
    "hevc.mp4": {"codec": "libx265", "options": HEVC_OPTIONS},
    "hevc.ts": {"codec": "libx265", "options": HEVC_OPTIONS},
    "raw.hevc": {"codec": "libx265", "options": HEVC_OPTIONS},
    "late-start.ts": {"container_options": {"output_ts_offset": "1000"}},
    "clock-wraps.ts": {"container_options": {"output_ts_offset": "95442.5"}},
    "late-start.mp4": {"container_options": {"output_ts_offset": "7"}},
    "index-first.mp4": {"container_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "dash.mp4": {"container_options": {"movflags": "frag_keyframe+dash+global_sidx"}},
    "browser.webm": {"codec": "libvpx", "options": VPX_OPTIONS, "container_options": {"live": "1"}},
    "alt-ref.webm": {"codec": "libvpx", "options": ALT_REF_OPTIONS},
    "vp9.webm": {"codec": "libvpx-vp9", "options": VPX_OPTIONS},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "12", "preset": "11"}},
    "prores.mov": {"codec": "prores_ks", "pix_fmt": "yuv422p10le"},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "mpeg4.avi": {"codec": "mpeg4", "options": MPEG_OPTIONS},
    "mpeg4.mp4": {"codec": "mpeg4", "options": MPEG_OPTIONS},
    "dvd.mpg": {"codec": "mpeg2video", "options": MPEG_OPTIONS},
    "mpeg2.ts": {"codec": "mpeg2video", "options": MPEG_OPTIONS},
    "windows.wmv": {"codec": "wmv2", "options": {"g": "12", "qmax": "4"}},
    "animated.gif": {"codec": "gif", "pix_fmt": "rgb8", "frame_rate": 25},
    "interlaced.ts": {"options": INTERLACED_OPTIONS},
    "interlaced.mp4": {"options": INTERLACED_OPTIONS},
    "one-keyframe.mp4": {"options": {"g": "1000"}},
    "grey.mp4": {"pix_fmt": "gray"},
    "422.mp4": {"pix_fmt": "yuv422p"},
    "444.mp4": {"pix_fmt": "yuv444p"},
    "10-bit.mp4": {"pix_fmt": "yuv420p10le"},
}


@pytest.fixture(autouse=True)
def small_io_buffer(monkeypatch):
    """A 256-byte I/O buffer. By default, FFmpeg's first read covers each of these small files."""
    monkeypatch.setattr(
        container, "open_container", partial(container.open_container, buffer_size=256)
    )


def assert_frame_accurate(path, expected_numbers):
    """Assert that `path` decodes to `expected_numbers`, and return each frame's `FrameInfo`.

    Sequential, random-access and sampled reads must all yield identical pixels.
    """
    with open_reader(path) as reader:
        all_frames = list(reader.iter_frames())
        assert reader.damage is None
    assert [read_frame_number(frame.pixels) for frame in all_frames] == list(expected_numbers)
    assert [frame.info.frame for frame in all_frames] == list(range(len(all_frames)))
    assert all_frames[0].info.time_s == 0
    with open_reader(path) as reader:
        for start in range(len(all_frames)):
            reader.close()  # Clear the frame cache.
            frame = next(reader.iter_frames(start))
            assert frame.info == all_frames[start].info
            assert np.array_equal(frame.pixels, all_frames[start].pixels), start
        assert reader.damage is None
    with open_reader(path, fps=0.9) as reader:
        sampled_frames = list(reader.iter_frames())
        assert len(sampled_frames) == len(reader)
        for frame in sampled_frames:
            assert np.array_equal(frame.pixels, all_frames[frame.info.frame].pixels)
    return [frame.info for frame in all_frames]


@pytest.mark.parametrize("name", WRITE_OPTIONS)
def test_decoding_is_frame_accurate_from_any_position(tmp_path, name):
    path = write_video(tmp_path / name, iter_numbered_frames(FRAME_COUNT), **WRITE_OPTIONS[name])
    frame_infos = assert_frame_accurate(path, range(FRAME_COUNT))
    frame_rate = WRITE_OPTIONS[name].get("frame_rate", 24)
    assert [info.time_s for info in frame_infos] == pytest.approx(
        np.arange(FRAME_COUNT) / frame_rate, abs=2e-3
    )
    assert [info.frame for info in frame_infos if info.cut] == [0]


# These files have no keyframes to seek to, or store many small frames in one packet.
SEQUENTIAL_ONLY_NAMES = {
    "one-keyframe.mp4",
    "refresh.mp4",
    "animated.gif",
    "alt-ref.webm",
    "dvd.mpg",
    "windows.wmv",
}


@pytest.mark.parametrize("name", sorted(set(WRITE_OPTIONS) - SEQUENTIAL_ONLY_NAMES))
def test_read_from_late_position_seeks_to_keyframe(tmp_path, name):
    with open_reader(
        write_video(tmp_path / name, iter_numbered_frames(FRAME_COUNT), **WRITE_OPTIONS[name])
    ) as reader:
        assert read_frame_number(next(reader.iter_frames(54)).pixels) == 54
        assert reader.decoded_frame_count < 30


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_variable_frame_rate_preserves_timestamps(tmp_path, name):
    expected_times_ms = [
        0,
        *np.cumsum(np.random.default_rng(0).choice([10, 33, 40, 500], 39)).tolist(),
    ]
    frame_infos = assert_frame_accurate(
        write_video(tmp_path / name, iter_numbered_frames(40), times_ms=expected_times_ms),
        range(40),
    )
    assert [info.time_s for info in frame_infos] == pytest.approx(
        np.array(expected_times_ms) / 1000
    )


def shift_timestamps(packets, frame_offset):
    frame_duration = packets[0].duration
    for packet in packets:
        packet.pts += frame_offset * frame_duration
        packet.dts += frame_offset * frame_duration
    return packets


@pytest.mark.parametrize("trimmed_count", [5, 17])
def test_frames_trimmed_by_edit_list_are_skipped(tmp_path, trimmed_count):
    original_path = write_video(
        tmp_path / "original.mp4", iter_numbered_frames(FRAME_COUNT), options=B_FRAME_OPTIONS
    )
    trimmed_path = remux_video(
        original_path,
        tmp_path / "trimmed.mp4",
        lambda packets: shift_timestamps(packets, -trimmed_count),
    )
    assert_frame_accurate(trimmed_path, range(trimmed_count, FRAME_COUNT))


def test_recording_starting_mid_gop_begins_at_first_keyframe(tmp_path):
    original_path = write_video(
        tmp_path / "original.ts", iter_numbered_frames(FRAME_COUNT), options=B_FRAME_OPTIONS
    )
    with av.open(str(original_path)) as recording:
        byte_offset = list(recording.demux(video=0))[5].pos
    (tmp_path / "late.ts").write_bytes(original_path.read_bytes()[byte_offset:])
    assert_frame_accurate(tmp_path / "late.ts", range(12, FRAME_COUNT))


def test_frames_with_duplicate_timestamps_are_preserved(tmp_path):
    def round_timestamps(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.pts // 80 * 80
        return packets

    original_path = write_video(
        tmp_path / "a.mkv", iter_numbered_frames(FRAME_COUNT), options={"bf": "0"}
    )
    assert_frame_accurate(
        remux_video(original_path, tmp_path / "b.mkv", round_timestamps), range(FRAME_COUNT)
    )


def test_incorrect_frame_count_in_header_is_ignored(tmp_path):
    path = write_video(
        tmp_path / "a.avi", iter_numbered_frames(FRAME_COUNT), **WRITE_OPTIONS["mjpeg.avi"]
    )
    data = bytearray(path.read_bytes())
    for chunk_id, offset in ((b"avih", 24), (b"strh", 40)):
        field_offset = data.index(chunk_id) + offset
        data[field_offset : field_offset + 4] = (7).to_bytes(4, "little")
    path.write_bytes(data)
    assert_frame_accurate(path, range(FRAME_COUNT))


@pytest.mark.parametrize("name", ["joined.ts", "joined.h264"])
def test_resolution_change_is_a_cut_and_updates_frame_size(tmp_path, name):
    first_path = write_video(tmp_path / "1" / name, iter_numbered_frames(30))
    larger_frames = (
        create_numbered_frame(frame_index, 96, 168) for frame_index in range(30, FRAME_COUNT)
    )
    second_path = write_video(tmp_path / "2" / name, larger_frames, pix_fmt="yuv444p")
    (tmp_path / name).write_bytes(first_path.read_bytes() + second_path.read_bytes())
    frame_infos = assert_frame_accurate(tmp_path / name, range(FRAME_COUNT))
    assert [(info.height, info.width) for info in frame_infos] == [(64, 112)] * 30 + [
        (96, 168)
    ] * 30
    assert [info.frame for info in frame_infos if info.cut] == [0, 30]
    assert [info.time_s for info in frame_infos] == pytest.approx(np.arange(FRAME_COUNT) / 24)


def test_odd_dimensions_are_preserved(tmp_path):
    path = write_video(
        tmp_path / "a.webm", iter_numbered_frames(20, 65, 113), "libvpx-vp9", options=VPX_OPTIONS
    )
    assert {(info.height, info.width) for info in assert_frame_accurate(path, range(20))} == {
        (65, 113)
    }


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.h264"])
def test_reader_decodes_videos_of_one_or_two_frames(tmp_path, name, frame_count):
    assert_frame_accurate(
        write_video(tmp_path / name, iter_numbered_frames(frame_count)), range(frame_count)
    )


@pytest.mark.parametrize("extra_track", ["cover", "preview"])
def test_main_stream_is_selected_over_cover_or_preview(tmp_path, extra_track):
    with av.open(str(tmp_path / "a.mp4"), "w") as output:
        extra_stream = output.add_stream("mjpeg", 24)
        main_stream = output.add_stream("libx264", 24)
        extra_stream.cctx.pix_fmt = "yuvj420p"
        if extra_track == "cover":
            extra_stream.disposition = Disposition.attached_pic
        extra_images = (
            [create_numbered_frame(999, 256, 448)]
            if extra_track == "cover"
            else [create_numbered_frame(999, 32, 56)] * 20
        )
        tracks = {extra_stream: extra_images, main_stream: list(iter_numbered_frames(20))}
        for stream, images in tracks.items():
            stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        for stream, images in tracks.items():
            for pixels in images:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            output.mux(stream.encode(None))
    assert_frame_accurate(tmp_path / "a.mp4", range(20))


def test_black_frames_form_single_shot(tmp_path):
    frames = read_all_frames(write_video(tmp_path / "a.mp4", [np.zeros((64, 64, 3), np.uint8)] * 9))
    assert [frame.info.cut for frame in frames] == [True] + [False] * 8
    assert not any(frame.pixels.any() for frame in frames)


def test_legacy_x264_stream_decodes_identically_after_seek():
    """Check the sample clip, whose 4:4:4 needs a workaround that only its first packet enables."""
    with (
        open_reader(SAMPLE_CLIP, side=64) as sequential_reader,
        open_reader(SAMPLE_CLIP, side=64) as seeking_reader,
    ):
        start = int(seeking_reader.index.keyframes[1]) + 4
        *_, expected = sequential_reader.iter_frames(0, start + 1)
        assert np.array_equal(next(seeking_reader.iter_frames(start)).pixels, expected.pixels)
        assert seeking_reader.decoded_frame_count < 20
        assert seeking_reader.damage is None
