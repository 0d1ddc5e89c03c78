import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

import uvos_stream as uvos
from tests.clips import find_innermost_point, iter_numbered_frames, write_video
from tests.job.fake_job import (
    build_markers,
    claim_output,
    commit_rows,
    index_source,
    read_markers,
    run_fake_job,
)
from tests.trackers import composite_scene, match_ground_truth
from uvos_stream.hints import Hint
from uvos_stream.job.assembler import compute_shard_edges, open_assembler
from uvos_stream.job.hint_file import parse_hint_options
from uvos_stream.job.input_queue import iter_resume_decisions
from uvos_stream.masks.records import read_record
from uvos_stream.structures import compute_iou


@pytest.fixture(scope="module")
def clip(two_subject_scene, tmp_path_factory):
    return write_video(
        tmp_path_factory.mktemp("hints") / "ride.mp4", two_subject_scene[0], frame_rate=8
    )


def match_tracked_subjects(clip, ground_truths, hints, **options):
    rows = uvos.iter_rows(clip, hints=hints, **options)
    return [match_ground_truth(row, ground_truths[row.frame]) for row in rows]


def test_point_hint_is_tracked_forward_and_backward(clip, two_subject_scene):
    x, y = find_innermost_point(two_subject_scene[1][9] == 2)
    assert (
        match_tracked_subjects(clip, two_subject_scene[1], parse_hint_options([f"{x},{y}@1.1"], []))
        == [{1: 2}] * 16
    )


def test_mask_file_hint_is_preserved_with_downscaling_and_roi(two_subject_scene, tmp_path):
    images, ground_truths = (
        [cv2.resize(image, None, fx=3, fy=3, interpolation=0) for image in sequence[:6]]
        for sequence in two_subject_scene
    )
    clip = write_video(tmp_path / "large.mp4", images)
    (tmp_path / "masks").mkdir()
    cv2.imwrite(tmp_path / "masks/bear.png", (ground_truths[3] == 1).view(np.uint8))
    hint = {"video": "large", "id": 4, "frame": 3, "mask": "masks/bear.png", "label": "Bär"}
    (tmp_path / "hints.json").write_text(json.dumps([hint]), "utf-8-sig")
    settings = {"roi": [0.02, 0.2, 0.7, 0.8]}
    rows = list(uvos.iter_rows(clip, hints=tmp_path / "hints.json", settings=settings))
    assert [match_ground_truth(*pair) for pair in zip(rows, ground_truths, strict=True)] == [
        {4: 1}
    ] * 6
    assert compute_iou(rows[3].mask(), ground_truths[3] == 1) > 0.97
    assert {row.subjects[0].label for row in rows} == {"Bär"}


def test_later_hint_overrides_earlier_hint_from_its_frame(clip, two_subject_scene):
    ground_truths = two_subject_scene[1]
    hints = [
        {"id": 3, "frame": frame_index, "mask": ground_truths[frame_index] == true_id}
        for frame_index, true_id in ((2, 1), (10, 2))
    ]
    assert match_tracked_subjects(clip, ground_truths, hints) == [{3: 1}] * 10 + [{3: 2}] * 6


def test_hints_correct_label_and_remove_automatic_subjects(clip, two_subject_scene):
    ground_truths = two_subject_scene[1]
    automatic_hint = {"automatic": True}
    baseline = match_tracked_subjects(clip, ground_truths, None)
    id_by_true_id = {true_id: subject_id for subject_id, true_id in baseline[0].items()}
    bear_hint = {"id": id_by_true_id[1], "frame": 5, "mask": ground_truths[5] == 1}
    assert match_tracked_subjects(clip, ground_truths, [automatic_hint, bear_hint]) == baseline
    expected = [
        {
            subject_id: true_id
            for subject_id, true_id in row.items()
            if subject_id != id_by_true_id[1]
        }
        for row in baseline
    ]
    assert (
        match_tracked_subjects(clip, ground_truths, [automatic_hint, bear_hint | {"remove": True}])
        == expected
    )
    rows = uvos.iter_rows(clip, hints=[automatic_hint, bear_hint | {"id": 9, "label": "mine"}])
    assert {(9, "mine")} == {
        (subject.id, subject.label) for row in rows for subject in row.subjects if subject.label
    }


