import numpy as np
import pytest
from PIL import Image

from pseudo_labels.choices import SubjectSelection, read_selections
from pseudo_labels.coco_instances import build_coco_id_map
from pseudo_labels.duts_instances import build_duts_id_map
from pseudo_labels.video_instances import fit_to_ground_truth, iter_video_id_maps
from uvos_stream.labels.mask_file import VOID_ID, read_ids
from uvos_stream.structures.rle import encode_rle

IMAGE_SIZE = {"height": 100, "width": 100}


def create_box_mask(x, y, width, height):
    mask = np.zeros((100, 100), bool)
    mask[y : y + height, x : x + width] = True
    return mask


def create_image_record(*labelled_masks, ground_truth=None):
    detections = [
        {"label": label, "score": 0.9, "rle": encode_rle(mask)} for label, mask in labelled_masks
    ]
    if ground_truth is not None:
        for detection, (_, mask) in zip(detections, labelled_masks, strict=True):
            detection["in_truth"] = ground_truth[mask].mean()
    return IMAGE_SIZE | {"alone": False, "things": detections}


def create_video_record(*masks):
    track = {"label": "person", "confirmed": 1, "checked": 1}
    return IMAGE_SIZE | {
        "frames": [0],
        "tracks": [track | {"rle": {"0": encode_rle(mask)}} for mask in masks],
    }


def get_roles(id_map):
    return [instance.role for instance in id_map.instances]


def test_coco_id_map_assigns_roles_by_area_and_merges_accessories(tmp_path):
    person_mask = create_box_mask(0, 0, 30, 60)
    backpack_mask = create_box_mask(30, 10, 8, 8)
    masks_by_label = {
        "dog": create_box_mask(50, 0, 20, 20),
        "cat": create_box_mask(80, 0, 5, 5),
        "bed": create_box_mask(0, 65, 100, 35),
    }
    record = create_image_record(
        ("person", person_mask), ("backpack", backpack_mask), *masks_by_label.items()
    )
    build_coco_id_map(record).write_png(tmp_path / "m.png")
    assert np.array_equal(read_ids(tmp_path / "m.png") == 1, person_mask | backpack_mask)
    with Image.open(tmp_path / "m.png") as image:
        assert image.text == {
            "roles": "subject,unsure,bystander,scenery",
            "animate": "1,1,1,0",
            "rough": "1,1,1,1",
        }


def test_duts_id_map_splits_ground_truth_into_detected_instances():
    rider_mask = create_box_mask(40, 10, 15, 30)
    horse_mask = create_box_mask(20, 40, 60, 40)
    car_mask = create_box_mask(0, 0, 12, 12)
    labelled_masks = (
        ("horse", horse_mask),
        ("person", rider_mask),
        ("person", create_box_mask(40, 10, 15, 10)),
        ("car", car_mask),
    )
    id_map = build_duts_id_map(
        create_image_record(*labelled_masks, ground_truth=rider_mask | horse_mask),
        rider_mask | horse_mask,
    )
    assert get_roles(id_map) == ["subject", "subject", "parked"]
    assert np.array_equal(id_map.ids, horse_mask + 2 * rider_mask + 3 * car_mask)


def test_duts_id_map_ignores_detection_of_object_part():
    ground_truth = create_box_mask(20, 20, 60, 60)
    id_map = build_duts_id_map(
        create_image_record(("cup", create_box_mask(20, 20, 20, 20)), ground_truth=ground_truth),
        ground_truth,
    )
    assert np.array_equal(id_map.ids, ground_truth)
    assert id_map.instances[0].is_animate is None


@pytest.mark.parametrize("seed", range(20))
def test_duts_subjects_cover_ground_truth_exactly(seed):
    rng = np.random.default_rng(seed)
    masks = [create_box_mask(*rng.integers(10, 50, 4)) for _ in range(4)]
    ground_truth = masks[0] | create_box_mask(*rng.integers(10, 50, 4))
    id_map = build_duts_id_map(
        create_image_record(*(("person", mask) for mask in masks), ground_truth=ground_truth),
        ground_truth,
    )
    assert np.array_equal(
        (id_map.ids > 0) & (id_map.ids <= get_roles(id_map).count("subject")), ground_truth
    )


def test_fit_to_ground_truth_reshapes_subjects_or_marks_void():
    record = create_video_record(
        create_box_mask(70, 70, 9, 9), create_box_mask(0, 0, 10, 10), create_box_mask(10, 0, 10, 10)
    )
    ((_, id_map),) = iter_video_id_maps(record, [[1, 2]], include_background=True)
    assert get_roles(id_map) == ["subject", "bystander"]
    overlapping_mask = create_box_mask(2, 0, 25, 12)
    disjoint_mask = create_box_mask(40, 40, 9, 9)
    background_ids = 2 * create_box_mask(70, 70, 9, 9)
    assert np.array_equal(
        fit_to_ground_truth(id_map, overlapping_mask).ids, overlapping_mask + background_ids
    )
    assert np.array_equal(
        fit_to_ground_truth(id_map, disjoint_mask).ids, VOID_ID * disjoint_mask + background_ids
    )


def test_match_subjects_resolves_reordered_tracks_by_anchor():
    selection = SubjectSelection("train", [[1]], [[0, 0, 0, 20, 20], [0, 50, 50, 70, 70]])
    reordered_record = create_video_record(
        create_box_mask(51, 50, 20, 20), create_box_mask(0, 0, 20, 20)
    )
    assert selection.match_subjects(reordered_record) == [[0]]
    unmatched_record = create_video_record(
        create_box_mask(0, 0, 20, 20), create_box_mask(80, 80, 9, 9)
    )
    assert selection.match_subjects(unmatched_record) is None


def test_selected_track_indices_are_unique_and_have_anchors():
    for name, selection in read_selections().items():
        track_indices = [index for group in selection.subjects for index in group]
        assert len(set(track_indices)) == len(track_indices), name
        assert max(track_indices) < len(selection.anchors), name
