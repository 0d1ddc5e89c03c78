"""Resumption of interrupted runs. Each fixture was written by the release that used its format."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from uvos_stream.errors import UsageError
from uvos_stream.models.file import find_model
from uvos_stream.train.job import plan_job, read_recipe
from uvos_stream.train.loop import run_training

FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"


def plan_resumed_job(tmp_path, run_format, **overrides):
    output_directory = shutil.copytree(
        FIXTURES_DIRECTORY / f"run-format-{run_format}", tmp_path / "run"
    )
    overrides |= {"data.root": str(FIXTURES_DIRECTORY / "run-data")}
    return plan_job(
        read_recipe(FIXTURES_DIRECTORY / "run-data/recipe.yaml", overrides), str(output_directory)
    )


@pytest.mark.parametrize("run_format", [1, 2])
def test_training_resumes_from_checkpoint_of_each_format(tmp_path, run_format):
    reported_steps = []
    run_training(
        plan_resumed_job(tmp_path, run_format),
        torch.device("cpu"),
        lambda step, _: reported_steps.append(step),
    )
    assert reported_steps == [3, 4]
    checkpoint = load_file(FIXTURES_DIRECTORY / f"run-format-{run_format}/checkpoint.safetensors")
    for name, weight in load_file(tmp_path / "run/model.safetensors").items():
        torch.testing.assert_close(weight, checkpoint[f"network.{name}"], rtol=0, atol=0.01)


def test_format_1_resume_keeps_stored_architecture(tmp_path):
    job = plan_resumed_job(tmp_path, 1, **{"model.things": True, "data.held_frames": 0.15})
    run_training(job, torch.device("cpu"))
    assert not find_model(str(tmp_path / "run/model.safetensors")).architecture.things


def test_format_1_resume_rejects_changed_step_count(tmp_path):
    with pytest.raises(UsageError, match="different values for steps"):
        plan_resumed_job(tmp_path, 1, steps=9)
