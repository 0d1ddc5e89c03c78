"""Tests that a file's format is detected from its content, not its name."""

import io

import pytest
from PIL import Image

from tests.clips import (
    create_numbered_frame,
    iter_numbered_frames,
    open_reader,
    read_all_frames,
    read_frame_number,
    write_video,
)
from tests.tables import write_video_masks
from uvos_stream.errors import InputError
from uvos_stream.export.run import export
from uvos_stream.video.inputs import find_inputs


def write_animation(path, image_format, frame_count=12):
    first_image, *later_images = map(Image.fromarray, iter_numbered_frames(frame_count))
    first_image.save(path, image_format, save_all=True, append_images=later_images, duration=50)
    return path


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.jpg", "a.mp4", "a"])
@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "GIF"])
def test_animation_decodes_all_frames_from_any_start(tmp_path, image_format, name):
    frames = read_all_frames(write_animation(tmp_path / name, image_format))
    assert [read_frame_number(frame.pixels) for frame in frames] == list(range(12))
    assert [frame.info.time_s for frame in frames] == pytest.approx(
        [index / 20 for index in range(12)]
    )
    with open_reader(tmp_path / name, start=0.5) as reader:
        assert (next(reader.iter_frames()).pixels == frames[10].pixels).all()
        assert reader.damage is None


@pytest.mark.parametrize("image_format", ["PNG", "WEBP"])
def test_truncated_animation_reports_damage(tmp_path, image_format):
    data = write_animation(tmp_path / "a", image_format).read_bytes()
    (tmp_path / "a").write_bytes(data[: len(data) // 2])
    with open_reader(tmp_path / "a") as reader:
        assert 0 < len(list(reader.iter_frames())) < 12
        assert "incomplete" in reader.damage


@pytest.mark.parametrize("sibling", ["nothing", "a video"])
def test_animations_in_directory_are_separate_inputs(tmp_path, sibling):
    paths = [write_animation(tmp_path / "1.png", "PNG"), write_animation(tmp_path / "2.png", "PNG")]
    paths.append(write_animation(tmp_path / "b.webp", "WEBP"))
    if sibling == "a video":
        paths.append(write_video(tmp_path / "c.mp4", iter_numbered_frames(2)))
    assert sorted(source.uri for source in find_inputs([tmp_path])) == list(map(str, paths))


@pytest.mark.parametrize("name", ["a.jpg", "a.mp4", "a"])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "MPO"])
def test_still_image_is_one_oriented_frame_regardless_of_suffix(tmp_path, image_format, name):
    exif = Image.Exif()
    exif[0x0112] = 3
    image = Image.fromarray(create_numbered_frame(77)[::-1, ::-1])
    preview_options = {"save_all": True, "append_images": [image]} if image_format == "MPO" else {}
    image.save(tmp_path / name, image_format, exif=exif, **preview_options)
    assert [read_frame_number(frame.pixels) for frame in read_all_frames(tmp_path / name)] == [77]
    write_video_masks(tmp_path / "out", tmp_path / name)
    assert not export(tmp_path / "out", "overlay", tmp_path / "to").failures


def test_video_with_image_suffix_is_decoded_as_video(tmp_path):
    write_video(tmp_path / "a.png", iter_numbered_frames(3), container="mp4")
    with (tmp_path / "b.jpg").open("wb") as mjpeg_file:
        for pixels in iter_numbered_frames(3):
            Image.fromarray(pixels).save(jpeg_buffer := io.BytesIO(), "JPEG")
            mjpeg_file.write(jpeg_buffer.getvalue())
    for name in ("a.png", "b.jpg"):
        frames = read_all_frames(tmp_path / name)
        assert [read_frame_number(frame.pixels) for frame in frames] == [0, 1, 2]


@pytest.mark.parametrize("image_format", ["BMP", "TIFF"])
def test_unsupported_image_format_is_rejected_with_conversion_hint(tmp_path, image_format):
    Image.fromarray(create_numbered_frame(0)).save(tmp_path / "a.jpg", image_format)
    with pytest.raises(InputError, match=r"it is an image .* Convert it to JPEG or PNG"):
        read_all_frames(tmp_path / "a.jpg")
