import numpy as np
import pytest

from uvos_stream.looks.seam import Seam, covers, match


def create_box_mask(left, width=4):
    mask = np.zeros((6, 60), bool)
    mask[1:5, left : left + width] = True
    return mask


@pytest.mark.parametrize("seed", range(10))
def test_match_pairs_subjects_regardless_of_keys_and_visible_positions(seed):
    rng = np.random.default_rng(seed)
    previous_keys = rng.permutation(20)[:6].tolist()
    next_keys = rng.permutation(20)[:6].tolist()

    def create_overlap_masks(keys, shift):
        visible_positions = [[*np.flatnonzero(rng.random(5) < 0.5), 5] for _ in keys]
        return Seam.of(
            {
                key: {
                    position: create_box_mask(8 * index + position + shift)
                    for position in visible_positions[index]
                }
                for index, key in enumerate(keys)
            }
        )

    previous_masks = create_overlap_masks(previous_keys[:5], 0)
    next_masks = create_overlap_masks(next_keys, 1)
    assert match(previous_masks, next_masks) == dict(
        zip(next_keys[:5], previous_keys, strict=False)
    )
    assert covers(previous_masks, next_masks)
    assert not covers(next_masks, previous_masks)


def test_match_pairs_crossing_subjects_by_trajectory():
    rightward_track, leftward_track = (
        {position: create_box_mask(10 + direction * 2 * (position - 2)) for position in range(4)}
        for direction in (1, -1)
    )
    assert match(
        Seam.of({1: rightward_track, 2: leftward_track}),
        Seam.of({1: leftward_track, 2: rightward_track}),
    ) == {1: 2, 2: 1}


def test_match_assigns_merged_mask_to_only_one_subject():
    previous_masks = Seam.of({1: {0: create_box_mask(0)}, 2: {0: create_box_mask(4, 5)}})
    next_masks = Seam.of({7: {0: create_box_mask(0, 9)}})
    assert match(previous_masks, next_masks) == {7: 2}
    assert not covers(previous_masks, next_masks)


def test_match_rejects_low_iou_and_masks_from_different_frames():
    previous_masks = Seam.of({1: {0: create_box_mask(0)}})
    assert not match(
        previous_masks, Seam.of({1: {0: create_box_mask(3)}, 2: {1: create_box_mask(0)}})
    )
    assert covers(Seam(), previous_masks)


def test_overlap_masks_round_trip_through_rle():
    mask = np.random.default_rng(0).random((24, 40)) < 0.5
    assert np.array_equal(Seam.of({3: {12: mask}}).masks()[3][12], mask)
