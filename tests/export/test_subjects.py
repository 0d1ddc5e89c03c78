"""Tests of per-subject exports: data sets loaded by third-party tools, clips and cutouts."""

import json
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import supervision as sv
from PIL import Image, ImageCms
from pycocotools.coco import COCO

from tests.clips import iter_numbered_frames, read_frame_number, write_video
from tests.export.test_videos import create_quadrant_frames, decode_video, run_export
from tests.tables import create_two_subject_mask, write_video_masks
from uvos_stream.export.datasets import COCO_FILE
from uvos_stream.export.options import CutoutOptions
from uvos_stream.export.run import export

DATUMARO_PYTHON = Path(__file__).parents[2] / ".datumaro/bin/python"


@pytest.fixture
def rows(tmp_path, table_directory):
    """The rows of `a.mp4`. The table also contains `b.mp4`, with the same masks."""
    clip_paths = [
        write_video(tmp_path / name, iter_numbered_frames(10)) for name in ("b.mp4", "a.mp4")
    ]
    return [
        write_video_masks(
            table_directory, clip_path, create_two_subject_mask, labels={2: "red car"}
        )
        for clip_path in clip_paths
    ][-1]


def test_subject_condition_filters_by_label_and_per_subject_area(
    rows, table_directory, output_path
):
    export(
        table_directory,
        "png",
        output_path,
        ids=True,
        where="label = 'red car' AND area < 600 AND status = 'done'",
    )
    assert sorted(path.name for path in (output_path / "a").iterdir()) == [
        f"0000{frame}.png" for frame in (4, 5, 6, 7)
    ]
    with Image.open(output_path / "a/00005.png") as image:
        assert (image.mode, image.getpalette()[6:9]) == ("P", [0, 128, 0])
        assert np.array_equal(image, 2 * (rows[5].id_map() == 2))


def test_overlay_draws_only_selected_subject(rows, table_directory, output_path):
    export(table_directory, "overlay", output_path, where="id = 2")
    _, images, _ = decode_video(output_path / "a.mp4")
    difference = np.abs(images[0] - list(iter_numbered_frames(5))[4]).max(2)
    assert difference[rows[4].id_map() == 2].mean() > 3 * difference[rows[4].id_map() == 1].mean()


def test_coco_and_yolo_load_in_pycocotools_and_supervision(
    rows, table_directory, output_path, tmp_path
):
    export(table_directory, "coco", output_path / "coco")
    export(table_directory, "yolo", output_path / "yolo")
    coco = COCO(output_path / "coco" / COCO_FILE)
    actual = [
        (annotation["track_id"], coco.cats[annotation["category_id"]]["name"])
        for annotation in coco.imgToAnns[6]
    ]
    assert actual == [(1, "subject"), (2, "red car")]
    path_arguments = [
        str(output_path / name) for name in ("coco/images/default", f"coco/{COCO_FILE}")
    ]
    coco_dataset = sv.DetectionDataset.from_coco(*path_arguments, force_masks=True)
    path_arguments = [
        str(output_path / "yolo" / name) for name in ("images", "labels", "data.yaml")
    ]
    for dataset in (coco_dataset, sv.DetectionDataset.from_yolo(*path_arguments, force_masks=True)):
        assert len(dataset) == 20
        for path, image, detections in dataset:
            row = rows[read_frame_number(image)]
            assert Path(path).stem.endswith(f"_{row.frame:05d}")
            assert [dataset.classes[class_id] for class_id in detections.class_id] == [
                subject.label or "subject" for subject in row.subjects
            ]
            for mask, subject in zip(detections.mask, row.subjects, strict=True):
                max_error = 0.04 * subject.area * (dataset is not coco_dataset)
                assert (mask ^ subject.mask()).sum() <= max_error
    coco_dataset.as_yolo(str(tmp_path / "i"), str(tmp_path / "l"), str(tmp_path / "data.yaml"))
    assert len(list((tmp_path / "i").iterdir())) == 20


@pytest.mark.skipif(
    not DATUMARO_PYTHON.exists(), reason="Datumaro is not installed: run make tools"
)
def test_datumaro_detects_and_loads_coco_export(rows, table_directory, output_path):
    export(table_directory, "coco", output_path, where="frame = 5")
    code = """import json, sys, datumaro
print(json.dumps([
    [item.id, item.media.data.shape, sorted(
        [annotation.attributes["track_id"], int(annotation.image.sum())]
        for annotation in item.annotations if annotation.type.name == "mask"
    )]
    for item in datumaro.Dataset.import_from(sys.argv[1])
]))"""
    actual_items = json.loads(
        subprocess.check_output([DATUMARO_PYTHON, "-c", code, output_path]).splitlines()[-1]
    )
    expected_masks = [[subject.id, subject.area] for subject in rows[5].subjects]
    assert sorted(actual_items) == [
        [f"{name}_00005", [64, 112, 3], expected_masks] for name in "ab"
    ]


