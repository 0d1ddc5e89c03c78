"""Tests of input discovery, on a local disk and in a bucket."""

import os

import pytest
from PIL import Image

from tests.clips import (
    create_numbered_frame,
    iter_numbered_frames,
    read_all_frames,
    read_frame_number,
    write_video,
)
from uvos_stream.errors import UsageError
from uvos_stream.storage.files import write_bytes
from uvos_stream.video.inputs import find_inputs, find_source


@pytest.fixture(params=["disk", "s3"])
def root_uri(request, tmp_path):
    return tmp_path.as_posix() if request.param == "disk" else request.getfixturevalue("bucket")


def create_files(root_uri, *names):
    for name in names:
        write_bytes(f"{root_uri}/{name}", b"x")


def find_video_names(root_uri, *names, **kwargs):
    sources = list(find_inputs([f"{root_uri}/{name}" for name in names], root=root_uri, **kwargs))
    assert [source.error_message for source in sources] == [None] * len(sources)
    return [source.video for source in sources]


def test_directory_yields_videos_and_counts_ignored_files(root_uri):
    video_names = ["B.MOV", "a/clip.mov", "a/clip.mp4", "b/clip.mp4"]
    ignored_names = ["notes.txt", "a/._clip.mp4", "a/clip.jpg", ".trash/old.mp4", "c/thumb1.jpg"]
    output_names = ["out/v-a/0.parquet", "out/overlay/clip.mp4", "old/_uvos/x.mp4"]
    create_files(root_uri, *video_names, *ignored_names, *output_names)
    inputs = find_inputs([root_uri], output_directory=f"{root_uri}/out")
    assert [source.video for source in inputs] == [f"{root_uri}/{name}" for name in video_names]
    assert inputs.ignored_file_count == len(ignored_names + output_names)


def test_bucket_directory_markers_are_ignored(bucket):
    create_files(bucket, "a/", "b.mp4/", "c.mp4")
    inputs = find_inputs([bucket])
    assert ([source.stem for source in inputs], inputs.ignored_file_count) == (["c"], 2)


def test_prefix_matches_only_complete_directory_name(root_uri):
    create_files(root_uri, "may/a.mp4", "maybe/b.mp4")
    assert find_video_names(root_uri, "may") == find_video_names(root_uri, "may/") == ["may/a.mp4"]


def test_explicit_file_is_an_input_regardless_of_name(root_uri):
    create_files(root_uri, "recording", ".hidden.bin")
    assert find_video_names(root_uri, "recording", ".hidden.bin") == ["recording", ".hidden.bin"]


@pytest.mark.parametrize(
    "name",
    ["a b.MP4", "100%20#1.mp4", "[1] *.MOV", 'it\'s "so"?.mp4', "猫 кот.mp4", "me@9:30+.mp4"],
)
def test_names_with_special_characters_are_found_and_decoded(root_uri, tmp_path_factory, name):
    clip_path = write_video(tmp_path_factory.mktemp("clip") / "a.mp4", iter_numbered_frames(2))
    write_bytes(f"{root_uri}/[x] y/{name}", clip_path.read_bytes())
    assert (
        find_video_names(root_uri, "[x] y")
        == find_video_names(root_uri, f"[x] y/{name}")
        == [f"[x] y/{name}"]
    )
    assert len(read_all_frames(f"{root_uri}/[x] y/{name}")) == 2


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.mp4", ["a.mp4"]),
        ("*/*.mp4", ["x/b.mp4"]),
        ("**/*.mp4", ["a.mp4", "x/b.mp4", "x/y/c.mp4"]),
        ("x/?.m[o]v", ["x/d.mov"]),
        ("*/y", ["x/y/c.mp4"]),
    ],
)
def test_glob_expands_to_matching_videos(root_uri, pattern, expected):
    create_files(root_uri, "a.mp4", "._a.mp4", "x/b.mp4", "x/d.mov", "x/y/c.mp4")
    assert find_video_names(root_uri, pattern) == expected


def test_duplicate_inputs_are_deduplicated(root_uri):
    create_files(root_uri, "x/a.mp4")
    assert find_video_names(root_uri, "x", "x/a.mp4", "**") == ["x/a.mp4"]


