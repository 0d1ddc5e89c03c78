"""Tests that data set exports are consistent with each other and valid for training."""

import json
from fractions import Fraction

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco_mask

from tests.clips import iter_numbered_frames, write_video
from tests.export.test_videos import decode_video
from tests.tables import (
    METADATA,
    create_box_mask,
    create_mask_row,
    create_two_subject_mask,
    write_job_record,
    write_video_masks,
)
from uvos_stream.config import read_yaml
from uvos_stream.errors import UsageError
from uvos_stream.export.datasets import COCO_FILE
from uvos_stream.export.id_maps import assign_pixel_values
from uvos_stream.export.polygon import trace_components, trace_polygon
from uvos_stream.export.run import export
from uvos_stream.masks.writer import write_rows

cell_masks = arrays(bool, (5, 6), elements=st.booleans()).filter(np.any)


def write_videos_with_masks(table_directory, directory, names, frame_count=4, **options):
    for name in names:
        write_video_masks(
            table_directory,
            write_video(directory / f"{name}.mp4", iter_numbered_frames(frame_count)),
            **options,
        )


def read_splits(directory):
    """Return the image stems of `train` and of `val`."""
    dataset_config = read_yaml(directory / "data.yaml")
    splits = []
    for split in ("train", "val"):
        lines = (directory / dataset_config[split]).read_text().splitlines()
        assert all((directory / line).is_file() for line in lines)
        splits.append({(directory / line).stem for line in lines})
    return splits


def get_video_names(stems):
    return {stem.rpartition("_")[0] for stem in stems}


def decode_polygons(polygons, height, width):
    return coco_mask.decode(coco_mask.frPyObjects(polygons, height, width)).any(2)


def test_class_indices_and_video_ids_are_stable_across_exports(
    tmp_path, table_directory, output_path
):
    write_job_record(table_directory, find=["person", "zebra", "bus"])
    write_videos_with_masks(table_directory, tmp_path, "a", labels={1: "bus"})
    write_videos_with_masks(table_directory, tmp_path, "b", labels={1: "person"})
    write_videos_with_masks(
        table_directory, tmp_path, "c", 6, create_mask=create_two_subject_mask, labels={2: "no"}
    )
    expected_names = ["person", "zebra", "bus", "no", "subject"]
    for name, class_index, video_id in (("a", 2, 1), ("b", 0, 2)):
        for format_name in ("yolo", "coco"):
            export(
                table_directory, format_name, output_path / name, where=f"video LIKE '%/{name}.mp4'"
            )
        assert read_yaml(output_path / name / "data.yaml")["names"] == expected_names
        assert (output_path / name / f"labels/{name}_00000.txt").read_text().split()[0] == str(
            class_index
        )
        dataset = json.loads((output_path / name / COCO_FILE).read_text())
        assert [category["name"] for category in dataset["categories"]] == expected_names
        assert {entry["category_id"] for entry in dataset["annotations"]} == {class_index + 1}
        assert {image["video_id"] for image in dataset["images"]} == {video_id}


def test_yolo_split_is_by_video_and_stable_across_exports(tmp_path, table_directory, output_path):
    write_videos_with_masks(table_directory, tmp_path, "abcdefghij", 2)
    export(table_directory, "yolo", output_path / "all")
    train_videos, val_videos = map(get_video_names, read_splits(output_path / "all"))
    assert (len(train_videos), len(val_videos), train_videos & val_videos) == (8, 2, set())
    export(
        table_directory,
        "yolo",
        output_path / "subset",
        where=f"frame = 1 AND video NOT LIKE '%/{min(train_videos)}.mp4'",
    )
    assert list(map(get_video_names, read_splits(output_path / "subset"))) == [
        train_videos - {min(train_videos)},
        val_videos,
    ]
    export(table_directory, "yolo", output_path / "all", val_share=0.5, overwrite=True)
    assert list(map(len, read_splits(output_path / "all"))) == [10, 10]
    pattern = f".*/[{''.join(train_videos)}].mp4"
    export(
        table_directory,
        "yolo",
        output_path / "train-only",
        where=f"regexp_full_match(video, '{pattern}')",
    )
    assert list(map(len, read_splits(output_path / "train-only"))) == [12, 4]


def test_yolo_splits_single_video_by_time(tmp_path, table_directory, output_path):
    write_videos_with_masks(table_directory, tmp_path, "a", 10)
    export(table_directory, "yolo", output_path)
    assert read_splits(output_path) == [
        {f"a_{frame:05}" for frame in range(8)},
        {"a_00008", "a_00009"},
    ]
    export(table_directory, "yolo", output_path, where="frame < 2", overwrite=True)
    assert read_splits(output_path) == [{"a_00000"}, {"a_00001"}]
    export(table_directory, "yolo", output_path, val_share=0, overwrite=True)
    assert list(map(len, read_splits(output_path))) == [10, 0]
    result = export(table_directory, "yolo", output_path, where="frame = 3", overwrite=True)
    assert result.warnings == ["The data set has one image, so its val split is empty."]


@pytest.mark.parametrize(
    ("format_name", "options"),
    [
        ("yolo", {"val_share": 1}),
        ("yolo", {"val_share": float("nan")}),
        ("coco", {"val_share": 0.1}),
        ("yolo", {"polygons": True}),
        ("overlay", {"style": "fill"}),
        ("redact", {"style": "smear"}),
    ],
)
def test_export_rejects_invalid_format_option(
    clip_path, table_directory, output_path, format_name, options
):
    with pytest.raises(UsageError, match=r"--val-share|--polygons|style"):
        export(table_directory, format_name, output_path, **options)


