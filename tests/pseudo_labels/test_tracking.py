import numpy as np

from pseudo_labels.tracking import MAX_LOST_FRAMES, build_track, count_confirmations, rank_seeds

EMPTY_MASK = np.zeros((20, 60), bool)


def create_square_mask(x):
    mask = EMPTY_MASK.copy()
    mask[5:15, x : x + 10] = True
    return mask


def create_detection(x, side=10, score=0.9, label="dog"):
    return {"label": label, "score": score, "xyxy": [x, 5, x + side, 5 + side]}


def test_build_track_stops_after_max_lost_frames():
    gap = [EMPTY_MASK] * MAX_LOST_FRAMES
    masks = [
        create_square_mask(0),
        *gap,
        create_square_mask(2),
        *gap,
        EMPTY_MASK,
        create_square_mask(4),
    ]
    track = build_track(enumerate(masks), [], is_fixed_camera=False)
    assert list(track) == [0, MAX_LOST_FRAMES + 1]


def test_build_track_drops_mask_that_duplicates_existing_track():
    masks = [create_square_mask(0), create_square_mask(30), create_square_mask(2)]
    track = build_track(enumerate(masks), [{1: create_square_mask(31)}], is_fixed_camera=False)
    assert list(track) == [0, 2]


def test_build_track_rejects_disjoint_box_only_for_fixed_camera():
    masks = list(enumerate([create_square_mask(0), create_square_mask(40)]))
    assert list(build_track(masks, [], is_fixed_camera=True)) == [0]
    assert list(build_track(masks, [], is_fixed_camera=False)) == [0, 1]


def test_rank_seeds_orders_by_score_and_area_and_drops_scenery_and_tiny_boxes():
    low_score_detection = create_detection(0, 14, score=0.7)
    small_detection = create_detection(0, 8)
    large_detection = create_detection(0)
    detections = {
        1: [low_score_detection, small_detection, create_detection(0, label="chair")],
        9: [create_detection(0, 1), large_detection],
    }
    assert rank_seeds(detections, EMPTY_MASK.size) == [
        (9, large_detection),
        (1, small_detection),
        (1, low_score_detection),
    ]


def test_count_confirmations_ignores_frames_outside_track():
    detections = {0: [create_detection(0)], 1: [create_detection(30)], 5: [create_detection(0)]}
    track = dict.fromkeys(range(3), create_square_mask(0))
    assert count_confirmations(track, detections) == {"confirmed": 1, "checked": 2}
