import pytest

from uvos_stream.errors import UsageError
from uvos_stream.labels.discovery import find_labelled_sequences


def create_files(root, paths):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def summarise_sequences(root, **options):
    return {
        sequence.name: (
            sequence.source and str(sequence.source.relative_to(root)),
            [*sequence.masks],
        )
        for sequence in find_labelled_sequences(root, **options)
    }


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a.MP4 a/00000.png a/00010.png b.mp4", {"a": ("a.MP4", [0, 10])}),
        ("a.mp4 a/0.png mask.mp4 mask/0.png", {"a": ("a.mp4", [0]), "mask": ("mask.mp4", [0])}),
        ("a/0.png a/._1.png masked/0.png", {"a": (None, [0]), "masked": (None, [0])}),
        ("videos/a.mp4 masks/a/3.png", {"a": ("videos/a.mp4", [3])}),
        ("a.mp4 masks/a/3.png", {"a": ("a.mp4", [3])}),
        ("frames/a/2.jpg frames/a/10.jpg masks/a/10.png", {"a": ("frames/a", [1])}),
        ("a/frames/1.png a/frames/2.png a/masks/2.png", {"a": ("a/frames", [1])}),
        ("a/1.jpg a/2.jpg a_masks/2.png b/2.jpg b_masks/2.png", {"a": ("a", [1]), "b": ("b", [0])}),
        ("a/0.jpg a/1.jpg a/1.png", {"a": ("a", [1])}),
        ("S-Image/x.jpg S-Image/y.jpg S-Mask/x.png", {"x": ("S-Image/x.jpg", [0])}),
        ("images/1.png gt/1.png", {"1": ("images/1.png", [0])}),
        ("x.jpg x.png", {"x": ("x.jpg", [0])}),
    ],
)
def test_directory_layouts_pair_masks_with_frames(tmp_path, paths, expected):
    create_files(tmp_path, paths)
    assert summarise_sequences(tmp_path) == expected


@pytest.mark.parametrize(
    ("edition", "line"),
    [("480p", "/JPEGImages/480p/b/00000.jpg /Annotations/480p/b/00000.png \r\n"), ("2017", "b\n")],
)
def test_davis_split_selects_sequences(tmp_path, edition, line):
    for name in "ab":
        create_files(
            tmp_path, f"JPEGImages/480p/{name}/00000.jpg Annotations/480p/{name}/00000.png"
        )
    create_files(tmp_path, f"ImageSets/{edition}/val.txt Annotations_unsupervised/480p/a/00000.png")
    (tmp_path / "ImageSets" / edition / "val.txt").write_text(line)
    assert summarise_sequences(tmp_path, split="val") == {"b": ("JPEGImages/480p/b", [0])}
    assert len(find_labelled_sequences(tmp_path)) == 2
    with pytest.raises(UsageError, match="no split test"):
        find_labelled_sequences(tmp_path, "test")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_split_list_accepts_comments_and_names_with_spaces(tmp_path, encoding):
    create_files(tmp_path, "a/0.png b/0.png ImageSets/val.txt")
    (tmp_path / "b").rename(tmp_path / "north gate")
    (tmp_path / "ImageSets/val.txt").write_text("# May 2024\r\n\r\nnorth gate \r\n", encoding)
    assert list(summarise_sequences(tmp_path, split="val")) == ["north gate"]


def test_split_list_in_legacy_encoding_is_rejected(tmp_path):
    create_files(tmp_path, "a/0.png ImageSets/val.txt")
    (tmp_path / "ImageSets/val.txt").write_text("café\n", "cp1252")
    with pytest.raises(UsageError, match=r"val\.txt is not UTF-8"):
        find_labelled_sequences(tmp_path, "val")


@pytest.mark.parametrize(
    "paths",
    [
        "images/x.jpg masks/x.png masks/unmatched.png",
        "frames/a/0.jpg masks/a/0.png masks/a/unmatched.png",
        "a.mp4 a/0.png a/unmatched.png",
    ],
)
def test_mask_without_frame_is_listed_as_unmatched(tmp_path, paths):
    create_files(tmp_path, paths)
    assert [
        path.name
        for sequence in find_labelled_sequences(tmp_path)
        for path in sequence.unmatched_masks
    ] == ["unmatched.png"]


def test_directory_without_masks_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="contains no masks"):
        find_labelled_sequences(tmp_path)