def test_hint_propagates_across_blocks_but_not_cuts(cutout_factory, background_image, tmp_path):
    positions_by_frame = [((20 + 2 * frame_index, 110),) for frame_index in range(78)]
    images, ground_truths = composite_scene(
        positions_by_frame, [cutout_factory("bear", 80)], background_image
    )
    other_shot = list(iter_numbered_frames(5, 240, 400))
    frames = [*images, *other_shot, *images[:5]]
    empty_id_maps = [0 * ground_truths[0]] * 5
    clip = write_video(tmp_path / "a.mp4", frames, frame_rate=8)
    hints = [
        {"id": 2, "frame": frame_index, "mask": ground_truths[frame_index % 83] == 1}
        for frame_index in (60, 85)
    ]
    settings = {"looks.close_patches": 100, "looks.wide_patches": 150, "looks.wide_per_second": 1}
    actual = match_tracked_subjects(
        clip, [*ground_truths, *empty_id_maps, *ground_truths[:5]], hints, settings=settings
    )
    assert actual == [{2: 1}] * 78 + [{}] * 5 + [{2: 1}] * 5


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ([{"points": [[400, 10]]}], "400,10 is outside the frame, which is 400x240"),
        ([{"points": [[1, 1]], "frame": 16}], "no frame 16: the last is 15"),
        ([{"points": [[1, 1]], "frame": 5}], "frame 5 is not selected .* frames: 4 and 6"),
        ([{"points": [[1, 1]], "time_s": 9}], "from 0.00 to 1.75 s"),
        ([{"points": [[1, 1]], "video": "other.mp4"}], "no input matches video other.mp4"),
        ([{"mask": np.ones((24, 40))}], "its mask is 40x24, but the frame is 400x240"),
        ([{"mask": "missing.png"}], "missing.png"),
        ([{"box": [5, 5, 0, 9]}], "a width and a height"),
        ([{"point": [5, 5]}], "unknown key 'point'. The keys are: .* points"),
        ([{"id": 2, "label": "x"}], "no hint selects an object for id 2"),
        ([{"points": [[1, 1]], "remove": True}], '"automatic": true'),
        ([{"id": 0, "points": [[1, 1]]}, "x"], "(?s)Hint 1: id.*Hint 2 must be an object"),
        ({"points": [[1, 1]]}, "must be a list"),
    ],
)
def test_segment_rejects_invalid_hint_before_creating_table(clip, tmp_path, hints, message):
    with pytest.raises(uvos.UsageError, match=message):
        uvos.segment(clip, tmp_path / "masks", hints=hints, fps=4)
    assert not (tmp_path / "masks").exists()


def test_hint_video_name_must_match_exactly_one_input(clip, tmp_path):
    other_clip = write_video(tmp_path / "ride.mkv", iter_numbered_frames(2))
    for video, message in (("ride", "is ambiguous"), (None, "there are 2 inputs")):
        with pytest.raises(uvos.UsageError, match=message):
            uvos.segment(
                [clip, other_clip], tmp_path / "m", hints=[{"video": video, "box": [1] * 4}]
            )


def test_stored_hints_persist_and_changed_hints_redo_only_their_video(tmp_path):
    videos = [write_video(tmp_path / name, iter_numbered_frames(12)) for name in ("a.mp4", "b.mp4")]
    output_directory = tmp_path / "masks"
    hints = (Hint(id=1, frame=0, points=((5, 5),)),)
    run_fake_job(videos, output_directory)

    def get_decisions(hints_by_video, overwrite=False):
        output, sources = claim_output(videos, output_directory, overwrite=overwrite)
        output.hints = hints_by_video
        return output, list(iter_resume_decisions(output, sources))

    changed_hints = {str(videos[0]): hints}
    assert [decision.action for decision in get_decisions(changed_hints)[1]] == ["reject", "skip"]
    output, (first_decision, second_decision) = get_decisions(changed_hints, overwrite=True)
    assert (first_decision.action, second_decision.action) == ("redo", "skip")
    video = replace(index_source(first_decision.source), hints=hints)
    assembler = open_assembler(output, video, None, compute_shard_edges(12, 8))
    commit_rows(assembler, 0, 12, marker=2)
    assert read_markers(output_directory)["a.mp4"] == build_markers(
        12
    )  # The old rows remain until `close`.
    assembler.close()
    assert read_markers(output_directory) == {
        "a.mp4": build_markers(12, 2),
        "b.mp4": build_markers(12),
    }
    assert read_record(str(output_directory), str(videos[0])).plan.hints == hints
    for hints_by_video, action in (
        ({}, "skip"),
        (changed_hints, "skip"),
        ({str(videos[0]): ()}, "reject"),
    ):
        assert get_decisions(hints_by_video)[1][0].action == action
