import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from uvos_stream.errors import InputError, UsageError
from uvos_stream.labels.discovery import find_labelled_sequences
from uvos_stream.labels.mask_file import VOID_ID, read_ids

HEIGHT, WIDTH = 20, 30


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def create_square_annotation(x, side=6, **fields):
    return {"segmentation": [[x, 2, x + side, 2, x + side, 2 + side, x, 2 + side]], **fields}


def to_coco_rle(mask):
    counts = coco.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    return {"size": list(mask.shape), "counts": counts}


def write_coco_dataset(
    root, images, json_path="labels.json", image_directory="data", **extra_fields
):
    """Write a COCO data set under `root`. `images` is a list of (record, annotations) pairs."""
    document = {"images": [], "annotations": [], **extra_fields}
    for index, (record, annotations) in enumerate(images):
        record = {
            "id": index,
            "file_name": f"{index}.jpg",
            "height": HEIGHT,
            "width": WIDTH,
        } | record
        (image_path := root / image_directory / record["file_name"]).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (WIDTH, HEIGHT)).save(image_path)
        document["images"].append(record)
        document["annotations"] += [{"image_id": index} | annotation for annotation in annotations]
    (root / json_path).parent.mkdir(parents=True, exist_ok=True)
    (root / json_path).write_text(json.dumps(document))


def read_single_mask(root):
    (sequence,) = find_labelled_sequences(root)
    return read_ids(sequence.masks[0])


@pytest.mark.parametrize(
    ("json_path", "image_directory", "name"),
    [
        ("annotations/instances_train2017.json", "train2017", "7.jpg"),
        ("annotations/instances_default.json", "images/default", "7.png"),
        ("annotations/instances_default.json", "images", "7.jpg"),
        ("set/labels.json", "set/data", "7.png"),
        ("train/_annotations.coco.json", "train", "7.jpg"),
        ("annotations.json", "", "images/a/7.jpg"),
    ],
)
def test_coco_layouts_pair_labels_with_images(tmp_path, json_path, image_directory, name):
    write_coco_dataset(
        tmp_path, [({"file_name": name}, [create_square_annotation(2)])], json_path, image_directory
    )
    (sequence,) = find_labelled_sequences(tmp_path)
    assert (sequence.name, sequence.source) == ("7", tmp_path / image_directory / name)
    assert sequence.is_still
    assert read_ids(sequence.masks[0]).sum() == 36


@pytest.mark.parametrize("seed", range(5))
def test_rle_masks_round_trip(tmp_path, seed):
    ids = np.random.default_rng(seed).choice([0, 1, 2, 3, VOID_ID], (HEIGHT, WIDTH))
    edges = np.flatnonzero(np.diff((ids == VOID_ID).ravel("F"), prepend=False))
    counts = np.diff(edges, prepend=0, append=ids.size).tolist()
    crowd_annotation = {"iscrowd": 1, "segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}}
    write_coco_dataset(
        tmp_path,
        [
            (
                {},
                [
                    crowd_annotation,
                    *({"segmentation": to_coco_rle(ids == object_id)} for object_id in (1, 2, 3)),
                ],
            )
        ],
    )
    assert np.array_equal(read_single_mask(tmp_path), ids)


def test_smaller_object_is_drawn_on_top_and_box_only_object_is_void(tmp_path):
    box_annotation = {"segmentation": [], "bbox": [0, 0, 25, 20]}
    write_coco_dataset(
        tmp_path,
        [
            (
                {},
                [
                    create_square_annotation(4, side=3),
                    create_square_annotation(2, side=12),
                    box_annotation,
                ],
            )
        ],
    )
    assert read_single_mask(tmp_path)[3, [0, 3, 5, 27]].tolist() == [VOID_ID, 2, 1, 0]


@pytest.mark.parametrize(
    ("create_frame_fields", "create_track_fields", "expected_ids"),
    [
        (
            lambda index: {"video": "/a/ride.mp4", "frame": index},
            lambda track_id: {"track_id": track_id + 5},
            [6, 5],
        ),
        (
            lambda index: {"video_id": 4, "frame_id": index + 1},
            lambda track_id: {"track_id": track_id + 900},
            [1, 2],
        ),
        (lambda index: {}, lambda track_id: {"attributes": {"track_id": track_id}}, [1, 2]),
    ],
)
def test_track_ids_are_stable_across_frames(
    tmp_path, create_frame_fields, create_track_fields, expected_ids
):
    left_annotation = create_square_annotation(2, **create_track_fields(1))
    right_annotation = create_square_annotation(20, **create_track_fields(0))
    images = [
        (create_frame_fields(index) | {"file_name": f"f{index + 9}.jpg"}, annotations)
        for index, annotations in (
            (2, [right_annotation]),
            (0, [left_annotation, right_annotation]),
            (1, [right_annotation, left_annotation]),
        )
    ]
    write_coco_dataset(
        tmp_path,
        images,
        "annotations/instances_ride.json",
        "ride",
        videos=[{"id": 4, "name": "ride"}],
    )
    (video,) = find_labelled_sequences(tmp_path)
    assert (video.name, [path.stem for path in video.frames]) == ("ride", ["f9", "f10", "f11"])
    actual = [read_ids(path)[4, [4, 22]].tolist() for path in video.masks.values()]
    assert actual == [expected_ids, expected_ids, [0, expected_ids[1]]]


def test_sparse_export_preserves_frame_indices(tmp_path):
    write_coco_dataset(
        tmp_path,
        [
            ({"video": "a.mp4", "frame": index}, [create_square_annotation(2)] * (index < 9))
            for index in (3, 9)
        ],
    )
    (video,) = find_labelled_sequences(tmp_path)
    actual = {
        index: (video.frames[index].name, read_ids(path).max())
        for index, path in video.masks.items()
    }
    assert actual == {3: ("0.jpg", 1), 9: ("1.jpg", 0)}


def test_frames_with_multiple_untracked_objects_become_stills(tmp_path):
    write_coco_dataset(
        tmp_path,
        [
            (
                {"video": "a.mp4", "frame": index},
                [create_square_annotation(2), create_square_annotation(20)],
            )
            for index in (0, 1)
        ],
    )
    assert [sequence.is_still for sequence in find_labelled_sequences(tmp_path)] == [True, True]


def test_split_selects_file_and_subset_without_images_is_ignored(tmp_path):
    for subset in ("train2017", "val2017"):
        image = {"file_name": f"{subset}.jpg"}, [create_square_annotation(2)]
        write_coco_dataset(tmp_path, [image], f"annotations/instances_{subset}.json", subset)
    assert [sequence.name for sequence in find_labelled_sequences(tmp_path, "val")] == ["val2017"]
    (tmp_path / "val2017").rename(tmp_path / "elsewhere")
    assert [sequence.name for sequence in find_labelled_sequences(tmp_path)] == ["train2017"]


def test_labels_in_stored_orientation_are_rotated_with_image(tmp_path):
    write_coco_dataset(tmp_path, [({}, [create_square_annotation(2)])])
    stored_mask = read_single_mask(tmp_path)
    exif = Image.Exif()
    write_coco_dataset(tmp_path, [({"file_name": "rotated.jpg"}, [create_square_annotation(2)])])
    exif[0x0112] = 6
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "data/rotated.jpg", exif=exif)
    assert np.array_equal(read_single_mask(tmp_path), np.rot90(stored_mask, -1))


