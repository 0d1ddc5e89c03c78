"""Tests that exports round-trip exactly, and never damage an existing file."""

import csv
import json
import shutil
import subprocess
from datetime import UTC, datetime
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from tests.browser import find_chromium
from tests.clips import iter_numbered_frames, read_frame_number, write_video
from tests.tables import (
    METADATA,
    create_box_mask,
    create_mask_row,
    write_failure_record,
    write_video_masks,
)
from uvos_stream.errors import UsageError
from uvos_stream.export.datasets import COCO_FILE
from uvos_stream.export.options import FORMATS, CutoutOptions
from uvos_stream.export.run import export
from uvos_stream.masks.source_frames import SourceFrameReader
from uvos_stream.masks.writer import write_rows
from uvos_stream.metrics.evaluate import evaluate_predictions


def create_noise_mask(frame, height, width):
    return np.random.default_rng(frame).random((height, width)) < frame % 4 / 3


def list_files(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


def test_png_masks_round_trip_exactly(tmp_path, table_directory, output_path):
    rows = write_video_masks(
        table_directory,
        write_video(tmp_path / "clip.mp4", iter_numbered_frames(12)),
        create_noise_mask,
    )
    export(table_directory, "png", output_path)
    for row in rows:
        assert np.array_equal(
            Image.open(output_path / "clip" / f"{row.frame:05d}.png"), row.mask() * 255
        )
    assert evaluate_predictions(table_directory, output_path).overall_metrics["jf_mean"] == 100


def test_coco_masks_round_trip_and_match_their_images(tmp_path, table_directory, output_path):
    rows = write_video_masks(
        table_directory,
        write_video(tmp_path / "clip.mp4", iter_numbered_frames(30)),
        create_noise_mask,
    )
    export(table_directory, "coco", output_path, where="frame % 3 = 0 AND status = 'done'")
    coco = COCO(output_path / COCO_FILE)
    assert [image["frame"] for image in coco.imgs.values()] == list(range(0, 30, 3))
    for image in coco.imgs.values():
        row = rows[image["frame"]]
        annotations = coco.imgToAnns[image["id"]]
        pixels = np.array(Image.open(output_path / "images/default" / image["file_name"]))
        assert read_frame_number(pixels) == row.frame
        actual_masks = [coco.annToMask(annotation).tolist() for annotation in annotations]
        assert actual_masks == [row.mask().tolist()][: row.area]


def test_csv_lists_every_input_and_escapes_formulas(tmp_path, table_directory, output_path):
    write_video_masks(
        table_directory, write_video(tmp_path / "=1+1.mp4", iter_numbered_frames(3)), root=tmp_path
    )
    write_failure_record(table_directory, '@b,"c".mp4', "it is empty")

    def export_csv_rows(where):
        export(table_directory, "csv", output_path, where=where, overwrite=True)
        with output_path.open(newline="") as file:
            return [(row["video"], row["frames"], row["cause"]) for row in csv.DictReader(file)]

    done_row = ("'=1+1.mp4", "3", "")
    failed_row = ('\'@b,"c".mp4', "0", "it is empty")
    assert export_csv_rows(None) == [done_row, failed_row]
    assert export_csv_rows("frame = 1") == [done_row]
    assert export_csv_rows("status = 'failed'") == [failed_row]


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text_by_tag = {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.text_by_tag.setdefault(self.tags[-1][0], []).append(data)


def test_report_sorts_by_doubt_lists_failures_and_escapes_html(tmp_path, table_directory):
    names = ["confident.mp4", "<img src=x onerror=alert(1)>.mp4"]
    for name, presence in zip(names, (0.99, 0.6), strict=True):
        path = write_video(tmp_path / name, iter_numbered_frames(20, cuts=[10]))
        write_video_masks(table_directory, path, root=tmp_path, presence=presence)
    write_failure_record(table_directory, "<script>.mp4", "it has <b>sound</b> only")
    export(table_directory, "report", tmp_path / "report.html")
    browser_command = [find_chromium(), "--headless", "--no-sandbox", "--dump-dom"]
    offline_flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    path_arguments = [
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "report.html").as_uri(),
    ]
    process = subprocess.run(
        [*browser_command, *offline_flags, *path_arguments], capture_output=True, timeout=120
    )
    page = PageParser(process.stdout.decode())
    assert page.text_by_tag["h3"] == names[::-1]
    assert page.text_by_tag["time"] == ["0:00.0 to 0:00.8"] * 2
    assert page.text_by_tag["td"] == ["<script>.mp4", "failed", "it has <b>sound</b> only"]
    sources = [attributes["src"][:15] for _, attributes in page.tags if "src" in attributes]
    assert sources == ["data:image/jpeg"] * 10
    assert [
        attributes["d"] for _, attributes in page.tags if attributes.get("class") == "cuts"
    ] == ["M105 0V100"] * 2


def test_output_names_are_unique_and_inside_output_directory(
    tmp_path, table_directory, output_path
):
    names = ["a/clip.mp4", "b/Clip.mp4", "a/clip.mov", "...mp4", "a\\..\\b.mp4", "é" * 120 + ".mp4"]
    first_path = write_video(tmp_path / "first.mp4", iter_numbered_frames(1))
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_video_masks(table_directory, shutil.copy(first_path, tmp_path / name))
    write_rows(
        str(table_directory),
        [create_mask_row("live://../../x", 0, create_box_mask(0, 8, 8))],
        METADATA,
    )
    initial_files = list_files(tmp_path)
    export(table_directory, "png", output_path)
    assert len({name.lower() for name in list_files(output_path)}) == len(names) + 1
    assert all(name.count("/") == 1 for name in list_files(output_path))
    assert [name for name in list_files(tmp_path) if not name.startswith("to/")] == initial_files


@pytest.mark.parametrize("format_name", FORMATS)
def test_export_replaces_existing_file_only_with_overwrite(
    clip_path, table_directory, output_path, format_name
):
    export(table_directory, format_name, output_path, where="id = 1")
    existing_path = (
        output_path if output_path.is_file() else output_path / list_files(output_path)[-1]
    )
    existing_path.write_text("existing content")
    with pytest.raises(UsageError, match="--overwrite"):
        export(table_directory, format_name, output_path, where="id = 1")
    assert existing_path.read_text() == "existing content"
    export(table_directory, format_name, output_path, where="id = 1", overwrite=True)
    assert existing_path.read_bytes() != b"existing content"


def test_export_rejects_unsafe_or_unwritable_path_despite_overwrite(
    tmp_path, clip_path, table_directory, output_path
):
    output_path.mkdir()
    (output_path / "clip").symlink_to(tmp_path)
    for format_name, destination, message in [
        ("overlay", clip_path.parent, "an input"),
        ("csv", clip_path, "an input"),
        ("png", output_path, "is a symlink to a path outside"),
        ("report", table_directory / "report.html", "inside the mask table"),
        ("csv", output_path, "is a directory"),
        ("csv", table_directory, "is a directory"),
        ("overlay", clip_path, "not a writable directory"),
        ("png", "s3://bucket/masks", "Export to a disk"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(table_directory, format_name, destination, overwrite=True)


@pytest.mark.parametrize(
    ("format_name", "options", "message"),
    [
        ("png", {"where": "size > 3"}, "Columns of masks: video, frame"),
        ("png", {"where": "true; DROP VIEW masks"}, "Columns of masks"),
        ("coco", {"ids": True}, "for --format png"),
        ("redact", {}, "--find person"),
        ("cutout", {"cutout_options": CutoutOptions("h264")}, "no transparency"),
        ("png", {"cutout_options": CutoutOptions(grow=2)}, "for --format cutout"),
        ("cutout", {"cutout_options": CutoutOptions(feather=float("nan"))}, "--feather must be"),
        ("cutout", {"cutout_options": CutoutOptions(background="grean")}, "not a colour"),
    ],
)
def test_invalid_options_raise_before_writing_output(
    clip_path, table_directory, output_path, format_name, options, message
):
    with pytest.raises(UsageError, match=message):
        export(table_directory, format_name, output_path, **options)
    assert not output_path.exists()


def test_interrupted_export_keeps_existing_file_and_removes_temporary_file(
    clip_path, table_directory, output_path, monkeypatch
):
    expected_bytes = export(table_directory, "overlay", output_path).path.read_bytes()
    original_read_layers = SourceFrameReader.read_layers

    def read_layers_or_interrupt(reader, row):
        if row.frame == 9:
            raise KeyboardInterrupt
        return original_read_layers(reader, row)

    monkeypatch.setattr(SourceFrameReader, "read_layers", read_layers_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(table_directory, "overlay", output_path, overwrite=True)
    assert [path.read_bytes() for path in output_path.iterdir()] == [expected_bytes]


@pytest.mark.parametrize("format_name", ["overlay", "cutout", "coco", "png"])
def test_export_skips_changed_input_and_writes_other_videos(
    tmp_path, clip_path, table_directory, output_path, format_name
):
    write_video_masks(table_directory, shutil.copy(clip_path, tmp_path / "other.mp4"))
    write_video(clip_path, iter_numbered_frames(12, cuts=[0]))
    result = export(table_directory, format_name, output_path)
    assert [f"{clip_path}: it has changed" in failure for failure in result.failures] == [True]
    assert result.videos == 1
    assert not [name for name in list_files(output_path) if "clip" in name]
    if format_name == "coco":
        assert len(json.loads((output_path / COCO_FILE).read_text())["images"]) == 12


def test_root_option_locates_moved_videos(tmp_path, table_directory, output_path):
    path = write_video(tmp_path / "old" / "day" / "clip.mp4", iter_numbered_frames(3))
    write_video_masks(table_directory, path, root=tmp_path / "old")
    assert export(table_directory, "overlay", tmp_path / "before").videos == 1
    (tmp_path / "old").rename(tmp_path / "new")
    assert export(table_directory, "png", tmp_path / "pngs").videos == 1
    assert "--root" in export(table_directory, "overlay", output_path).failures[0]
    assert (
        export(table_directory, "overlay", output_path, root=tmp_path / "new").path
        == output_path / "clip.mp4"
    )


def test_live_recording_supports_only_formats_without_source_frames(
    tmp_path, table_directory, output_path
):
    rows = [
        create_mask_row("live://camera/noon-1", frame, create_box_mask(frame, 64, 112))
        for frame in (0, 2)
    ]
    write_rows(str(table_directory), rows, METADATA, [datetime.now(UTC)] * 2)
    export(table_directory, "png", output_path)
    assert list_files(output_path) == ["camera-noon-1/00000.png", "camera-noon-1/00002.png"]
    assert export(table_directory, "report", tmp_path / "report.html").failures == []
    assert "stores no frames" in export(table_directory, "overlay", output_path).failures[0]


def test_export_reads_table_and_video_from_bucket(tmp_path, output_path, minio, bucket):
    source = minio.upload_file(
        write_video(tmp_path / "a.mp4", iter_numbered_frames(12)), f"{bucket}/a [1]%20#.mp4"
    )
    write_video_masks(f"{bucket}/my masks", source)
    result = export(f"{bucket}/my masks", "overlay", output_path, where="area > 0 AND frames = 12")
    assert (result.failures, list_files(output_path)) == ([], ["a [1]%20#.mp4"])
