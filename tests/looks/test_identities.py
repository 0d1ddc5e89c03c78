"""Stability of subject ids and selection, in scenes composited from DAVIS training clips."""

import cv2
import numpy as np
import pytest

import uvos_stream as uvos
from tests.clips import read_first_frames, write_video
from tests.trackers import (
    FULL_VIEW_SETTINGS,
    InMemoryReader,
    composite_scene,
    run_batch_tracker,
    run_live_tracker,
)
from uvos_stream import iter_rows
from uvos_stream.looks import find, linker
from uvos_stream.structures import compute_iou

FRAME_RATE = 8


def find_matching_ids(rows, ground_truth, instance_id):
    """Return the id that matches `instance_id`, or None, in each frame where it is 70% visible."""
    max_area = max(np.count_nonzero(id_map == instance_id) for id_map in ground_truth)
    return [
        next(
            (
                subject.id
                for subject in row.subjects
                if compute_iou(subject.mask(), id_map == instance_id) > 0.5
            ),
            None,
        )
        for row, id_map in zip(rows, ground_truth, strict=True)
        if np.count_nonzero(id_map == instance_id) > 0.7 * max_area
    ]


def assert_stable_unique_ids(rows, ground_truth, warmup_frames=0):
    id_sets = [
        set(find_matching_ids(rows, ground_truth, index + 1)[warmup_frames:])
        for index in range(np.max(ground_truth))
    ]
    assert all(len(id_set) == 1 for id_set in id_sets), id_sets
    assert len(set.union(*id_sets) - {None}) == len(id_sets), id_sets


@pytest.mark.parametrize("model", ["rgbl", "manet"])
@pytest.mark.parametrize("run_tracker", [run_batch_tracker, run_live_tracker])
def test_crossing_subjects_keep_ids(cutout_factory, background_image, run_tracker, model):
    trajectories = [((10 + 10 * index, 110), (330 - 12 * index, 70)) for index in range(26)]
    images, ground_truth = composite_scene(
        trajectories, [cutout_factory("bear", 70), cutout_factory("hike", 130)], background_image
    )
    rows, _ = run_tracker(
        InMemoryReader(images, frame_rate=FRAME_RATE), FULL_VIEW_SETTINGS | {"model": model}
    )
    # The live tracker needs two keyframes to detect a fixed camera, which disables its filtering
    # of bystanders.
    assert_stable_unique_ids(
        rows, ground_truth, warmup_frames=3 * (run_tracker is run_live_tracker)
    )


def test_subject_keeps_id_after_occlusion_across_block_boundary(
    cutout_factory, background_image, tmp_path
):
    trajectories = [
        ((20 + 4 * index, 100) if not 40 <= index < 56 else None,) for index in range(72)
    ]
    images, ground_truth = composite_scene(
        trajectories, [cutout_factory("bear", 70)], background_image
    )
    rows = list(
        iter_rows(write_video(tmp_path / "clip.mp4", images, frame_rate=FRAME_RATE), threads=1)
    )
    assert_stable_unique_ids(rows, ground_truth)
    assert not any(row.area for row in rows[40:56])


def test_subject_entering_just_before_block_boundary_keeps_id(
    cutout_factory, background_image, tmp_path
):
    trajectories = [
        ((min(6 * index - 200, 130), 100) if index >= 46 else None,) for index in range(72)
    ]
    images, ground_truth = composite_scene(
        trajectories, [cutout_factory("bear", 70)], background_image
    )
    rows = list(
        iter_rows(write_video(tmp_path / "clip.mp4", images, frame_rate=FRAME_RATE), threads=1)
    )
    assert_stable_unique_ids(rows, ground_truth)


@pytest.mark.parametrize(
    ("video", "background_subject_count"),
    [("davis17/unlabelled/dancing.mp4", 0), ("everyday/classroom.mp4", 4)],
)
def test_selection_excludes_background_crowd_but_includes_small_group(
    cutout_factory, davis_directory, video, background_subject_count
):
    background = read_first_frames(davis_directory.parent / video, 1)[0]
    images, ground_truth = composite_scene(
        [((120 + 7 * index, 55),) for index in range(7)], [cutout_factory("hike", 150)], background
    )
    rows, _ = run_batch_tracker(InMemoryReader(images, frame_rate=FRAME_RATE), FULL_VIEW_SETTINGS)
    assert_stable_unique_ids(rows, ground_truth)
    assert (
        len({subject.id for row in rows for subject in row.subjects})
        == 1 + background_subject_count
    )


