"""The `uvos segment` command that reproduces a table's settings for one video."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import VideoRecord
from uvos_stream.settings import Settings
from uvos_stream.storage.uri import join_uri

_OPTION_DEFAULTS = {"fps": None, "start": 0, "end": None}


def format_segment_command(
    table: MaskTable,
    record: VideoRecord,
    output_uri: str,
    overrides: Mapping[str, Any] | None = None,
) -> str:
    """Return the shell command that segments the video of `record` into `output_uri`.

    The command sets each mask setting of `table` that differs from its preset, after `overrides`
    are applied.
    """
    assert table.job_record
    model = table.job_record.model or "rgbl"
    preset = table.job_record.preset or "balanced"
    uri = join_uri(table.root, record.relative_path) if table.root else record.uri
    arguments = ["uvos", "segment", uri, "--out", output_uri]
    arguments += ["--root", table.root or record.root] if record.root else []
    arguments += ["--model", model] if model != "rgbl" else []
    arguments += ["--preset", preset] if preset != "balanced" else []
    defaults = Settings.from_layers(None, {"preset": preset}).model_dump(mode="json")
    for key, value in {**table.job_record.mask_settings, **(overrides or {})}.items():
        section, _, name = key.rpartition(".")
        if key in _OPTION_DEFAULTS:
            arguments += [f"--{key}", str(value)] if value != _OPTION_DEFAULTS[key] else []
        elif key == "find" and value and Settings(find=", ".join(value)).find == tuple(value):
            arguments += ["--find", ", ".join(value)]
        elif key != "model" and value != defaults.get(section, defaults).get(name, value):
            arguments += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(arguments)
