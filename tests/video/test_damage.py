"""Tests that corrupt and non-video files are reported with their path and cause."""

import os
import re
import socket

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import (
    create_numbered_frame,
    iter_numbered_frames,
    open_reader,
    read_frame_number,
    write_video,
)
from uvos_stream.errors import InputError

WRITE_OPTIONS = {
    "a.mp4": {"container_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": {},
    "a.avi": {},
}


def assert_rejected(path, cause):
    with pytest.raises(InputError, match=f"{re.escape(str(path))}: .*{cause}"):
        open_reader(path)


def read_packet_extents(path):
    """Return the (byte offset, size) of each video packet in the file at `path`."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


@pytest.mark.parametrize("offset_in_packet", [0, 9])
@pytest.mark.parametrize("name", WRITE_OPTIONS)
def test_truncated_file_yields_intact_frames_and_reports_damage(tmp_path, name, offset_in_packet):
    path = write_video(
        tmp_path / name, iter_numbered_frames(60), options={"bf": "0"}, **WRITE_OPTIONS[name]
    )
    os.truncate(path, read_packet_extents(path)[40][0] + offset_in_packet)
    with open_reader(path) as reader:
        assert [read_frame_number(frame.pixels) for frame in reader.iter_frames()][:40] == list(
            range(40)
        )
        assert reader.damage.startswith(f"{path} is incomplete: it is truncated")


def test_frames_after_corruption_keep_their_indices(tmp_path):
    path = write_video(tmp_path / "a.mp4", iter_numbered_frames(60), options={"bf": "0"})
    data = bytearray(path.read_bytes())
    for start, size in read_packet_extents(path)[20:24]:
        data[start : start + size] = b"\xff" * size
    path.write_bytes(data)
    with open_reader(path) as reader:
        frame_numbers = {
            frame.info.frame: read_frame_number(frame.pixels) for frame in reader.iter_frames()
        }
        assert frame_numbers == {
            frame_index: frame_index for frame_index in (*range(20), *range(24, 60))
        }
        assert reader.damage == f"{path} is incomplete: frame 20 does not decode."


def test_concealed_decode_error_is_reported(tmp_path):
    path = write_video(tmp_path / "a.ts", iter_numbered_frames(60, 240, 320))
    start, size = read_packet_extents(path)[24]
    data = path.read_bytes()
    path.write_bytes(data[: start + 376] + data[start + 376 + size // 376 * 188 :])
    with open_reader(path) as reader:
        assert len(list(reader.iter_frames())) >= 48
        assert "incomplete" in reader.damage


def test_trailing_bytes_after_last_box_are_not_damage(tmp_path):
    path = write_video(tmp_path / "a.mp4", iter_numbered_frames(9))
    path.write_bytes(path.read_bytes() + b"A camera's own notes, which are no MP4 box.")
    with open_reader(path) as reader:
        assert (len(list(reader.iter_frames())), reader.damage) == (9, None)


def test_corrupt_image_in_frame_directory_is_skipped_and_reported(tmp_path):
    for frame_index in range(4):
        Image.fromarray(create_numbered_frame(frame_index)).save(tmp_path / f"{frame_index}.jpg")
    for corrupt_name in ("0.jpg", "2.jpg"):
        os.truncate(tmp_path / corrupt_name, 700)
    with open_reader(tmp_path) as reader:
        frame_infos = [frame.info for frame in reader.iter_frames()]
        assert [(info.frame, info.cut) for info in frame_infos] == [(1, True), (3, False)]
        assert "incomplete: 0.jpg" in reader.damage


def test_mp4_without_index_is_rejected_as_incomplete(tmp_path):
    path = write_video(tmp_path / "a.mp4", iter_numbered_frames(30))
    os.truncate(path, path.stat().st_size // 2)
    assert_rejected(path, "incomplete")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"Dear diary\n" * 99, "not a video"), (bytes(9999), "not a video")],
    ids=["empty", "text", "zeros"],
)
def test_non_video_file_is_rejected_with_cause(tmp_path, content, cause):
    (tmp_path / "a.mp4").write_bytes(content)
    assert_rejected(tmp_path / "a.mp4", cause)


def test_missing_file_is_reported_with_path(tmp_path):
    assert_rejected(tmp_path / "a.mp4", "no such file")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.mp4")
    assert_rejected(tmp_path / "a.mp4", "not a regular file")


def test_audio_only_file_is_rejected(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as output:
        stream = output.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        output.mux([*stream.encode(silence), *stream.encode(None)])
    assert_rejected(tmp_path / "a.mp4", "audio only")


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile real.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{directory}/real.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://127.0.0.1:{port}/a.ts\n",
    ],
    ids=["concat", "playlist", "remote playlist"],
)
def test_playlist_is_rejected_without_opening_its_entries(tmp_path, monkeypatch, name, script):
    write_video(tmp_path / "real.ts", iter_numbered_frames(5))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (tmp_path / name).write_text(
            script.format(directory=tmp_path, port=listener.getsockname()[1])
        )
        assert_rejected(tmp_path / name, "playlist")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_reader_decodes_8k_frame(tmp_path):
    grey_frame = np.full((4320, 7680, 3), 90, np.uint8)
    with open_reader(
        write_video(tmp_path / "a.avi", [grey_frame], "mjpeg", pix_fmt="yuvj420p")
    ) as reader:
        assert next(reader.iter_frames()).info.width == 7680


@pytest.mark.parametrize("name", ["a.avi", "a.mov"])
def test_frame_over_size_limit_is_rejected(tmp_path, name):
    path = write_video(tmp_path / name, [create_numbered_frame(0)], "mjpeg", pix_fmt="yuvj420p")
    # Patch the size in the JPEG header, which determines the decoder's allocation.
    path.write_bytes(path.read_bytes().replace(b"\x08\x00\x40\x00\x70", b"\x08\x30\x00\x30\x00"))
    assert_rejected(path, "larger than the limit")


def test_read_fails_if_file_is_replaced(tmp_path):
    path = write_video(tmp_path / "a.mp4", iter_numbered_frames(60))
    with open_reader(path) as reader:
        write_video(path, iter_numbered_frames(60, cuts=[0]))
        with pytest.raises(InputError, match="changed while it was being read"):
            list(reader.iter_frames())