def test_coco_polygons_decode_with_frpyobjects(tmp_path, table_directory, output_path):
    rows = write_video_masks(
        table_directory,
        write_video(tmp_path / "a.mp4", iter_numbered_frames(6)),
        create_two_subject_mask,
    )
    export(table_directory, "coco", output_path, where="frame = 5", polygons=True)
    annotations = json.loads((output_path / COCO_FILE).read_text())["annotations"]
    for annotation, subject in zip(annotations, rows[5].subjects, strict=True):
        assert np.array_equal(decode_polygons(annotation["segmentation"], 64, 112), subject.mask())


@settings(max_examples=100, derandomize=True, deadline=None)
@given(cell_masks, st.sampled_from([1, 3]))
def test_component_polygons_rasterise_to_original_mask(cells, scale):
    mask = np.kron(cells, np.ones((scale, scale), bool))
    polygons = trace_components(create_mask_row("a", 0, mask).subjects[0])
    vertices = [polygon.ravel().tolist() for polygon in polygons]
    assert np.array_equal(decode_polygons(vertices, *mask.shape), mask)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(cell_masks)
def test_trace_polygon_covers_mask_and_adds_only_thin_lines(cells):
    mask = np.kron(cells, np.ones((8, 8), bool))
    polygon = trace_polygon(create_mask_row("a", 0, mask).subjects[0])
    rasterised_mask = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [polygon], 1)
    assert rasterised_mask[mask].all()
    assert not cv2.erode(rasterised_mask * ~mask, np.ones((4, 4), np.uint8), borderValue=0).any()


def test_id_above_254_maps_to_same_pixel_value_across_exports(
    tmp_path, table_directory, output_path
):
    def draw_ids(*arguments):
        return np.array([0, 1, 300])[create_two_subject_mask(*arguments)]

    rows = write_video_masks(
        table_directory, write_video(tmp_path / "a.mp4", iter_numbered_frames(6)), draw_ids
    )
    for name, where in (("all", None), ("single", "id = 300")):
        assert (
            export(table_directory, "png", output_path / name, ids=True, where=where).failures == []
        )
        mapping = json.loads((output_path / name / "a/ids.json").read_text())
        assert mapping[-1] == {"value": 2, "id": 300, "first_frame": 4, "last_frame": 5}
        values = np.asarray(Image.open(output_path / name / "a/00005.png"))
        assert np.array_equal(values == 2, rows[5].id_map() == 300)


@pytest.mark.parametrize("seed", range(3))
def test_concurrent_subjects_get_distinct_pixel_values(seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 2000, 600).tolist()
    frame_ranges = {
        index + 1: range(start, start + rng.integers(1, 300)) for index, start in enumerate(starts)
    }
    values = assign_pixel_values(frame_ranges)
    assert all(values[subject_id] == subject_id for subject_id in range(1, 255))
    use_counts = np.zeros((255, 2300), int)
    for subject_id, frames in frame_ranges.items():
        use_counts[values[subject_id], frames] += 1
    assert use_counts.max() == 1


def test_frame_number_padding_widens_above_99999_in_every_export(table_directory, output_path):
    rows = [
        create_mask_row("live://camera/a", frame, create_box_mask(0, 16, 16))
        for frame in (9, 99_999, 100_000)
    ]
    write_rows(str(table_directory), rows, METADATA)
    export(table_directory, "png", output_path / "all")
    export(table_directory, "png", output_path / "early", where="frame = 9")
    assert sorted(path.stem for path in output_path.glob("all/*/*")) == [
        "000009",
        "099999",
        "100000",
    ]
    assert [path.stem for path in output_path.glob("early/*/*")] == ["000009"]


@pytest.mark.parametrize("format_name", ["overlay", "cutout"])
def test_export_preserves_long_frame_gap_with_10_mhz_time_base(
    tmp_path, table_directory, output_path, format_name
):
    def set_time_base(stream):
        stream.time_base = Fraction(1, 10_000_000)

    clip_path = write_video(
        tmp_path / "a.mp4",
        iter_numbered_frames(26),
        frame_rate=Fraction(1, 10),
        configure_stream=set_time_base,
    )
    write_video_masks(table_directory, clip_path)
    result = export(table_directory, format_name, output_path, where="time_s < 15 OR time_s > 235")
    assert result.failures == []
    assert decode_video(result.path)[0] == pytest.approx([0, 10, 240, 250])


def test_unmatched_label_condition_warning_lists_available_labels(
    tmp_path, table_directory, output_path
):
    write_videos_with_masks(table_directory, tmp_path, "a")
    for format_name in ("coco", "csv", "redact"):
        [warning] = export(
            table_directory, format_name, output_path / format_name, where="label = 'dog'"
        ).warnings
        assert warning.startswith("The table has no labels")
    write_videos_with_masks(table_directory, tmp_path, "b", labels={1: "dogs"})
    [warning] = export(table_directory, "png", output_path / "png", where="label = 'dog'").warnings
    assert warning == "No rows match --where. The table's labels are: dogs."


def test_overlay_draws_id_tag_above_subject(tmp_path, table_directory, output_path):
    clip_path = write_video(tmp_path / "a.mp4", [np.full((360, 640, 3), 128, np.uint8)] * 2)
    write_video_masks(
        table_directory, clip_path, lambda frame, *size: create_box_mask(0, *size) * (1, 88)[frame]
    )
    images = decode_video(export(table_directory, "overlay", output_path).path)[1]
    tag_masks = [np.abs(image[:118] - 128).max(2) > 40 for image in images]
    one_digit_width, two_digit_width = (tag_mask.any(0).sum() for tag_mask in tag_masks)
    assert 10 < one_digit_width < two_digit_width < 40
    for image, tag_mask in zip(images, tag_masks, strict=True):
        assert np.ptp(image[:118].mean(2)[tag_mask]) > 50
