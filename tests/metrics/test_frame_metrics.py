import math

import cv2
import numpy as np
import pytest

from uvos_stream.metrics.davis import summarise_sequence
from uvos_stream.metrics.frame import compute_boundary_f, compute_flicker
from uvos_stream.structures import compute_iou


def compute_reference_f(mask, ground_truth):
    """Return F by its definition, dilating the full-frame boundaries with a disk."""
    radius = math.ceil(0.008 * math.hypot(*mask.shape))
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disk = (x * x + y * y <= radius * radius).astype(np.uint8)
    boundaries = []
    for region in (mask, ground_truth):
        padded = np.pad(region, (0, 1), mode="edge")
        boundaries.append(
            (region != padded[1:, :-1]) | (region != padded[:-1, 1:]) | (region != padded[1:, 1:])
        )
    precision, recall = (
        cv2.dilate(reference.view(np.uint8), disk)[boundary].mean()
        for boundary, reference in (boundaries, boundaries[::-1])
    )
    return 2 * precision * recall / (precision + recall) if precision + recall else 0


@pytest.mark.parametrize("seed", range(20))
def test_boundary_f_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(30, 700, 2).tolist()
    noise = rng.normal(size=(6, 6))
    mask, ground_truth = (
        cv2.resize(noise + rng.normal(0, 0.2, (6, 6)), size) > seed / 20 for _ in range(2)
    )
    assert compute_boundary_f(np.asfortranarray(mask), ground_truth) == pytest.approx(
        compute_reference_f(mask, ground_truth)
    )


@pytest.mark.parametrize("compute_metric", [compute_iou, compute_boundary_f])
def test_metric_handles_empty_masks_and_ignores_void_pixels(compute_metric):
    empty_mask = np.zeros((20, 20), bool)
    square_mask = empty_mask.copy()
    square_mask[5:9, 5:9] = True
    assert compute_metric(empty_mask, empty_mask) == 1
    assert compute_metric(square_mask, empty_mask) == 0
    assert compute_metric(empty_mask, square_mask) == 0
    assert compute_metric(square_mask, empty_mask, ~square_mask) == 1


def test_flicker_is_zero_for_steady_motion_and_one_for_dropout():
    moving_masks = [np.roll(np.arange(30)[None] < 10, offset) for offset in (0, 2, 4)]
    assert compute_flicker(*moving_masks) == 0
    assert compute_flicker(moving_masks[0], np.zeros((1, 30), bool), moving_masks[0]) == 1


def test_decay_is_correct_for_more_than_256_frames():
    scores = [1.0] * 500 + [0.25] * 500
    metrics = summarise_sequence(scores, scores)
    assert (metrics["j_decay"], metrics["j_recall"], metrics["f_mean"]) == (75, 50, 62.5)
