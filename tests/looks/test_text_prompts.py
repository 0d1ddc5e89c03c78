"""Interaction of hints with `--find`: a hint adds a subject, and never silently removes a match."""

import numpy as np
import pytest

import uvos_stream as uvos
from tests.clips import find_innermost_point, write_video
from tests.trackers import match_ground_truth
from uvos_stream.crf.postprocess import to_row
from uvos_stream.looks.guide import Guide
from uvos_stream.looks.guided import GuidedShot
from uvos_stream.looks.outline import Outline
from uvos_stream.looks.prediction import Prediction
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.looks.standing import Standing
from uvos_stream.models.part_prompts import find_parent_object
from uvos_stream.settings import CrfSettings
from uvos_stream.structures import Frame, FrameInfo, compute_overlap_ratio

BEAR_ID = 1
HIKER_ID = 2
FRAME_COUNT = 4


@pytest.fixture(scope="module")
def video_path(two_subject_scene, tmp_path_factory):
    path = tmp_path_factory.mktemp("text-prompts") / "a.mp4"
    return write_video(path, two_subject_scene[0][:FRAME_COUNT], frame_rate=8)


def describe_subjects(row, id_map):
    """Return (hint id or None, label) for each subject of `row`, keyed by its id in `id_map`."""
    ground_truth_ids = match_ground_truth(row, id_map)
    return {
        ground_truth_ids[subject.id]: (subject.id if subject.id == 9 else None, subject.label)
        for subject in row.subjects
    }


@pytest.mark.parametrize(
    ("clicked_id", "options", "expected"),
    [
        (BEAR_ID, {}, {BEAR_ID: (9, None), HIKER_ID: (None, "person")}),
        (HIKER_ID, {}, {HIKER_ID: (9, "person")}),
        (BEAR_ID, {"automatic": False}, {BEAR_ID: (9, None)}),
    ],
)
def test_point_hint_adds_subject_and_preserves_text_prompt_labels(
    video_path, two_subject_scene, clicked_id, options, expected
):
    images, ground_truth = two_subject_scene
    points = [find_innermost_point(ground_truth[0] == clicked_id)]
    batch_rows = uvos.iter_rows(
        video_path, find="person", hints=[{"id": 9, "points": points} | options]
    )
    segmenter = uvos.Segmenter(find="person")
    segmenter.segment(images[0])
    live_rows = [segmenter.hint(9, points=points, **options)]
    live_rows += map(segmenter.segment, images[1:FRAME_COUNT])
    for rows in (batch_rows, live_rows):
        subjects = [describe_subjects(row, ground_truth[row.frame]) for row in rows]
        assert subjects == [expected] * FRAME_COUNT


def create_box_mask(left, top, width, height):
    mask = np.zeros((120, 160), bool)
    mask[top : top + height, left : left + width] = True
    return mask


def combine_with_hint(match_masks, hinted_mask, *, is_reshaped):
    """Return the row of a frame in which `hinted_mask` is associated with all `match_masks`."""
    pixels = np.zeros((120, 160, 3), np.uint8)
    frame = RoiFrame(Frame(FrameInfo(0, 0, 0, 0, 120, 160, cut=True), pixels), None)
    hinted_masks = {9: Outline.of_mask(frame, hinted_mask)} if hinted_mask.any() else {}
    prompted_tracks = Guide(
        {0: hinted_masks}, {9: None}, True, [], frozenset({9} if is_reshaped else ())
    )
    matches = {
        key: Prediction(frame.bounds, pixels, np.where(mask, 8, -8).astype(np.float32), 1)
        for key, mask in enumerate(match_masks, 1)
    }
    certainties = dict.fromkeys(matches, 1)
    subject_scores = Standing(certainties, certainties, 0, 1, dict.fromkeys(matches, "person"))
    shot = GuidedShot(None, prompted_tracks, {0: frame}, {})
    shot._same = dict.fromkeys(matches, -9)
    estimate = shot.estimate(0, subject_scores.estimate(frame, matches))
    return to_row(estimate, "a", CrfSettings(backend="none"))


@pytest.mark.parametrize("is_reshaped", [False, True])
def test_drifting_or_lost_hinted_track_does_not_remove_matches(is_reshaped):
    rng = np.random.default_rng(0)
    match_masks = [create_box_mask(30, 20, 30, 60), create_box_mask(70, 20, 30, 60)]
    for width in [0, *rng.integers(20, 80, 40)]:
        hinted_mask = create_box_mask(rng.integers(15, 60), rng.integers(5, 40), width, 60)
        row = combine_with_hint(match_masks, hinted_mask, is_reshaped=is_reshaped)
        assert len(set(row.subject_ids)) == len(row.subject_ids)
        assert {subject.label for subject in row.subjects} == {"person"}
        for mask in match_masks:
            assert compute_overlap_ratio(mask, row.mask()) >= (0.5 if is_reshaped else 0.97)


def test_mask_hint_replaces_mask_of_match():
    corrected_mask = create_box_mask(30, 20, 30, 45)
    row = combine_with_hint([create_box_mask(30, 20, 30, 60)], corrected_mask, is_reshaped=True)
    assert row.subject_ids == [-9]
    assert np.array_equal(row.mask(), corrected_mask)


@pytest.mark.parametrize(
    ("text_prompt", "expected"),
    [
        *(
            (text_prompt, "person")
            for text_prompt in ("Faces", "a smiling face", "people's heads", "人脸")
        ),
        *((text_prompt, "vehicle") for text_prompt in ("license plate", "number-plates")),
        *(
            (text_prompt, None)
            for text_prompt in ("plate", "surface", "face mask", "man raising a hand", "deer")
        ),
    ],
)
def test_find_parent_object_distinguishes_part_prompts_from_object_prompts(text_prompt, expected):
    assert find_parent_object(text_prompt) == expected


def test_part_prompt_is_rejected_with_suggested_object_prompt(video_path, tmp_path):
    for entry_point in (
        lambda find: uvos.segment(video_path, tmp_path / "out", find=find),
        lambda find: uvos.iter_rows(video_path, find=find),
        lambda find: uvos.Segmenter(find=find),
    ):
        with pytest.raises(uvos.UsageError, match=r"'face' is a part.*--find person"):
            entry_point("dog, face")
    assert not (tmp_path / "out").exists()
