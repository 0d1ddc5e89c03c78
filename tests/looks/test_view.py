import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.clips import create_background
from uvos_stream.looks.motion import motion_cue, small_grey
from uvos_stream.looks.view import PATCH, crop_around, view_size
from uvos_stream.structures import BoxXYXY


@settings(derandomize=True, database=None)
@given(st.data(), st.integers(1, 4000), st.integers(1, 4000), st.floats(0, 1))
def test_crop_contains_subject_and_lies_within_frame(data, width, height, margin):
    left = data.draw(st.integers(0, width - 1))
    top = data.draw(st.integers(0, height - 1))
    subject_box = BoxXYXY(
        left, top, data.draw(st.integers(left + 1, width)), data.draw(st.integers(top + 1, height))
    )
    frame_box = BoxXYXY(0, 0, width, height)
    crop_box = crop_around(subject_box, frame_box, margin)
    assert crop_box.compute_union(subject_box) == crop_box
    assert crop_box.compute_union(frame_box) == frame_box
    assert 0.9 < np.prod(view_size(crop_box, 375)) / PATCH**2 / 375 < 1.1


def test_motion_cue_compensates_for_camera_motion():
    def render_frame(camera_dx, subject_dx):
        noise = np.random.default_rng(0).integers(0, 40, (240, 400, 1), np.uint8)
        scene = create_background(1, 240, 400) // 2 + noise.repeat(3, 0)[:240].repeat(3, 1)[:, :400]
        scene[80:160, 150 + subject_dx : 230 + subject_dx] = scene[:80, :80] + 60
        return small_grey(np.roll(scene, camera_dx, 1))

    cue = motion_cue(render_frame(0, 0), [render_frame(-6, -4), render_frame(6, 4)])[..., 0]
    height, width = cue.shape
    assert cue[height // 2, round(0.47 * width)] > 100
    assert np.median(cue) < 20