@pytest.mark.parametrize(
    ("name", "expected_error"),
    [
        ("missing.mp4", "no such file"),
        ("*.avi", "no video matches"),
        ("notes", "contains no video"),
    ],
)
def test_name_without_videos_yields_source_with_error(root_uri, name, expected_error):
    create_files(root_uri, "notes/a.txt")
    (source,) = find_inputs([f"{root_uri}/{name}"])
    assert expected_error in source.error_message


def test_numbered_images_form_one_video_in_natural_order(root_uri, tmp_path_factory):
    image_path = tmp_path_factory.mktemp("frames") / "a.png"
    for frame_number in (1, 2, 10):
        Image.fromarray(create_numbered_frame(frame_number)).save(image_path)
        write_bytes(f"{root_uri}/take.2/f{frame_number}.PNG", image_path.read_bytes())
    create_files(root_uri, "take.2/poster.jpg", "take.2/f1x/notes.txt")
    assert find_video_names(root_uri, "") == ["take.2"]
    assert find_source("take.2", root=root_uri).stem == "take.2"
    frames = read_all_frames(f"{root_uri}/take.2")
    assert [read_frame_number(frame.pixels) for frame in frames] == [1, 2, 10]


def test_sibling_images_and_label_directories_are_ignored(root_uri):
    create_files(
        root_uri, "card/1.jpg", "card/2.jpg", "card/3.mp4", "cat.mp4", "cat/0.png", "cat/1.png"
    )
    expected = ["card/3.mp4", "cat.mp4"]
    assert (
        find_video_names(root_uri, "")
        == find_video_names(root_uri, "*")
        == find_video_names(root_uri, "card", "cat", "cat.mp4")
        == expected
    )


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_input_list_accepts_bom_and_any_line_ending(root_uri, line_ending):
    create_files(root_uri, "a.mp4", "b c.mp4")
    write_bytes(
        f"{root_uri}/list.txt",
        f"\ufeff{root_uri}/a.mp4{line_ending}{line_ending}b c.mp4{line_ending}".encode(),
    )
    assert find_video_names(root_uri, from_list=f"{root_uri}/list.txt") == ["a.mp4", "b c.mp4"]


def test_relative_names_resolve_against_working_directory(tmp_path, monkeypatch):
    create_files(tmp_path, "data/a.mp4")
    monkeypatch.chdir(tmp_path)
    assert [source.video for source in find_inputs(["./data/../data"])] == [
        f"{tmp_path}/data/a.mp4"
    ]
    assert [source.video for source in find_inputs(["data/*"], root="data")] == ["a.mp4"]


def test_invalid_arguments_are_rejected_before_listing(tmp_path):
    with pytest.raises(UsageError, match="not inside --root"):
        find_inputs([tmp_path / "database/a.mp4"], root=tmp_path / "data")
    with pytest.raises(UsageError, match="Cannot read the list"):
        find_inputs([], from_list=tmp_path / "missing.txt")
    with pytest.raises(UsageError, match="no input"):
        find_inputs([])


def test_symlinks_are_followed_and_cycles_terminate(tmp_path):
    create_files(tmp_path, "store/a.mp4", "in/b.mp4")
    for name, target in {"more": "../store", "loop": ".", "missing.mp4": "nowhere"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    has_error_by_video = {
        source.video: bool(source.error_message)
        for source in find_inputs([tmp_path / "in"], root=tmp_path)
    }
    assert has_error_by_video == {"in/b.mp4": False, "in/missing.mp4": True, "in/more/a.mp4": False}


def test_non_utf8_name_fails_without_affecting_other_inputs(tmp_path):
    create_files(tmp_path, "a.mp4", os.fsdecode(b"caf\xe9.mp4"))
    valid_source, invalid_source = find_inputs([tmp_path])
    assert valid_source.error_message is None
    assert "not UTF-8" in invalid_source.error_message
    assert invalid_source.video.encode().endswith(b".mp4")


def test_sources_are_yielded_before_listing_completes(tmp_path):
    create_files(tmp_path, "a/1.mp4", "b/1.mp4")
    sources = iter(find_inputs([tmp_path], root=tmp_path))
    assert next(sources).video == "a/1.mp4"
    create_files(tmp_path, "b/2.mp4")
    assert [source.video for source in sources] == ["b/1.mp4", "b/2.mp4"]
