import subprocess
import sys
from dataclasses import astuple

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco

from uvos_stream.crf.postprocess import to_row
from uvos_stream.settings import CrfSettings
from uvos_stream.structures import (
    BoxXYXY,
    CropLogits,
    FrameInfo,
    MaskEstimate,
    SubjectLogits,
    compute_iou,
)
from uvos_stream.structures.rle import encode_rle_patch

FRAME_BOX = BoxXYXY(0, 0, 160, 120)


def create_disc_mask(centre_x):
    return cv2.circle(np.zeros((120, 160), np.uint8), (centre_x, 60), 30, 1, -1).astype(bool)


def refine_to_row(logits, backend, scale=1, transparent_rle=None):
    pixels = np.where(create_disc_mask(80)[..., None], (200, 40, 40), (30, 90, 160)).astype(
        np.uint8
    )
    info = FrameInfo(
        0, 0, 0, 0.0, 120 * scale, 160 * scale, cut=True, transparent_rle=transparent_rle
    )
    layers = enumerate(np.float32(logits).reshape(-1, 120, 160), 1)
    subjects = tuple(SubjectLogits(key, FRAME_BOX, layer, 1 / key) for key, layer in layers)
    estimate = MaskEstimate(info, 0.9, CropLogits(FRAME_BOX, FRAME_BOX, pixels, subjects))
    return to_row(estimate, "clip", CrfSettings(backend=backend))


def test_subject_masks_exclude_transparent_pixels():
    transparent_rle = encode_rle_patch(np.ones((240, 190), bool), 130, 0, 240, 320)
    logits = np.where([create_disc_mask(50), create_disc_mask(120)], 8, -8)
    row = refine_to_row(logits, "fast", 2, transparent_rle)
    opaque_row = refine_to_row(logits, "fast", 2)
    assert [subject.id for subject in row.subjects] == [1]
    assert row.area == row.mask()[:, :130].sum() == opaque_row.mask()[:, :130].sum()


@pytest.mark.parametrize("backend", ["fast", "dense"])
def test_crf_aligns_uncertain_boundary_with_colour_edge(backend):
    logits = 8 * cv2.GaussianBlur(create_disc_mask(83).astype(np.float32), (0, 0), 5) - 4
    baseline_iou, refined_iou = (
        compute_iou(refine_to_row(logits, name).mask(), create_disc_mask(80))
        for name in ("none", backend)
    )
    assert refined_iou > baseline_iou + 0.03


@pytest.mark.parametrize("backend", ["fast", "dense", "none"])
def test_crf_creates_no_subject_from_negative_logits(backend):
    row = refine_to_row(np.where(create_disc_mask(80), -2, -3), backend)
    assert (row.area, row.bbox, row.score) == (0, None, None)


def test_row_is_full_size_and_area_and_bbox_match_mask():
    row = refine_to_row(np.where(create_disc_mask(80), 2, -6), "none", scale=3)
    mask = row.mask()
    assert mask.shape == (360, 480)
    assert row.area == mask.sum() == pytest.approx(9 * create_disc_mask(80).sum(), rel=0.05)
    assert (row.bbox.x, row.bbox.y, row.bbox.w, row.bbox.h) == cv2.boundingRect(
        mask.astype(np.uint8)
    )


def test_adjacent_subjects_have_no_gap_between_masks():
    # Both subjects have slightly negative logits at their shared boundary.
    left_logits = 6 * np.tanh((80 - np.arange(160)) / 8) - 0.3
    row = refine_to_row(
        np.where(create_disc_mask(80), np.stack([left_logits, left_logits[::-1]])[:, None], -8),
        "none",
    )
    assert (row.mask() == create_disc_mask(80)).all()
    assert [subject.id for subject in row.subjects] == [1, 2]
    assert row.score == pytest.approx(0.75, abs=0.02)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.integers(0, 999), st.integers(1, 5), st.sampled_from([1, 2, 3]))
def test_subject_masks_partition_row_mask(seed, subject_count, scale):
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:120, :160]
    circles = rng.uniform((0, 0, 3), (160, 120, 40), (subject_count, 3))
    row = refine_to_row(
        [(radius - np.hypot(x - cx, y - cy)) for cx, cy, radius in circles], "fast", scale
    )
    masks = [subject.mask() for subject in row.subjects]
    assert (sum(masks) == row.mask()).all()
    assert row.area == sum(subject.area for subject in row.subjects) == row.mask().sum()
    for subject, mask in zip(row.subjects, masks, strict=True):
        assert astuple(subject.bbox) == cv2.boundingRect(mask.astype(np.uint8))


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 4), min_size=6, max_size=6), st.floats(0, 1))
def test_encode_rle_patch_matches_pycocotools_on_padded_mask(sizes, density):
    left, width, right, top, height, bottom = sizes
    patch = np.random.default_rng(sizes).random((height + 1, width + 1)) <= density
    full_mask = np.pad(patch, ((top, bottom), (left, right)))
    expected = coco.encode(np.asfortranarray(full_mask, np.uint8))["counts"].decode()
    assert encode_rle_patch(patch, left, top, *full_mask.shape) == expected


def test_cpu_worker_modules_do_not_import_torch():
    modules = "uvos_stream.crf.postprocess, uvos_stream.looks.batch_tracker, uvos_stream.models.cpu"
    code = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
