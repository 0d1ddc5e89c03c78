"""Expected subjects in real-world clips. `benchmarks.subjects` checks more clips, more strictly."""

from collections import defaultdict

import numpy as np
import pytest

from tests.clips import SAMPLE_CLIP, open_reader, read_first_frames, write_video
from tests.trackers import FULL_VIEW_SETTINGS, InMemoryReader, run_live_tracker
from uvos_stream import iter_rows


def collect_subject_times(video, **options):
    """Segment `video`, and return one list of timestamps in seconds for each subject id."""
    times_by_id = defaultdict(list)
    for row in iter_rows(video, **options):
        for subject in row.subjects:
            times_by_id[subject.id].append(row.time_s)
    return list(times_by_id.values())


def assert_single_complete_subject(rows):
    assert {tuple(subject.id for subject in row.subjects) for row in rows} == {(1,)}
    area_fractions = [row.area / (row.height * row.width) for row in rows]
    assert min(area_fractions) > max(0.15, 0.75 * max(area_fractions))


@pytest.mark.parametrize(("model", "preset"), [("rgbl", "balanced"), ("manet", "fast")])
def test_batch_tracker_fully_segments_stationary_signer(davis_directory, model, preset):
    video = davis_directory.parent / "everyday/signer-book.mkv"
    assert_single_complete_subject(list(iter_rows(video, model=model, preset=preset)))


def test_selection_excludes_static_object_at_frame_border(davis_directory):
    # The video has a coat on a chair at its border.
    assert_single_complete_subject(
        list(iter_rows(davis_directory.parent / "everyday/signer-milk.mkv", preset="fast"))
    )


def test_live_tracker_fully_segments_stationary_signer(davis_directory):
    with open_reader(davis_directory.parent / "everyday/signer-book.mkv") as reader:
        images = [frame.pixels for frame in reader.iter_frames(0, 48)]
    assert_single_complete_subject(
        run_live_tracker(InMemoryReader(images[::2], frame_rate=15), FULL_VIEW_SETTINGS)[0]
    )


def test_classroom_clip_has_four_subjects_in_every_frame(davis_directory):
    subject_times = collect_subject_times(davis_directory.parent / "everyday/classroom.mp4")
    assert [len(times) for times in subject_times] == [45] * 4


def test_room_clip_has_two_person_tracks_and_no_furniture(davis_directory):
    intervals = [
        (times[0], times[-1])
        for times in collect_subject_times(davis_directory.parent / "everyday/room.mp4", fps=2)
    ]
    np.testing.assert_allclose(intervals, [(6.0, 19.4), (22.8, 44.4)], atol=0.8)


def test_cars_clip_has_four_subject_ids(davis_directory):
    assert len(collect_subject_times(davis_directory.parent / "everyday/cars.mp4", fps=2)) == 4


def test_static_bottles_have_three_stable_ids(davis_directory):
    rows = list(iter_rows(davis_directory.parent / "everyday/bottles.mp4", end=2))
    assert {tuple(subject.id for subject in row.subjects) for row in rows} == {(1, 2, 3)}


def test_arm_track_does_not_drift_onto_dark_frame_border(davis_directory):
    rows = iter_rows(davis_directory.parent / "everyday/bottles.mp4", fps=2, start=25, end=31)
    assert all(
        subject.bbox.w > 30 or subject.bbox.h < 150 for row in rows for subject in row.subjects
    )


def test_flamingo_is_not_split_into_multiple_subjects(davis_directory):
    assert len(collect_subject_times(davis_directory / "train/flamingo.mp4", end=1.05)) == 1


def test_selection_includes_small_moving_dog(davis_directory):
    rows = list(iter_rows(davis_directory.parent / "davis17/unlabelled/dog-gooses.mp4", end=1.7))
    assert rows[17].mask()[..., :214].sum() > 400  # The geese are in the right half of the frame.


def test_selection_includes_distant_approaching_car(davis_directory, tmp_path):
    frames = read_first_frames(
        davis_directory.parent / "davis17/unlabelled/rallye.mp4", 16, 304, 540
    )
    subject_times = collect_subject_times(write_video(tmp_path / "a.mp4", frames, frame_rate=15))
    assert [len(times) for times in subject_times] == [16]


def test_subject_keeps_id_in_extreme_close_up():
    assert len(collect_subject_times(SAMPLE_CLIP, fps=3, end=8)) == 1


def test_highway_clip_has_no_empty_mask(davis_directory):
    assert all(
        row.area for row in iter_rows(davis_directory.parent / "cameras/highway.mp4", end=1.5)
    )


def test_scenery_clips_have_no_subject(davis_directory):
    # Every third scenery video is held out from training.
    for video in sorted((davis_directory.parent / "scenery").iterdir())[:9:3]:
        assert not collect_subject_times(video)