def test_mask_files_take_precedence_over_coco_labels(tmp_path):
    write_coco_dataset(
        tmp_path,
        [({"file_name": "x.jpg"}, [create_square_annotation(2)])],
        image_directory="images",
    )
    (tmp_path / "masks").mkdir()
    Image.new("L", (WIDTH, HEIGHT), 255).save(tmp_path / "masks/x.png")
    assert read_single_mask(tmp_path).all()


@pytest.mark.parametrize(
    ("record", "annotation", "message"),
    [
        (
            {"width": 60},
            create_square_annotation(2),
            r"0\.jpg: the labels are for 60x20 pixels, but .* is 30x20",
        ),
        ({}, {"segmentation": to_coco_rle(np.ones((5, 5)))}, "a mask is 5x5"),
        ({}, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [1, 2]}}, "do not add up"),
        ({}, {"segmentation": {"counts": ""}}, "has no 'size'"),
        ({}, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": [601, -1]}}, "do not add up"),
        ({}, {"segmentation": {"size": [HEIGHT, WIDTH], "counts": "55"}}, "do not add up"),
        ({}, create_square_annotation(2, side=1e6), r"coordinate 1e\+06, far outside"),
        ({}, {"segmentation": [[2, 2, 8, 2, 8, 8, 2]]}, "a list of polygons"),
        ({}, create_square_annotation(2, iscrowd="maybe"), "iscrowd must be 0 or 1"),
        ({"width": float("inf")}, create_square_annotation(2), "infinity"),
        (
            {"video": "a.mp4", "frame": 10**15},
            create_square_annotation(2),
            "over the limit of 10,000,000",
        ),
        ({}, create_square_annotation(2, image_id=9), "image_id 9, which is not in `images`"),
    ],
)
def test_invalid_labels_are_rejected_with_cause(tmp_path, record, annotation, message):
    write_coco_dataset(tmp_path, [(record, [annotation])])
    with pytest.raises(InputError, match=rf"labels\.json.*{message}"):
        find_labelled_sequences(tmp_path)


def test_duplicate_json_key_is_rejected(tmp_path):
    write_coco_dataset(tmp_path, [({}, [create_square_annotation(2)])])
    path = tmp_path / "labels.json"
    path.write_text(path.read_text().removesuffix("}") + ', "annotations": []}')
    with pytest.raises(InputError, match="'annotations' is repeated"):
        find_labelled_sequences(tmp_path)


@pytest.mark.parametrize(("iscrowd", "expected_id"), [("0", 1), ("False", 1), ("1", VOID_ID)])
def test_iscrowd_accepts_string_values(tmp_path, iscrowd, expected_id):
    write_coco_dataset(tmp_path, [({}, [create_square_annotation(2, iscrowd=iscrowd)])])
    assert read_single_mask(tmp_path).max() == expected_id


def test_string_frame_indices_sort_numerically(tmp_path):
    write_coco_dataset(
        tmp_path,
        [
            ({"video": "a", "frame_id": index}, [create_square_annotation(2)])
            for index in ("9", "10")
        ],
    )
    (video,) = find_labelled_sequences(tmp_path)
    assert [path.name for path in video.frames] == ["0.jpg", "1.jpg"]


def test_box_outside_image_marks_no_pixels_void(tmp_path):
    write_coco_dataset(tmp_path, [({}, [create_square_annotation(2), {"bbox": [-9, -9, 5, 5]}])])
    assert VOID_ID not in read_single_mask(tmp_path)


def test_missing_image_is_reported_with_path(tmp_path):
    write_coco_dataset(tmp_path, [({}, [create_square_annotation(2)]), ({}, [])])
    (tmp_path / "data/1.jpg").unlink()
    with pytest.raises(InputError, match=r"1 of the 2 images .* missing, such as .*data/1\.jpg"):
        find_labelled_sequences(tmp_path)


def test_dataset_with_only_boxes_is_rejected(tmp_path):
    write_coco_dataset(tmp_path, [({}, [{"bbox": [1, 1, 5, 5]}])])
    with pytest.raises(UsageError, match="contains no masks"):
        find_labelled_sequences(tmp_path)
