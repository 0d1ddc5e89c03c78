import cv2
import numpy as np
import pytest

from tests.trackers import (
    FULL_VIEW_SETTINGS,
    InMemoryReader,
    create_passing_subject_frames,
    load_cockatoo_frames,
    load_tracker_components,
    run_batch_tracker,
)
from uvos_stream.looks.batch_tracker import BatchTracker
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.structures import Frame


def create_multi_shot_reader():
    """Return a reader with motion, static frames, a one-frame shot, an empty shot and a resize."""
    frames = load_cockatoo_frames()
    black_frame = np.zeros_like(frames[0])
    portrait_frames = [frame[:, 100:220] for frame in frames[60:72]]
    images = [*frames[:20], *[frames[20]] * 40, frames[90], *[black_frame] * 6, *portrait_frames]
    return InMemoryReader(images, cuts=(60, 61, 67), frame_rate=8)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"window.sampling": "video", "window.frames": 3},
        {"model": "manet"},
        {"model": "manet", "window.renew": 25},
    ],
    ids=str,
)
def test_per_block_trackers_match_single_tracker(overrides):
    overrides = overrides | {"looks.per_second": 2, "looks.wide_per_second": 1}
    expected, _ = run_batch_tracker(create_multi_shot_reader(), overrides)
    assert [row.frame for row in expected] == list(range(79))
    assert expected[5].area > 0
    actual, _ = run_batch_tracker(create_multi_shot_reader(), overrides, tracker_per_block=True)
    assert actual == expected


def test_per_block_trackers_share_manet_reference_in_long_shot():
    reader = InMemoryReader(load_cockatoo_frames(), frame_rate=8)
    overrides = {"model": "manet", "looks.per_second": 2, "looks.skip_unchanged": False}
    assert (
        run_batch_tracker(reader, overrides, tracker_per_block=True)[0]
        == run_batch_tracker(reader, overrides)[0]
    )


def test_tracker_encodes_each_view_once_and_only_at_keyframes():
    _, runtime = run_batch_tracker(InMemoryReader(load_cockatoo_frames()[:36], frame_rate=48))
    assert set(runtime.encode_counts.values()) == {1}
    assert len(runtime.encode_counts) < 24


def test_shot_masks_are_independent_of_previous_shot():
    frames = load_cockatoo_frames()
    first_rows, _ = run_batch_tracker(InMemoryReader(frames[:10] + frames[50:60], cuts=[10]))
    second_rows, _ = run_batch_tracker(InMemoryReader(frames[80:90] + frames[50:60], cuts=[10]))
    assert [row.rle for row in first_rows[10:]] == [row.rle for row in second_rows[10:]]
    assert first_rows[9].subjects[0].id != first_rows[10].subjects[0].id


def test_skip_unchanged_reduces_encoder_calls_on_static_scene():
    noise = np.random.default_rng(0).integers(0, 3, (54, 180, 320, 3), np.uint8)
    reader = InMemoryReader(list(load_cockatoo_frames()[0] // 2 + noise))
    rows, skipping_runtime = run_batch_tracker(reader)
    _, baseline_runtime = run_batch_tracker(reader, {"looks.skip_unchanged": False})
    assert all(row.area for row in rows)
    assert 3 * len(skipping_runtime.encode_counts) < len(baseline_runtime.encode_counts)


@pytest.mark.parametrize("noise_std", [0, 6, 14])
def test_change_detection_ignores_noise_and_detects_small_object(noise_std):
    rng = np.random.default_rng(noise_std)
    scene = cv2.resize(load_cockatoo_frames()[0], (960, 540))

    def create_noisy_frame(image):
        noise = rng.normal(rng.uniform(-6, 6), noise_std, (540, 960, 1))
        return RoiFrame(Frame(None, (image * 0.8 + 25 + noise).clip(0, 255).astype(np.uint8)), None)

    reference_frame = create_noisy_frame(scene)
    for x, y in rng.integers(0, 500, (5, 2)):
        assert create_noisy_frame(scene).is_unchanged_from(reference_frame)
        changed_scene = scene.copy()
        # This region is smaller and has less contrast than any object that the model detects.
        changed_scene[y : y + 24, x : x + 18] ^= 32
        assert not create_noisy_frame(changed_scene).is_unchanged_from(reference_frame)


def test_black_frames_have_no_subject():
    rows, _ = run_batch_tracker(InMemoryReader([np.zeros((90, 160, 3), np.uint8)] * 5))
    assert [(row.area, row.bbox, row.score) for row in rows] == [(0, None, None)] * 5
    assert all(row.presence < 0.5 for row in rows)


def test_tracker_detects_subject_visible_only_between_detection_keyframes():
    rows, _ = run_batch_tracker(
        InMemoryReader(create_passing_subject_frames(9, range(2, 7))), FULL_VIEW_SETTINGS
    )
    assert [bool(row.area) for row in rows] == [False] * 2 + [True] * 5 + [False] * 2


def test_pixels_outside_roi_do_not_affect_rows():
    frames = load_cockatoo_frames()[:7]
    modified_frames = [
        np.hstack([np.full((180, 80, 3), 30 * index, np.uint8), frame[:, 80:]])
        for index, frame in enumerate(frames)
    ]
    rows, _ = run_batch_tracker(InMemoryReader(frames), {"roi": [0.25, 0, 0.75, 1]})
    assert (
        rows == run_batch_tracker(InMemoryReader(modified_frames), {"roi": [0.25, 0, 0.75, 1]})[0]
    )
    assert all(row.bbox.x >= 80 and row.width == 320 for row in rows)


@pytest.mark.parametrize("shape", [(1, 1), (2, 400), (301, 3), (33, 17)])
def test_tracker_accepts_any_frame_shape(shape):
    images = list(np.random.default_rng(0).integers(0, 255, (4, *shape, 3), np.uint8))
    rows, _ = run_batch_tracker(InMemoryReader(images))
    assert [row.mask().shape for row in rows] == [shape] * 4


def test_tracker_skips_undecodable_frames():
    rows, _ = run_batch_tracker(
        InMemoryReader(load_cockatoo_frames()[:14], missing_positions={0, 6, 9, 13}),
        {"model": "manet"},
    )
    assert [row.frame for row in rows] == [1, 2, 3, 4, 5, 7, 8, 10, 11, 12]


def test_tracker_frame_buffer_is_bounded():
    runtime, model, settings = load_tracker_components()
    reader = InMemoryReader([load_cockatoo_frames()[0]] * 720)
    schedule = LookSchedule(model, settings, 24)
    tracker = BatchTracker(runtime, schedule, 0, 720, 720)
    buffer_sizes = []
    for frame in schedule.read(reader, 0, 720):
        tracker.push([frame])
        buffer_sizes.append(len(tracker.frames))
    assert max(buffer_sizes) <= 144 + 72 // schedule.cue_gap + schedule.lead_out
