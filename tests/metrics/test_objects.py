from itertools import permutations

import numpy as np
import pytest

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.metrics.frame import compute_boundary_f
from uvos_stream.metrics.objects import score_sequence
from uvos_stream.structures import compute_iou


def draw_random_boxes(rng, ids):
    id_maps = np.zeros((3, 24, 24), np.uint8)
    for id_map in id_maps:
        for object_id in ids:
            y, x, height, width = rng.integers(0, [20, 20, 12, 12])
            id_map[y : y + height, x : x + width] = object_id
    return id_maps


@pytest.mark.parametrize("seed", range(20))
def test_score_matches_brute_force_best_assignment(seed):
    rng = np.random.default_rng(seed)
    predictions = draw_random_boxes(rng, range(1, seed % 5 + 1))
    ground_truth = draw_random_boxes(rng, [1, 2, 3, VOID_ID])
    gt_ids = sorted(set(ground_truth.flat) - {0, VOID_ID})
    ids = sorted(set(predictions[ground_truth != VOID_ID]) - {0})
    ids += [99] * (len(gt_ids) - len(ids))

    def compute_jf(gt_id, object_id):
        frames = zip(
            predictions == object_id, ground_truth == gt_id, ground_truth != VOID_ID, strict=True
        )
        return 50 * np.mean([compute_iou(*frame) + compute_boundary_f(*frame) for frame in frames])

    expected = max(
        np.mean(list(map(compute_jf, gt_ids, assignment, strict=True)))
        for assignment in permutations(ids, len(gt_ids))
    )
    assert score_sequence(zip(predictions, ground_truth, strict=True)).metrics[
        "jf_mean"
    ] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ids", "expected_switches"), [([4, 4, 0, 4], 0), ([4, 0, 0, 300], 1), ([4, 5, 4, 4], 2)]
)
def test_id_switches_count_changes_of_matched_id(ids, expected_switches):
    ground_truth = np.array([[1, 1, 0]])
    assert (
        score_sequence((ground_truth * object_id, ground_truth) for object_id in ids).id_switches
        == expected_switches
    )


def test_sequence_without_ground_truth_objects_has_no_metrics():
    score = score_sequence([(np.eye(3, dtype=int), np.zeros((3, 3), int))])
    assert (score.metrics, score.predicted_id_count) == ({}, 1)
