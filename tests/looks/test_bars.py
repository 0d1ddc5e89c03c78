import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trackers import InMemoryReader, load_cockatoo_frames, run_batch_tracker, run_live_tracker
from uvos_stream.looks.bars import picture_box
from uvos_stream.structures import BoxXYXY

BAR_SIZES = st.sampled_from([0, 8, 40, 150])
BAR_COLOURS = st.sampled_from([(0, 0, 0), (16, 16, 16), (0, 0, 200), (255, 0, 255)])


def add_bars(image, left, top, right, bottom, colour=(0, 0, 0)):
    return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour)


@settings(derandomize=True, database=None, deadline=None)
@given(BAR_SIZES, BAR_SIZES, BAR_SIZES, BAR_SIZES, BAR_COLOURS)
def test_content_box_excludes_uniform_bars_of_any_size(left, top, right, bottom, colour):
    image = np.random.default_rng(0).integers(60, 180, (180, 320, 3), np.uint8)
    frame = add_bars(image, left, top, right, bottom, colour)
    assert picture_box([frame]) == BoxXYXY(left, top, left + 320, top + 180)


def test_content_box_excludes_bar_with_caption():
    frame = add_bars(load_cockatoo_frames()[0], 0, 60, 0, 60)
    cv2.putText(frame, "what they say", (60, 280), 0, 0.8, (255, 255, 255), 2)
    assert picture_box([frame]) == BoxXYXY(0, 60, 320, 240)


def test_content_box_includes_uniform_background():
    ball_frame = cv2.circle(np.zeros((180, 320, 3), np.uint8), (160, 90), 40, (200, 200, 200), -1)
    sky_frame = add_bars(load_cockatoo_frames()[0], 0, 100, 0, 0, (120, 160, 250))
    sky_frame_with_object = cv2.circle(sky_frame.copy(), (50, 50), 8, (0, 0, 0), -1)
    for frames in ([ball_frame], [sky_frame, sky_frame_with_object], [np.zeros_like(ball_frame)]):
        assert picture_box(frames) == BoxXYXY.from_image(frames[0])


@pytest.mark.parametrize("run_tracker", [run_batch_tracker, run_live_tracker])
def test_letterboxing_does_not_change_masks(run_tracker):
    original_rows, _ = run_tracker(InMemoryReader(load_cockatoo_frames()[:6]))
    letterboxed_rows, _ = run_tracker(
        InMemoryReader([add_bars(frame, 0, 190, 0, 190) for frame in load_cockatoo_frames()[:6]])
    )
    assert all(row.area for row in original_rows)
    for original_row, letterboxed_row in zip(original_rows, letterboxed_rows, strict=True):
        assert (letterboxed_row.mask() == np.pad(original_row.mask(), ((190, 190), (0, 0)))).all()