def test_clip_includes_skipped_frames_and_one_second_margin(tmp_path, table_directory, output_path):
    def draw_subjects(frame, height, width):
        return create_two_subject_mask(0, height, width) * (
            (48 <= frame <= 60) + 2 * (frame >= 108)
        )

    write_video_masks(
        table_directory,
        write_video(tmp_path / "a.mp4", iter_numbered_frames(120)),
        draw_subjects,
        fps=2,
    )
    assert export(table_directory, "clips", output_path).videos == 2
    for name, frames in (("a-1.mp4", range(24, 85)), ("a-2.mp4", range(84, 120))):
        times_s, images, _ = decode_video(output_path / name)
        assert list(map(read_frame_number, images)) == list(frames)
        assert times_s == pytest.approx(np.arange(len(frames)) / 24, abs=1e-3)


@pytest.mark.parametrize("codec", ["h264", "png"])
def test_cutout_supports_blur_image_and_looping_video_backgrounds(
    rows, tmp_path, table_directory, output_path, codec
):
    def export_with_background(background):
        options = CutoutOptions(codec, background=str(background))
        export(
            table_directory,
            "cutout",
            output_path,
            where="id = 1",
            cutout_options=options,
            overwrite=True,
        )
        if codec == "h264":
            return decode_video(output_path / "a.mp4")[1]
        return [
            np.asarray(Image.open(path), int)[..., :3]
            for path in sorted((output_path / "a").iterdir())
        ]

    images = export_with_background(write_video(tmp_path / "b.mkv", iter_numbered_frames(4)))
    assert list(map(read_frame_number, images)) == [0, 1, 2, 3] * 2 + [0, 1]
    Image.fromarray(create_quadrant_frames(1, 300, 200)[0]).save(tmp_path / "background.png")
    image = export_with_background(tmp_path / "background.png")[5]
    source_image = list(iter_numbered_frames(6))[5]
    assert np.abs(image[[2, 62], [2, 110]] - [(220, 30, 30), (220, 210, 30)]).max() < 12
    assert np.abs(image - source_image)[28:42, 26:54].mean() < 8
    assert (
        np.abs(np.diff(export_with_background("blur")[5][2], axis=0)).max()
        < 60
        < np.ptp(source_image[2])
    )


def test_export_restores_constant_frame_rate_from_matroska_timestamps(
    tmp_path, table_directory, output_path
):
    write_video_masks(
        table_directory,
        write_video(tmp_path / "a.mkv", iter_numbered_frames(48), frame_rate=Fraction(24000, 1001)),
    )
    times_s, _, _ = decode_video(run_export(table_directory, "overlay", output_path))
    assert np.diff(times_s) == pytest.approx([1001 / 24000] * 47, abs=1e-6)


@pytest.mark.parametrize("format_name", ["overlay", "cutout"])
def test_timecode_starts_at_first_exported_frame(
    tmp_path, table_directory, output_path, format_name
):
    def set_timecode(stream):
        stream.metadata["timecode"] = "10:20:30:20"

    write_video_masks(
        table_directory,
        write_video(tmp_path / "a.mov", iter_numbered_frames(12), configure_stream=set_timecode),
    )
    with av.open(
        str(run_export(table_directory, format_name, output_path, where="frame >= 6"))
    ) as container:
        assert container.streams.video[0].metadata["timecode"] == "10:20:31:02"


def test_overlay_deinterlaces_frames(tmp_path, table_directory, output_path):
    combed_frame = np.tile(np.uint8([40, 200])[:, None, None], (32, 112, 3))
    clip_path = write_video(
        tmp_path / "a.mp4", [combed_frame] * 3, options={"x264-params": "interlaced=1"}
    )
    write_video_masks(table_directory, clip_path)
    assert np.ptp(decode_video(clip_path)[1][0][2:12, 100]) > 100
    output_image = decode_video(run_export(table_directory, "overlay", output_path))[1][0]
    assert np.ptp(output_image[2:12, 100]) < 20


def test_image_icc_profile_is_converted_to_srgb(tmp_path, table_directory, output_path):
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Swapping the tags of the red and green primaries makes the profile render green as red.
    swapped_profile = (
        srgb_profile.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    )
    swapped_profile = swapped_profile.replace(
        "sRGB".encode("utf-16-be"), "swap".encode("utf-16-be")
    )
    Image.new("RGB", (112, 64), (0, 255, 0)).save(tmp_path / "a.png", icc_profile=swapped_profile)
    write_video_masks(table_directory, tmp_path / "a.png")
    export(table_directory, "yolo", output_path)
    assert Image.open(output_path / "images/a_00000.jpg").getpixel((9, 9)) == pytest.approx(
        (255, 0, 0), abs=4
    )
