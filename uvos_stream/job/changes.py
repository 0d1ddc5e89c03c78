"""Descriptions of the differences between two jobs' mask settings, by CLI option or setting."""

import json
from typing import Any

from uvos_stream.job.settings import JobSettings
from uvos_stream.masks.records import JobRecord
from uvos_stream.settings import PRESETS

_CLI_OPTION_KEYS = ("fps", "start", "end", "find")


def describe_changes(old_job: JobRecord, new_job: JobRecord) -> str:
    """Return a message that lists the mask settings that differ between `old_job` and `new_job`.

    Differences that result from a change of preset are reported once, as `--preset`.

    >>> describe_changes(JobRecord({"fps": None}), JobRecord({"fps": 2.0}))
    '--fps was unset, now 2'
    """
    old_settings = old_job.mask_settings
    new_settings = new_job.mask_settings
    changed_keys = [
        key
        for key in sorted(old_settings | new_settings)
        if old_settings.get(key) != new_settings.get(key)
    ]
    explicit_keys = [
        key
        for key in changed_keys
        if not (_has_preset_value(old_job, key) and _has_preset_value(new_job, key))
    ]
    changes = (
        [f"--preset was {old_job.preset}, now {new_job.preset}"]
        if explicit_keys != changed_keys
        else []
    )
    for key in explicit_keys:
        if key == "model" and old_job.model != new_job.model:
            changes.append(f"--model was {old_job.model}, now {new_job.model}")
        elif key == "model":
            changes.append(f"the model {new_job.model} now has different weights")
        else:
            name = f"--{key}" if key in _CLI_OPTION_KEYS else key
            changes.append(
                f"{name} was {_format_value(old_settings.get(key))}, "
                f"now {_format_value(new_settings.get(key))}"
            )
    return "; ".join(changes)


def _has_preset_value(job: JobRecord, key: str) -> bool:
    if job.preset not in PRESETS:
        return False
    preset_settings = JobSettings.from_layers(None, {"preset": job.preset}).get_mask_settings("")
    return preset_settings.get(key) == job.mask_settings.get(key)


def _format_value(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(prompt, str) for prompt in value):
        return f'"{", ".join(value)}"' if value else "unset"
    return "unset" if value is None else json.dumps(value).strip('"').removesuffix(".0")
