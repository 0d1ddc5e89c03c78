"""Validation of a recipe and of its models, data and output, before any worker starts."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uvos_stream.config import CONFIGS_DIRECTORY, build_settings, read_yaml
from uvos_stream.errors import UsageError
from uvos_stream.models.file import ModelFile, find_model
from uvos_stream.models.hub import fetch_encoder_weights
from uvos_stream.storage import files
from uvos_stream.storage.store import StorageError
from uvos_stream.storage.uri import join_uri, normalise_uri
from uvos_stream.train.checkpoint import CHECKPOINT_FILENAME, RECORD_FILENAME, RunDirectory
from uvos_stream.train.recipe import Recipe
from uvos_stream.train.sequences import DataSplits, load_splits


@dataclass(frozen=True)
class TrainJob:
    """A validated recipe, with its data splits, output location and initial models."""

    recipe: Recipe
    splits: DataSplits
    output_uri: str
    start_model: ModelFile | None = None
    borrow_model: ModelFile | None = None

    def materialise_locally(self) -> TrainJob:
        """Create the cached frames and masks on this node, and return a job that refers to them."""
        return replace(self, splits=self.splits.materialise_locally())


def read_recipe(config: str | Path, overrides: Mapping[str, Any]) -> Recipe:
    """Return the recipe in `config`, with `overrides` applied.

    `config` is a file path, or a shipped recipe: `finetune` or `configs/train/finetune.yaml`.
    """
    path = Path(config)
    shipped_path = CONFIGS_DIRECTORY / "train" / f"{path.stem}.yaml"
    if (
        not path.is_file()
        and shipped_path.exists()
        and path.parent in (Path(), Path("configs/train"))
    ):
        path = shipped_path
    return build_settings(Recipe, read_yaml(path), overrides)


def plan_job(recipe: Recipe, output_uri: str, worker_count: int = 1) -> TrainJob:
    """Validate the models and data of `recipe`, register it in `output_uri`, and return the job."""
    start_model, borrow_model = (
        find_model(name) if name else None for name in (recipe.start, recipe.borrow)
    )
    if start_model:
        if "model" in recipe.model_fields_set and recipe.model != start_model.architecture:
            raise UsageError(
                f"`model` differs from the architecture of start={recipe.start}. "
                "Remove `model`, or use `borrow` instead of `start`."
            )
        recipe = recipe.model_copy(update={"model": start_model.architecture})
    if recipe.choice_only and not (recipe.model.things and (start_model or borrow_model)):
        raise UsageError("choice_only=true requires model.things=true, and `start` or `borrow`.")
    output_uri = normalise_uri(output_uri)
    use_all_splits = _has_format_1_checkpoint(output_uri)
    splits = load_splits(recipe.data, use_all_splits)
    still_flags = {sequence.is_still for sequence in splits.train}
    clip_counts = [(recipe.batch.videos, recipe.batch.stills)[is_still] for is_still in still_flags]
    has_unmixed_batches = recipe.batch.stills_every or recipe.batch.stills_first
    min_clip_count = (
        min(filter(None, clip_counts), default=0) if has_unmixed_batches else sum(clip_counts)
    )
    if min_clip_count < worker_count:
        raise UsageError(
            f"A step has {min_clip_count} clips of this data for {worker_count} workers, and each "
            "worker needs at least one. Increase batch.stills or batch.videos, or reduce --workers."
        )
    if recipe.task == "segment" and recipe.model.has_frozen_encoder:
        fetch_encoder_weights(recipe.model.encoder)
    stored_recipe = RunDirectory(output_uri).register_recipe(recipe, splits.digest)
    if stored_recipe != recipe:  # No initial model is needed: the checkpoint has all the weights.
        return TrainJob(stored_recipe, load_splits(stored_recipe.data, use_all_splits), output_uri)
    return TrainJob(recipe, splits, output_uri, start_model, borrow_model)


def _has_format_1_checkpoint(output_uri: str) -> bool:
    """Return True if `output_uri` holds a checkpoint of a format 1 run.

    Such a run trained on every split of a dataset with no `split`, and must resume on that data.
    """
    files.check_bucket(output_uri)
    with suppress(StorageError, ValueError):  # `register_recipe` reports these errors.
        if files.get_file_info(join_uri(output_uri, CHECKPOINT_FILENAME)):
            return (
                json.loads(files.read_bytes(join_uri(output_uri, RECORD_FILENAME))).get("format")
                == 1
            )
    return False
