"""Tests that crop and orientation metadata are applied to decoded frames and exports."""

import struct

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext

from tests.clips import (
    create_numbered_frame,
    iter_numbered_frames,
    open_reader,
    read_all_frames,
    read_frame_number,
    remux_video,
    write_video,
)
from tests.tables import write_video_masks
from uvos_stream.export.run import export


def insert_crop_box(path, width, height):
    """Insert a centred `clap` box of `width` x `height` into the MOV file at `path`.

    The file's `moov` box must be at its end.
    """
    data = bytearray(path.read_bytes())
    offset = data.rfind(b"moov") - 4
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = data.index(box_type, offset) - 4
        struct.pack_into(">I", data, offset, struct.unpack_from(">I", data, offset)[0] + 40)
    data[offset + 86 : offset + 86] = struct.pack(
        ">I4s8i", 40, b"clap", width, 1, height, 1, 0, 1, 0, 1
    )
    path.write_bytes(data)
    return path


def assert_decoded_and_exported_as(path, expected):
    def is_close(pixels):
        return pixels.shape == expected.shape and np.abs(pixels.astype(int) - expected).mean() < 8

    assert is_close(read_all_frames(path)[0].pixels)
    table_directory = path.parent / "out"
    write_video_masks(table_directory, path, lambda *size: np.zeros(size[1:], bool))
    assert is_close(
        read_all_frames(export(table_directory, "overlay", path.parent / "to").path)[0].pixels
    )
    assert not export(table_directory, "cutout", path.parent / "to").failures


@pytest.mark.parametrize("quarter_turns", [0, 1])
@pytest.mark.parametrize("margin", [16, 13])
def test_container_crop_is_applied_before_rotation(tmp_path, margin, quarter_turns):
    expected = create_numbered_frame(5, 128, 224)
    stored_pixels = np.pad(
        np.rot90(expected, -quarter_turns), ((margin,) * 2, (margin,) * 2, (0, 0))
    )
    path = write_video(
        tmp_path / "a.mov",
        [stored_pixels],
        configure_stream=lambda stream: stream.set_display_rotation(90 * quarter_turns),
    )
    insert_crop_box(path, *((128, 224) if quarter_turns else (224, 128)))
    assert_decoded_and_exported_as(path, expected)
    assert read_all_frames(path, side=64)[0].pixels.shape == (64, 112, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
@pytest.mark.parametrize(
    ("setting", "to_stored_orientation"),
    [("rotate=90", lambda pixels: np.rot90(pixels, -1)), ("flip=horizontal", np.fliplr)],
)
def test_h264_orientation_applies_to_every_frame(tmp_path, name, setting, to_stored_orientation):
    original_path = write_video(
        tmp_path / "plain.ts", map(to_stored_orientation, iter_numbered_frames(30))
    )
    with av.open(str(original_path)) as container:
        description = f"h264_metadata=display_orientation=insert:{setting}"
        bitstream_filter = BitStreamFilterContext(description, container.streams.video[0])
    path = remux_video(
        original_path,
        tmp_path / name,
        lambda packets: [
            output for packet in packets for output in bitstream_filter.filter(packet)
        ],
    )
    assert [read_frame_number(frame.pixels) for frame in read_all_frames(path)] == list(range(30))
    with open_reader(path) as reader:
        assert (reader.index.height, reader.index.width) == (64, 112)
        assert read_frame_number(next(reader.iter_frames(29)).pixels) == 29
    assert_decoded_and_exported_as(path, create_numbered_frame(0))


@pytest.mark.parametrize("left_margin", [2, 20])
def test_h264_left_crop_is_applied(tmp_path, left_margin):
    expected = create_numbered_frame(5, 128, 224)
    original_path = write_video(
        tmp_path / "plain.ts",
        [np.pad(expected, ((16, 0), (left_margin, 32 - left_margin), (0, 0)))],
    )
    with av.open(str(original_path)) as container:
        description = (
            f"h264_metadata=crop_top=16:crop_left={left_margin}:crop_right={32 - left_margin}"
        )
        bitstream_filter = BitStreamFilterContext(description, container.streams.video[0])
    path = remux_video(
        original_path,
        tmp_path / "a.ts",
        lambda packets: [
            output for packet in packets for output in bitstream_filter.filter(packet)
        ],
    )
    assert_decoded_and_exported_as(path, expected)
