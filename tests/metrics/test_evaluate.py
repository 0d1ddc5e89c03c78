import json
import shutil
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.clips import iter_numbered_frames, write_video
from tests.tables import create_box_mask, write_video_masks
from uvos_stream.cli.eval import evaluate_masks
from uvos_stream.errors import InputError, UsageError
from uvos_stream.metrics.evaluate import evaluate_predictions


def write_masks(
    directory, frames, create_mask=create_box_mask, size=(64, 112), format_name="{:05d}.png".format
):
    directory.mkdir(parents=True, exist_ok=True)
    for frame in frames:
        Image.fromarray(create_mask(frame, *size)).convert("L").save(directory / format_name(frame))


def test_union_protocol_reproduces_published_pdb_scores(davis_directory, tmp_path):
    for name in ("pdb", "truth"):
        with zipfile.ZipFile(davis_directory / f"{name}.zip") as archive:
            archive.extractall(tmp_path / name)
    result = CliRunner().invoke(
        evaluate_masks, [f"{tmp_path}/pdb", f"--truth={tmp_path}/truth", "--json"]
    )
    metrics = json.loads(result.stdout)
    assert (round(metrics["j_mean"], 1), round(metrics["f_mean"], 1)) == (77.2, 74.5)
    assert (metrics["frames"], metrics["sequences"], len(metrics["missing"])) == (1336, 20, 30)
    assert "bear" in result.stderr
    assert result.exit_code == 1


def test_unsupervised_protocol_reproduces_published_rvos_scores(davis_directory, tmp_path):
    for name in ("rvos", "truth"):
        with zipfile.ZipFile(davis_directory.parent / "davis17" / f"{name}.zip") as archive:
            archive.extractall(tmp_path / name)
    options = [f"--truth={tmp_path}/truth", "--protocol=unsupervised", "--json"]
    metrics = json.loads(CliRunner().invoke(evaluate_masks, [f"{tmp_path}/rvos", *options]).stdout)
    assert (round(metrics["j_mean"], 1), round(metrics["f_mean"], 1)) == (36.8, 45.7)
    assert (metrics["sequences"], metrics["objects"]) == (30, 66)


def draw_two_objects(frame, height, width):
    ids = np.zeros((height, width), np.uint8)
    ids[20:40, 10:30] = 1
    ids[20:40, 70:90] = 2
    return ids


def draw_with_id_swap(frame, *size):
    return np.array([0, 2, 1] if frame >= 3 else [0, 1, 2], np.uint8)[
        draw_two_objects(frame, *size)
    ]


@pytest.mark.parametrize("predictions", ["table", "pngs"])
@pytest.mark.parametrize(
    ("protocol", "expected_cells"),
    [
        ("union", ["6", "100.0", "0.0"]),
        ("unsupervised", ["8", "2", "62.5", "2"]),
        ("semi-supervised", ["6", "2", "33.3", "2"]),
    ],
)
def test_id_swap_score_depends_on_protocol(tmp_path, predictions, protocol, expected_cells):
    write_video_masks(
        tmp_path / "table",
        write_video(tmp_path / "a.mp4", iter_numbered_frames(8)),
        draw_with_id_swap,
    )
    write_masks(tmp_path / "pngs/a", range(8), draw_with_id_swap)
    write_masks(tmp_path / "truth/a", range(8), draw_two_objects)
    options = [f"--truth={tmp_path}/truth", f"--protocol={protocol}"]
    stdout = CliRunner().invoke(evaluate_masks, [f"{tmp_path}/{predictions}", *options]).stdout
    [cells] = [line.split()[1:] for line in stdout.splitlines() if "Mean" in line]
    assert [*cells[: len(expected_cells) - 1], cells[-1]] == expected_cells


def test_ids_beyond_max_proposals_are_reported_and_not_matched(tmp_path):
    write_masks(
        tmp_path / "predictions/a",
        range(22),
        lambda frame, *size: draw_two_objects(0, *size) % 2 * (frame + 1),
    )
    write_masks(
        tmp_path / "truth/a",
        range(22),
        lambda frame, *size: draw_two_objects(0, *size) % 2 * (frame == 21),
    )
    options = [f"--truth={tmp_path}/truth", "--protocol=unsupervised", "--json"]
    result = CliRunner().invoke(evaluate_masks, [f"{tmp_path}/predictions", *options])
    assert json.loads(result.stdout)["j_mean"] == pytest.approx(100 * 20 / 22)
    assert "first 20 were matched in: a." in result.stderr


