"""Tests that cut detection finds real cuts, and ignores motion and lighting changes."""

from itertools import pairwise

import cv2
import numpy as np
import pytest

from tests.clips import create_background, read_all_frames, read_sample_frames, write_video
from uvos_stream.video.cuts import LiveCutDetector, is_cut
from uvos_stream.video.image import DecodedImage
from uvos_stream.video.thumbnail import Thumbnail

LIGHTING_TRANSFORMS = {
    "brighter": lambda pixels: pixels * 2.5,
    "darker": lambda pixels: pixels / 4,
    "infrared": lambda pixels: np.repeat((pixels @ [-0.8, 2.2, -0.4])[..., None], 3, axis=2),
    "white": lambda pixels: pixels + 255.0,
}


def apply_lighting(images, lighting):
    return [
        LIGHTING_TRANSFORMS[lighting](pixels).clip(0, 255).astype(np.uint8) for pixels in images
    ]


def detect_cuts(images, frame_rate=24):
    thumbnails = {
        index: Thumbnail.from_image(DecodedImage(pixels, 1, 1), index / frame_rate)
        for index, pixels in enumerate(images)
    }
    return [
        index
        for index in thumbnails
        if is_cut(lambda offset, index=index: thumbnails.get(index + offset))
    ]


def detect_live_cuts(images):
    detector = LiveCutDetector()
    return [
        index
        for index, pixels in enumerate(images)
        if detector.detect_cut(DecodedImage(pixels, 1, 1), index / 24)
    ]


@pytest.fixture(scope="module")
def bird_frames():
    return read_sample_frames(280, 72, 128)


@pytest.fixture(scope="module")
def frames_by_clip(davis_directory):
    paths = sorted((davis_directory / "train").glob("*.mp4"))
    return {path.stem: [frame.pixels for frame in read_all_frames(path, side=72)] for path in paths}


@pytest.mark.parametrize("step", [1, 12])
def test_single_shot_has_no_cut_at_full_rate_or_2_fps(frames_by_clip, step):
    cuts_by_clip = {
        name: detect_cuts(frames[::step], 24 / step) for name, frames in frames_by_clip.items()
    }
    assert cuts_by_clip == {name: [0] for name in frames_by_clip}


@pytest.mark.parametrize("detect", [detect_cuts, detect_live_cuts])
def test_cuts_between_real_shots_are_detected(frames_by_clip, detect):
    for first_clip, second_clip in pairwise(frames_by_clip):
        assert detect(frames_by_clip[first_clip][-4:] + frames_by_clip[second_clip][:4]) == [
            0,
            4,
        ], (first_clip, second_clip)


def test_cut_is_detected_with_letterbox_bars(frames_by_clip):
    images = frames_by_clip["bear"][-4:] + frames_by_clip["bus"][:4]
    assert detect_cuts([np.pad(pixels, ((16, 16), (0, 0), (0, 0))) for pixels in images]) == [0, 4]


def test_cut_is_detected_at_2_fps(frames_by_clip):
    assert detect_cuts(
        frames_by_clip["bear"][::12] + frames_by_clip["boat"][::12], frame_rate=2
    ) == [0, 7]


@pytest.mark.parametrize("lighting", ["brighter", "darker", "infrared"])
def test_persistent_lighting_change_is_not_a_cut(frames_by_clip, lighting):
    for name, frames in frames_by_clip.items():
        assert detect_cuts(frames[7:10] + apply_lighting(frames[10:14], lighting)) == [0], name


@pytest.mark.parametrize("step", [1, 10])
def test_fast_motion_towards_camera_is_not_a_cut(bird_frames, step):
    assert detect_cuts(bird_frames[::step], 20 / step) == [0]


@pytest.mark.parametrize("detect", [detect_cuts, detect_live_cuts])
@pytest.mark.parametrize("flash_length", [1, 2])
@pytest.mark.parametrize("lighting", LIGHTING_TRANSFORMS)
def test_flash_is_not_a_cut(bird_frames, lighting, flash_length, detect):
    assert detect(
        bird_frames[:5]
        + apply_lighting(bird_frames[5 : 5 + flash_length], lighting)
        + bird_frames[5 + flash_length : 12]
    ) == [0]


def test_black_frame_at_infrared_switch_is_not_a_cut(bird_frames, tmp_path):
    images = [*bird_frames[:5], bird_frames[5] * 0, *apply_lighting(bird_frames[6:12], "infrared")]
    frames = read_all_frames(write_video(tmp_path / "a.mp4", images))
    assert [frame.info.frame for frame in frames if frame.info.cut] == [0]


def test_cut_after_flash_is_detected_once(bird_frames):
    images = (
        bird_frames[:5]
        + apply_lighting(bird_frames[5:6], "white")
        + [create_background(1, 72, 128)] * 4
    )
    assert detect_cuts(images) == [0, 6]


def test_hue_change_with_same_structure_is_a_cut():
    red_image, blue_image = (
        np.full((72, 128, 3), colour, np.uint8) for colour in ((200, 30, 30), (30, 30, 200))
    )
    for pixels in (red_image, blue_image):
        cv2.circle(pixels, (64, 36), 15, (255, 255, 255), -1)
    assert detect_cuts([red_image] * 4 + [blue_image] * 4) == [0, 4]


def test_low_light_noise_is_not_a_cut():
    noise = np.random.default_rng(0).normal(14, 9, (12, 72, 128, 3))
    assert detect_cuts(noise.clip(0, 255).astype(np.uint8)) == [0]
