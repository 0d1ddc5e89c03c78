import json
import shutil

import cv2
import numpy as np
import pytest

from tests.train.conftest import render_ball_frame
from uvos_stream.config import CONFIGS_DIRECTORY
from uvos_stream.errors import UsageError
from uvos_stream.train.job import plan_job, read_recipe
from uvos_stream.train.sequences import load_splits


def test_plan_job_reports_every_invalid_mask(data_root, recipe_factory, tmp_path):
    shutil.copy(data_root / "ball/00000.png", data_root / "ball/00099.png")
    shutil.copy(data_root / "ball/00000.png", data_root / "masks/orphan.png")
    cv2.imwrite(str(data_root / "ball/00005.png"), np.zeros((10, 20), np.uint8))
    (data_root / "ball/00010.png").write_text("not an image")
    with pytest.raises(UsageError) as exc_info:
        plan_job(recipe_factory(), str(tmp_path / "run"))
    for expected_message in (
        "00099.png has no frame",
        "orphan.png has no frame",
        "00005.png is 20x10",
        "00010.png",
    ):
        assert expected_message in str(exc_info.value)
    assert not (tmp_path / "run").exists()


def test_held_out_videos_are_excluded_from_train_split(recipe_factory, tmp_path):
    recipe = recipe_factory(**{"data.held_videos": ["ball"]})
    splits = plan_job(recipe, str(tmp_path / "run")).splits
    assert [sequence.name for sequence in splits.val] == ["ball"]
    assert [sequence.name for sequence in splits.train] == ["still0", "still1", "still2"]


def write_frames(frame_directory, mask_directory):
    for directory, suffix, image in zip(
        (frame_directory, mask_directory), ("jpg", "png"), render_ball_frame(0), strict=True
    ):
        directory.mkdir(parents=True, exist_ok=True)
        for frame_number in range(2):
            cv2.imwrite(str(directory / f"{frame_number:05d}.{suffix}"), image)


def write_davis_dataset(root):
    (root / "ImageSets/2017").mkdir(parents=True)
    for name, split in (("first", "train"), ("second", "val")):
        write_frames(root / "JPEGImages/480p" / name, root / "Annotations/480p" / name)
        (root / f"ImageSets/2017/{split}.txt").write_text(name)


def write_split_directories(root):
    for name, split in (("first", "train"), ("second", "valid")):
        write_frames(root / split / "JPEGImages" / name, root / split / "Annotations" / name)


def write_coco_dataset(root):
    for directory_name in ("images", "annotations"):
        (root / directory_name).mkdir(parents=True)
    for name, split in (("first", "train"), ("second", "val")):
        cv2.imwrite(str(root / f"images/{name}.jpg"), render_ball_frame(0)[0])
        image = {"id": 1, "file_name": f"{name}.jpg", "height": 96, "width": 160}
        annotation = {
            "id": 1,
            "image_id": 1,
            "category_id": 1,
            "segmentation": [[9, 9, 60, 9, 60, 60]],
        }
        coco = {
            "images": [image],
            "annotations": [annotation],
            "categories": [{"id": 1, "name": "a"}],
        }
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(coco))


@pytest.mark.parametrize("subdirectory", [".", "set"])
@pytest.mark.parametrize(
    "write_dataset", [write_davis_dataset, write_split_directories, write_coco_dataset]
)
def test_plan_job_defaults_to_train_split_of_dataset(
    recipe_factory, tmp_path, write_dataset, subdirectory, caplog
):
    write_dataset(tmp_path / "dataset" / subdirectory)
    job = plan_job(
        recipe_factory(**{"data.root": str(tmp_path / "dataset")}), str(tmp_path / "run")
    )
    assert {sequence.name for sequence in job.splits.train + job.splits.val} == {"first"}
    assert "train split" in caplog.text


def test_format_1_resume_uses_all_splits(recipe_factory, tmp_path):
    write_davis_dataset(tmp_path / "DAVIS")
    recipe = recipe_factory(**{"data.root": str(tmp_path / "DAVIS")})
    output_directory = tmp_path / "run"
    plan_job(recipe, str(output_directory))
    format_1_fields = {
        "format": 1,
        "labelled data": load_splits(recipe.data, use_all_splits=True).digest,
    }
    record_path = output_directory / "run.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | format_1_fields))
    (output_directory / "checkpoint.safetensors").touch()
    splits = plan_job(recipe, str(output_directory)).splits
    assert {sequence.name for sequence in splits.train} == {"first", "second"}


def test_worker_rebuilds_data_without_driver_cache(
    data_root, recipe_factory, tmp_path, monkeypatch
):
    write_coco_dataset(data_root / "coco")
    monkeypatch.chdir(data_root)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "driver"))
    job = plan_job(recipe_factory(**{"data.root": "."}), str(tmp_path / "run"))
    expected_images = [sequence.read_labelled_image(0) for sequence in job.splits.train]
    shutil.rmtree(tmp_path / "driver")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "worker"))
    for sequence, expected in zip(
        job.materialise_locally().splits.train, expected_images, strict=True
    ):
        np.testing.assert_equal(vars(sequence.read_labelled_image(0)), vars(expected))


def test_read_pixels_composites_transparent_image_over_black(data_root, recipe_factory):
    pixels, mask = render_ball_frame(0)
    (data_root / "images/still0.jpg").unlink()
    cv2.imwrite(str(data_root / "images/still0.png"), np.dstack([pixels, mask]))
    splits = load_splits(recipe_factory().data)
    (still,) = (sequence for sequence in splits.train + splits.val if sequence.name == "still0")
    assert (still.read_pixels(0) == np.where(mask[..., None], pixels[..., ::-1], 0)).all()


def test_plan_job_rejects_more_workers_than_clips(recipe_factory, tmp_path):
    with pytest.raises(UsageError, match="3 clips of this data for 4 workers"):
        plan_job(recipe_factory(), str(tmp_path / "run"), worker_count=4)


def test_plan_job_rejects_unwritable_output(recipe_factory, data_root):
    with pytest.raises(UsageError, match="Cannot use"):
        plan_job(recipe_factory(), str(data_root / "ball.mp4" / "run"))


@pytest.mark.parametrize(
    "path", sorted((CONFIGS_DIRECTORY / "train").iterdir()), ids=lambda path: path.stem
)
def test_shipped_recipes_exclude_davis_val_split(path):
    sources = read_recipe(path.stem, {}).data.sets
    assert all(source.split == "train" for source in sources if "DAVIS" in source.path)
