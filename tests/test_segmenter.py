import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import uvos_stream as uvos
from tests.clips import find_innermost_point, write_video
from tests.trackers import match_ground_truth
from uvos_stream.structures import BoxXYXY, compute_iou


@pytest.fixture(scope="module")
def shared_segmenter():
    return uvos.Segmenter()


@pytest.fixture
def segmenter(shared_segmenter):
    shared_segmenter.reset()
    return shared_segmenter


def test_segment_returns_same_rows_for_pil_images_and_reused_array_buffer(
    segmenter, two_subject_scene
):
    images, ground_truths = two_subject_scene
    rows = [segmenter.segment(Image.fromarray(image)) for image in images[:4]]
    assert sorted(match_ground_truth(rows[-1], ground_truths[3]).values()) == [1, 2]
    assert [(row.frame, row.cut) for row in rows[:2]] == [(0, True), (1, False)]
    segmenter.reset()
    buffer = np.empty_like(images[0])
    for image, row in zip(images, rows, strict=False):
        buffer[:] = image[..., ::-1]
        assert segmenter.segment(buffer[..., ::-1]) == row


@pytest.mark.parametrize("kind", ["points", "box", "mask"])
def test_hint_tracks_only_selected_object_with_requested_id(segmenter, two_subject_scene, kind):
    images, ground_truths = two_subject_scene
    for image in images[:3]:
        segmenter.segment(image)
    box = BoxXYXY.from_mask(bear_mask := ground_truths[2] == 1)
    prompts = {
        "points": [find_innermost_point(bear_mask)],
        "box": (*box[:2], box.width, box.height),
        "mask": bear_mask,
    }
    row = segmenter.hint(7, label="mine", **{kind: prompts[kind]})
    assert (row.frame, match_ground_truth(row, ground_truths[2])) == (2, {7: 1})
    rows = [segmenter.segment(image) for image in images[3:10]]
    assert [match_ground_truth(*pair) for pair in zip(rows, ground_truths[3:], strict=False)] == [
        {7: 1}
    ] * 7
    assert rows[-1].subjects[0].label == "mine"


def test_additional_point_hints_refine_mask(segmenter, two_subject_scene):
    image, ground_truth = (sequence[0] for sequence in two_subject_scene)
    segmenter.segment(image)
    assert compute_iou(segmenter.hint(1, mask=ground_truth > 0).mask(), ground_truth > 0) > 0.97
    assert match_ground_truth(
        segmenter.hint(1, not_points=[find_innermost_point(ground_truth == 2)]), ground_truth
    ) == {1: 1}
    assert (
        compute_iou(
            segmenter.hint(1, points=[find_innermost_point(ground_truth == 2)]).mask(),
            ground_truth > 0,
        )
        > 0.8
    )


def test_hint_labels_or_removes_automatic_subject_by_id(segmenter, two_subject_scene):
    images, ground_truths = two_subject_scene
    id_by_true_id = {
        true_id: subject_id
        for subject_id, true_id in match_ground_truth(
            segmenter.segment(images[0]), ground_truths[0]
        ).items()
    }
    row = segmenter.hint(id_by_true_id[1], label="bear")
    assert {subject.id: subject.label for subject in row.subjects} == {
        id_by_true_id[1]: "bear",
        id_by_true_id[2]: None,
    }
    segmenter.hint(id_by_true_id[2], remove=True)
    for image, ground_truth in zip(images[1:], ground_truths[1:], strict=True):
        assert match_ground_truth(segmenter.segment(image), ground_truth) == {id_by_true_id[1]: 1}


def test_invalid_hints_and_frames_raise_without_changing_state(segmenter, two_subject_scene):
    image = two_subject_scene[0][0]
    with pytest.raises(uvos.UsageError, match=r"segment\(\) first"):
        segmenter.hint(1, points=[(1, 1)])
    first_row = segmenter.segment(image)
    for hint_arguments, message in [
        ({"points": [(400, 5)]}, "outside the frame, which is 400x240"),
        ({"points": [(1, 2, 3)]}, "points"),
        ({"box": (300, 100, 390, 230)}, "x, y, w, h"),
        ({"mask": np.ones((10, 20))}, "its mask is 20x10"),
        ({"mask": np.zeros((240, 400))}, "empty"),
        ({"label": "nothing"}, "needs points"),
    ]:
        with pytest.raises(uvos.UsageError, match=message):
            segmenter.hint(9, **hint_arguments)
    for frame in (image / 255, image.transpose(2, 0, 1), image[:0], None, "a.jpg"):
        with pytest.raises(uvos.InputError, match="Frame 1: expected"):
            segmenter.segment(frame)
    assert segmenter.segment(image).subjects == first_row.subjects


def test_in_memory_frames_error_recommends_segmenter(tmp_path):
    frame = np.zeros((8, 8, 3), np.uint8)
    for frames in (frame, [frame], Image.fromarray(frame), (image for image in [frame])):
        with pytest.raises(uvos.UsageError, match="Segmenter"):
            uvos.iter_rows(frames)
        with pytest.raises(uvos.UsageError, match="Segmenter"):
            uvos.segment(frames, tmp_path / "masks")


def test_segmenter_without_prompts_skips_optional_imports(shared_segmenter):
    code = """import sys, numpy, uvos_stream as uvos
uvos.Segmenter(settings={"device": "cpu"}).segment(numpy.zeros((90, 90), "uint8"))
print({"ray", "torch", "transformers", "fastapi"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("example_index", range(3), ids=["opencv", "supervision", "ray data"])
def test_documented_integration_examples_run(two_subject_scene, tmp_path, example_index):
    manual = (Path(__file__).parents[1] / "docs/hints.md").read_text("utf-8")
    code = re.findall(r"```python\n(.*?)```", manual, re.S)[example_index]
    if "import ray" in code:  # Start a cluster that is bound to loopback.
        preamble = (
            "from uvos_stream.actors.cluster import connect_cluster\n"
            "with connect_cluster(None, minimal=True):\n"
        )
        code = preamble + textwrap.indent(code, "    ")
    write_video(tmp_path / "clip.mp4", [0 * two_subject_scene[0][0], *two_subject_scene[0][:3]])
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert re.search(r"^0 \[\]$", stdout, re.M)
    assert re.search(r"^3 \[.*2.*\]$", stdout, re.M)
