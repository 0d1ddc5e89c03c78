"""The output of a training run: its recipe, last checkpoint, TensorBoard events and model."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

from uvos_stream.errors import UsageError
from uvos_stream.models.architecture import Architecture
from uvos_stream.storage import files
from uvos_stream.storage.store import NotFoundError, StorageError
from uvos_stream.storage.uri import join_uri
from uvos_stream.train.optimiser import Optimiser
from uvos_stream.train.recipe import DataSettings, Recipe

MODEL_FILENAME = "model.safetensors"
CHECKPOINT_FILENAME = "checkpoint.safetensors"
RECORD_FILENAME = "run.json"
RUN_FORMAT = 2
MUTABLE_ON_RESUME: Any = {
    "device": True,
    "mixed_precision": True,
    "checkpoint_every": True,
    "data": {"root"},
}


class RunDirectory:
    """The local directory or bucket prefix that a training run writes to."""

    def __init__(self, output_uri: str) -> None:
        self.output_uri = output_uri

    def register_recipe(self, recipe: Recipe, data_digest: str) -> Recipe:
        """Write `recipe` and `data_digest` to run.json, and return the recipe to train with.

        Raise UsageError if a checkpoint exists and its run.json differs. A format 1 run keeps its
        stored `model` and `data` settings, because the shipped models and recipes have changed.
        """
        settings = recipe.model_dump(mode="json", exclude=MUTABLE_ON_RESUME, exclude_defaults=True)
        record = {"format": RUN_FORMAT, "labelled data": data_digest, **settings}
        record_uri = join_uri(self.output_uri, RECORD_FILENAME)
        try:
            files.check_bucket(self.output_uri)
            checkpoint_info = files.get_file_info(join_uri(self.output_uri, CHECKPOINT_FILENAME))
            stored_record = json.loads(files.read_bytes(record_uri)) if checkpoint_info else record
            if stored_record.get("format") == 1:
                stored_sections = {key: stored_record.get(key, {}) for key in ("model", "data")}
                data_settings = DataSettings.model_validate(
                    stored_sections["data"] | {"root": recipe.data.root}
                )
                architecture = Architecture.model_validate(stored_sections["model"])
                recipe = recipe.model_copy(update={"model": architecture, "data": data_settings})
                record = {
                    key: value for key, value in (record | stored_sections).items() if value != {}
                }
                stored_record = {key: value for key, value in stored_record.items() if value != {}}
                record["format"] = 1
            if changed_keys := [
                key for key in record | stored_record if record.get(key) != stored_record.get(key)
            ]:
                raise UsageError(
                    f"Cannot resume the run in {self.output_uri}: it has different values for "
                    f"{', '.join(changed_keys)}. Choose a new --out. To initialise from that run's "
                    f"model, add --set start={join_uri(self.output_uri, MODEL_FILENAME)}."
                )
            files.write_bytes(record_uri, json.dumps(record, indent=2).encode())
        except (StorageError, ValueError) as error:
            raise UsageError(f"Cannot use {self.output_uri} for this run: {error}") from error
        return recipe

    def restore_checkpoint(self, network: nn.Module, optimiser: Optimiser) -> int:
        """Load the checkpoint into `network` and `optimiser`, and return its step, or 0 if none."""
        checkpoint_uri = join_uri(self.output_uri, CHECKPOINT_FILENAME)
        try:
            tensors = load(files.read_bytes(checkpoint_uri))
        except NotFoundError:
            return 0
        except SafetensorError as error:
            raise UsageError(
                f"{checkpoint_uri} is not a valid checkpoint ({error}). "
                "Delete it to restart the run."
            ) from error
        network.load_state_dict(_select_by_prefix("network.", tensors))
        optimiser.load_state(_select_by_prefix("optimiser.", tensors))
        return int(tensors["step"])

    def save_checkpoint(self, network: nn.Module, optimiser: Optimiser, step: int) -> None:
        tensors = {f"network.{key}": value for key, value in _get_cpu_state_dict(network).items()}
        tensors |= {f"optimiser.{key}": value for key, value in optimiser.export_state().items()}
        files.write_bytes(
            join_uri(self.output_uri, CHECKPOINT_FILENAME),
            save(tensors | {"step": torch.tensor(step)}),
        )

    def save_tensorboard_events(self, log_directory: Path) -> None:
        for event_file in log_directory.iterdir():
            files.write_bytes(
                join_uri(self.output_uri, f"tensorboard/{event_file.name}"), event_file.read_bytes()
            )

    def save_model(self, network: nn.Module, metadata: dict[str, str]) -> None:
        files.write_bytes(
            join_uri(self.output_uri, MODEL_FILENAME), save(_get_cpu_state_dict(network), metadata)
        )


def _get_cpu_state_dict(network: nn.Module) -> dict[str, torch.Tensor]:
    return {key: value.cpu().contiguous() for key, value in network.state_dict().items()}


def _select_by_prefix(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the entries of `tensors` whose key starts with `prefix`, with `prefix` removed."""
    return {
        key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)
    }
