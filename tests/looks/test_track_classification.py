import numpy as np
import pytest
from safetensors.numpy import load_file

import uvos_stream as uvos
from tests.clips import read_first_frames, write_video
from tests.trackers import match_ground_truth
from uvos_stream.models.text_matcher import EMBEDDINGS_PATH, read_vocabulary
from uvos_stream.settings import Settings


def get_labels(row, id_map):
    """Return the label of each subject of `row`, keyed by its ground-truth id in `id_map`."""
    ground_truth_ids = match_ground_truth(row, id_map)
    return {ground_truth_ids[subject.id]: subject.label for subject in row.subjects}


@pytest.mark.parametrize(
    ("find", "expected"),
    [
        ("bears, Person", {1: "bears", 2: "Person"}),
        ("animal", {1: "animal"}),
        ("hiker with a backpack, submarine", {2: "hiker with a backpack"}),
        ("giraffe, car", {}),
    ],
)
def test_text_prompts_select_only_matching_instances(two_subject_scene, tmp_path, find, expected):
    images, ground_truth = (sequence[:8] for sequence in two_subject_scene)
    batch_rows = uvos.iter_rows(write_video(tmp_path / "a.mp4", images, frame_rate=8), find=find)
    live_rows = map(uvos.Segmenter(find=find).segment, images)
    for rows in (batch_rows, live_rows):
        actual = [get_labels(*pair) for pair in zip(rows, ground_truth, strict=True)]
        assert actual == [expected] * 8


def test_horse_prompt_excludes_rider(davis_directory):
    (frame,) = read_first_frames(davis_directory / "train/horsejump-low.mp4", 1)
    (horse,), (rider, *_) = (
        sorted(
            uvos.Segmenter(find=text_prompt).segment(frame).subjects,
            key=lambda subject: -subject.area,
        )
        for text_prompt in ("horse", "person")
    )
    assert horse.area > 3 * rider.area
    assert rider.bbox.y < horse.bbox.y
    assert np.sum(horse.mask() & rider.mask()) < 0.2 * rider.area


def test_person_prompt_excludes_coat_on_chair(davis_directory):
    rows = uvos.iter_rows(
        davis_directory.parent / "everyday/signer-book.mkv", find="person", fps=3, end=1
    )
    assert {len(row.subjects) for row in rows} == {1}


def test_find_setting_normalises_prompts_and_rejects_empty_list():
    for value in (" person,red  car, person,", ["person", "red car"]):
        assert Settings(find=value).find == ("person", "red car")
    with pytest.raises(uvos.UsageError, match="expected a text prompt"):
        Settings.from_layers(overrides={"find": " , "})


def test_embeddings_file_covers_vocabulary():
    assert load_file(EMBEDDINGS_PATH).keys() == read_vocabulary().keys()
