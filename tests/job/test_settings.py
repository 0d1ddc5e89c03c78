"""Tests of job settings, their documentation, and which of them determine a table's masks."""

import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from uvos_stream.config import CONFIGS_DIRECTORY, iter_setting_keys
from uvos_stream.job.settings import JobSettings

SETTINGS_PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


def get_mask_settings(**settings):
    return JobSettings.from_options(None, settings).get_mask_settings("a hash")


def test_settings_page_lists_every_setting_with_default():
    documented_defaults = dict(
        re.findall(r"^\| `([\w.]+)` \| `?(.*?)`? \|", SETTINGS_PAGE.read_text(), re.MULTILINE)
    )
    defaults = JobSettings().model_dump(mode="json")
    assert {
        key: yaml.safe_load(text.replace("unset", "")) for key, text in documented_defaults.items()
    } == {key: reduce(dict.get, key.split("."), defaults) for key in iter_setting_keys(JobSettings)}


@pytest.mark.parametrize("example_path", sorted((CONFIGS_DIRECTORY / "jobs").glob("*.yaml")))
def test_options_override_example_config(example_path):
    assert JobSettings.from_options(example_path, {}, fps=None).fps == 2
    assert JobSettings.from_options(example_path, {"fps": 3}, fps=4).fps == 4


def test_mask_settings_exclude_workers_device_and_shard_size():
    execution_settings = {
        "device": "cpu",
        "gpus": 1,
        "shard": {"frames": 5},
        "workers": {"models": 1},
    }
    assert get_mask_settings(**execution_settings, start=0) == get_mask_settings()


@pytest.mark.parametrize(
    "change",
    [{"fps": 2}, {"end": 1}, {"preset": "fast"}, {"crf.backend": "none"}, {"roi": [0, 0, 1, 0.5]}],
)
def test_mask_settings_include_settings_that_affect_masks(change):
    assert get_mask_settings(**change) != get_mask_settings()
