"""Tests that still images are separate inputs and video frames are one, regardless of names."""

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.clips import (
    create_background,
    create_numbered_frame,
    iter_numbered_frames,
    read_all_frames,
    read_sample_frames,
    write_video,
)
from tests.tables import write_video_masks
from uvos_stream import segment
from uvos_stream.errors import InputError
from uvos_stream.export.run import export
from uvos_stream.live.client.capture import open_capture
from uvos_stream.video.inputs import find_inputs


def write_images(directory, images, name="IMG_{:04}.JPG", interval_s=None):
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, pixels in enumerate(images):
        exif = Image.Exif()
        if interval_s is not None:
            capture_time = f"2024:05:01 10:00:{int(index * interval_s):02}"
            exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
        paths.append(directory / name.format(index))
        Image.fromarray(pixels).save(paths[-1], exif=exif)
    return list(map(str, paths))


def create_unrelated_images(image_count):
    return [create_background(seed, 90, 160) for seed in range(image_count)]


def iter_catalogue_images(image_count):
    """Yield `image_count` images, each of a different object centred on a white background."""
    for seed in range(image_count):
        corners = np.random.default_rng(seed).integers((45, 15), (115, 75), (7, 2), np.int32)
        object_mask = cv2.fillPoly(np.zeros((90, 160), np.uint8), [cv2.convexHull(corners)], 1)
        yield np.where(object_mask[..., None], create_background(seed, 90, 160), np.uint8(255))


def list_inputs(*names, **kwargs):
    """Return the `video` values of the inputs in `names`, and the count of ignored files."""
    inputs = find_inputs(names, **kwargs)
    return [source.video for source in inputs], inputs.ignored_file_count


STILL_IMAGE_WRITERS = {
    "camera file names": lambda directory: write_images(directory, create_unrelated_images(9)),
    "frame file names": lambda directory: write_images(
        directory, create_unrelated_images(9), "{:05}.png"
    ),
    "browser download names": lambda directory: write_images(
        directory, create_unrelated_images(3), "download ({}).jfif"
    ),
    "two images": lambda directory: write_images(directory, create_unrelated_images(2)),
    "one image": lambda directory: write_images(directory, create_unrelated_images(1)),
    "bursts": lambda directory: write_images(
        directory, np.repeat(create_unrelated_images(10), 3, 0)
    ),
    "trail camera": lambda directory: write_images(
        directory, iter_numbered_frames(9), interval_s=5
    ),
    "product catalogue": lambda directory: write_images(directory, iter_catalogue_images(9)),
    "mixed sizes": lambda directory: write_images(
        directory, [create_numbered_frame(0, 64 + 8 * index) for index in range(5)]
    ),
    "two similar among unrelated": lambda directory: (
        write_images(directory, iter_numbered_frames(2))
        + [
            write_images(directory, create_unrelated_images(1), name)[0]
            for name in ("cat.jpg", "dog.png", "eel.webp")
        ]
    ),
}


@pytest.mark.parametrize("scenario", STILL_IMAGE_WRITERS)
def test_still_images_are_separate_inputs(tmp_path, scenario):
    paths = STILL_IMAGE_WRITERS[scenario](tmp_path / "card" / "DCIM")
    for name in ("card", "card/DCIM", "card/DCIM/*", "**/*.*"):
        assert list_inputs(tmp_path / name) == (paths, 0)


def iter_moving_circle_frames(image_count):
    for index in range(image_count):
        yield cv2.circle(
            np.zeros((90, 160, 3), np.uint8), (20 + 6 * index, 45), 14, (250, 60, 0), -1
        )


@pytest.mark.parametrize(
    "create_frames",
    [
        lambda: read_sample_frames(24, 90, 160),
        lambda: iter_numbered_frames(2),
        lambda: iter_numbered_frames(30, cuts=(2, 15)),
        lambda: iter_moving_circle_frames(20),
    ],
)
def test_continuous_frames_with_camera_file_names_form_one_video(tmp_path, create_frames):
    write_images(tmp_path, create_frames(), interval_s=1 / 24)
    write_images(tmp_path, create_unrelated_images(1), "poster.jpg")
    assert list_inputs(tmp_path) == ([str(tmp_path)], 1)


def test_images_next_to_video_are_ignored_unless_selected_by_glob(tmp_path):
    paths = write_images(tmp_path, create_unrelated_images(3))
    write_images(tmp_path / "Thumbnails", create_unrelated_images(2))
    clip_path = write_video(tmp_path / "clip.mp4", iter_numbered_frames(2))
    assert list_inputs(tmp_path) == ([str(clip_path)], 5)
    assert list_inputs(tmp_path / "*.JPG") == (paths, 0)


def test_existing_table_keeps_still_images_as_one_video(tmp_path):
    directory = tmp_path / "card"
    table_directory = tmp_path / "out"
    write_images(directory, iter_numbered_frames(6), interval_s=5)
    write_video_masks(table_directory, directory)
    assert not export(table_directory, "coco", tmp_path / "to").failures
    assert len(list((tmp_path / "to/images/default").glob("card_*"))) == 6
    summary = segment(directory, table_directory, dry_run=True, overwrite=True)
    assert [outcome.video for outcome in summary.outcomes] == [str(directory)]
    assert all(frame.info.cut for frame in read_all_frames(directory))


def test_open_capture_rejects_directory_of_still_images(tmp_path):
    write_images(tmp_path, create_unrelated_images(3))
    with pytest.raises(InputError, match="contains still images"):
        open_capture(str(tmp_path))
