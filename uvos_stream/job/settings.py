"""The settings of a batch job."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from uvos_stream.config import Seconds, Section
from uvos_stream.settings import Settings

MASKS_VERSION = 2
"""Increment this when a code change alters the rows for the same input, model and settings."""


class ShardSettings(Section):
    frames: int | None = Field(
        None, ge=1, description="Frames per shard. Unset: 1,024, and 8 in a run's first shard."
    )
    retries: int = Field(3, ge=0, description="Maximum retries of a shard before its video fails.")


class WorkerSettings(Section):
    models: int | None = Field(
        None, ge=1, description="Maximum number of model actors. Unset: as many as fit the cluster."
    )
    gpu_lanes: int = Field(16, ge=1, le=256, description="Worker slots per GPU.")
    gpu_models: int = Field(
        2, ge=1, le=64, description="Model actors per GPU, which share its worker slots."
    )
    chunk_mb: float = Field(
        16, gt=0, le=1024, description="Size of a chunk of frames sent between actors, in MB."
    )
    hang_s: Seconds = Field(
        30,
        ge=1,
        description="Seconds without progress after which a decode actor times out. Model and "
        "CRF actors have ten times this timeout.",
    )


class JobSettings(Settings):
    fps: float | None = Field(
        None, gt=0, description="Sample the first frame at or after each k/fps seconds."
    )
    start: Seconds = Field(0, ge=0, description="Sample frames at or after this `time_s`.")
    end: Seconds | None = Field(None, gt=0, description="Sample frames before this `time_s`.")
    gpus: int | None = Field(None, ge=0, description="Maximum number of GPUs. Unset: all.")
    shard: ShardSettings = ShardSettings()
    workers: WorkerSettings = WorkerSettings()

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError("end must be later than start")
        if self.device == "cuda" and self.gpus == 0:
            raise ValueError("device=cuda needs a GPU, but gpus is 0")
        return self

    @classmethod
    def from_options(
        cls, config: str | Path | None, settings: Mapping[str, Any] | None, **options: Any
    ) -> Self:
        """Return settings merged from the YAML file `config`, `settings` and `options`.

        Later sources take precedence. Options whose value is None are ignored.

        >>> JobSettings.from_options(None, {"shard.frames": 64}, fps=2, end=None).shard.frames
        64
        """
        overrides = {
            key: str(value) if isinstance(value, Path) else value
            for key, value in options.items()
            if value is not None
        }
        return cls.from_layers(config, {**(settings or {}), **overrides})

    def get_mask_settings(self, model_digest: str) -> dict[str, Any]:
        """Return the settings that determine the rows, by dotted key, including `model_digest`.

        All videos in a table share these settings.

        >>> JobSettings(fps=2).get_mask_settings("9f2c")["fps"]
        2.0
        """
        # The preset is represented by the settings that it changes, and the model by its digest.
        excluded_fields = {"preset", "device", "gpus", "shard", "workers"}
        mask_settings = _flatten_keys(self.model_dump(mode="json", exclude=excluded_fields))
        del mask_settings["looks.live_per_second"]
        return mask_settings | {"model": model_digest, "version": MASKS_VERSION}


def _flatten_keys(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_settings = {}
    for name, value in tree.items():
        key = prefix + name
        flat_settings.update(
            _flatten_keys(value, f"{key}.") if isinstance(value, dict) else {key: value}
        )
    return flat_settings