def test_selection_includes_large_truncated_object_during_slow_pan(
    cutout_factory, background_image
):
    car_cutout = cutout_factory("car-turn", 110)
    padded_background = cv2.copyMakeBorder(background_image, 0, 0, 0, 20, cv2.BORDER_REFLECT)
    left = background_image.shape[1] - car_cutout.shape[1] + 25
    (image,), (id_map,) = composite_scene([((left, 60),)], [car_cutout], padded_background)
    images, ground_truth = (
        [array[:, 2 * index :][:, : -20 + 2 * index] for index in range(7)]
        for array in (image, id_map)
    )
    rows, _ = run_batch_tracker(InMemoryReader(images, frame_rate=FRAME_RATE), FULL_VIEW_SETTINGS)
    assert_stable_unique_ids(rows, ground_truth)


def test_stopped_subject_keeps_id_when_new_subject_enters_minutes_later(
    cutout_factory, background_image, tmp_path
):
    trajectories = [
        ((min(12 * index - 40, 150), 40), (14 * (index - 240), 100) if index >= 240 else None)
        for index in range(256)
    ]
    images, ground_truth = composite_scene(
        trajectories,
        [cutout_factory("car-turn", 36), cutout_factory("hike", 120)],
        background_image,
    )
    rows = list(iter_rows(write_video(tmp_path / "clip.mp4", images, frame_rate=2), threads=1))
    assert_stable_unique_ids(rows, ground_truth)


def test_subject_limit_drops_least_prominent_subject(cutout_factory, background_image):
    cutouts = [
        cutout_factory("bear", 80),
        cutout_factory("hike", 130),
        cutout_factory("flamingo", 50),
    ]
    images, ground_truth = composite_scene(
        [((20 + offset, 90), (220 - offset, 60), (320, 30 + offset)) for offset in range(0, 24, 3)],
        cutouts,
        background_image,
    )
    reader = InMemoryReader(images, frame_rate=FRAME_RATE)
    assert_stable_unique_ids(run_batch_tracker(reader, FULL_VIEW_SETTINGS)[0], ground_truth)
    for run_tracker in (run_batch_tracker, run_live_tracker):
        rows, _ = run_tracker(reader, FULL_VIEW_SETTINGS | {"subjects.most": 2})
        assert {len(row.subjects) for row in rows} == {2}
        assert set(find_matching_ids(rows, ground_truth, 3)) == {None}


def test_track_limit_logs_warning_when_it_drops_likely_subject(
    two_subject_scene, monkeypatch, tmp_path, caplog
):
    images = two_subject_scene[0][:2]
    clip = write_video(tmp_path / "a.mp4", images, frame_rate=FRAME_RATE)

    def is_limit_reported(settings):
        caplog.clear()
        list(uvos.iter_rows(clip, settings=settings))
        segmenter = uvos.Segmenter(settings=settings)
        for image in images:
            segmenter.segment(image)
        assert caplog.text.count("were left out") == 2 * segmenter.left_out
        return segmenter.left_out

    assert not is_limit_reported({})
    assert is_limit_reported({"subjects.most": 1})
    for module, name, limit in ((linker, "SPARE_TRACKS", -31), (find, "MAX_THINGS", 1)):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, limit)
            assert is_limit_reported({})


def test_selection_ignores_moving_text_overlay(cutout_factory, background_image):
    images, ground_truth = composite_scene(
        [((60, 60),)] * 16, [cutout_factory("elephant", 120)], background_image
    )
    for index, image in enumerate(images):
        cv2.putText(image, "@someone", (280, 30 + 8 * index), 0, 0.7, (255, 255, 255), 2)
    rows, _ = run_batch_tracker(InMemoryReader(images, frame_rate=FRAME_RATE), FULL_VIEW_SETTINGS)
    assert_stable_unique_ids(rows, ground_truth)
    assert not any(row.mask()[:, 280:].any() for row in rows)