def test_table_evaluation_excludes_first_and_last_frame(tmp_path):
    write_video_masks(tmp_path / "out", write_video(tmp_path / "a.b.mp4", iter_numbered_frames(12)))
    write_masks(tmp_path / "truth" / "a.b", [4, 8])
    write_masks(
        tmp_path / "truth" / "a.b", [0, 11], lambda *arguments: ~create_box_mask(*arguments)
    )
    result = evaluate_predictions(tmp_path / "out", tmp_path / "truth")
    assert (result.overall_metrics["jf_mean"], result.frame_counts) == (100, {"a.b": 2})
    stdout = (
        CliRunner().invoke(evaluate_masks, [f"{tmp_path}/out", f"--truth={tmp_path}/truth"]).stdout
    )
    assert ["a.b", "2", "100.0"] in [line.split()[:3] for line in stdout.splitlines()]


@pytest.mark.parametrize("first_number", [0, 1])
def test_one_based_frame_names_align_with_predictions(tmp_path, first_number):
    write_masks(
        tmp_path / "truth/frames/a", range(6), format_name=lambda frame: f"{frame + 1:05d}.jpg"
    )
    write_masks(
        tmp_path / "truth/masks/a", [2, 3], format_name=lambda frame: f"{frame + 1:05d}.png"
    )
    write_masks(
        tmp_path / "predictions/a",
        range(6),
        format_name=lambda frame: f"{frame + first_number:05d}.png",
    )
    result = evaluate_predictions(tmp_path / "predictions", tmp_path / "truth")
    assert result.overall_metrics["j_mean"] == 100


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_missing"),
    [
        ([], 1, ["b", "c"]),
        (["--allow-missing"], 0, ["b", "c"]),
        (["--sequence=a"], 0, []),
        (["--sequence=a", "--sequence=c"], 1, ["c"]),
        (["--split=complete"], 0, []),
        (["--split=partial"], 1, ["b"]),
    ],
)
def test_missing_sequence_exits_1_unless_excluded(tmp_path, options, exit_code, expected_missing):
    for directory in ("truth/a", "truth/b", "truth/c", "predictions/a"):
        write_masks(tmp_path / directory, range(3))
    (tmp_path / "truth/ImageSets").mkdir()
    (tmp_path / "truth/ImageSets/complete.txt").write_text("a\n")
    (tmp_path / "truth/ImageSets/partial.txt").write_text("a\nb\n")
    arguments = [f"{tmp_path}/predictions", f"--truth={tmp_path}/truth", "--json", *options]
    result = CliRunner().invoke(evaluate_masks, arguments)
    metrics = json.loads(result.stdout)
    assert (result.exit_code, metrics["missing"], metrics["j_mean"]) == (
        exit_code,
        expected_missing,
        100,
    )
    assert (f": {', '.join(expected_missing)}." in result.stderr) == bool(expected_missing)


def test_evaluation_rejects_unknown_sequence_name(tmp_path):
    write_masks(tmp_path / "a", range(3))
    with pytest.raises(UsageError, match="no sequence named typo"):
        evaluate_predictions(tmp_path, tmp_path, sequence_names=["a", "typo"])


def test_alternating_mask_has_maximum_flicker(tmp_path):
    write_masks(tmp_path / "truth/a", range(5))
    write_masks(
        tmp_path / "predictions/a",
        range(5),
        lambda frame, *size: create_box_mask(0, *size) & (frame % 2 == 0),
    )
    result = evaluate_predictions(tmp_path / "predictions", tmp_path / "truth")
    assert result.overall_metrics["flicker"] == 100


def test_evaluation_rejects_missing_frame_wrong_size_and_unmatched_sequence(tmp_path):
    write_masks(tmp_path / "truth/a", range(4))
    write_masks(tmp_path / "gap/a", [0, 1, 3])
    write_masks(tmp_path / "small/a", range(4), size=(8, 8))
    write_masks(tmp_path / "other/b", range(4))
    for name, error_type, message in [
        ("gap", InputError, "a: .* frame 2"),
        ("small", InputError, "112x64, but .* 8x8"),
        ("other", UsageError, "none of the sequences"),
    ]:
        with pytest.raises(error_type, match=message):
            evaluate_predictions(tmp_path / name, tmp_path / "truth")


def test_evaluation_rejects_ambiguous_video_name(tmp_path):
    clip_path = write_video(tmp_path / "x" / "a.mp4", iter_numbered_frames(3))
    write_video_masks(tmp_path / "out", clip_path)
    write_video_masks(
        tmp_path / "out",
        shutil.copy(clip_path, tmp_path),
        lambda *arguments: np.invert(create_box_mask(*arguments)),
    )
    write_masks(tmp_path / "truth/a", range(3))
    with pytest.raises(UsageError, match="matches several videos"):
        evaluate_predictions(tmp_path / "out", tmp_path / "truth")
    shutil.move(tmp_path / "truth/a", tmp_path / "x")
    assert evaluate_predictions(tmp_path / "out", tmp_path / "x").overall_metrics["j_mean"] == 100
