"""Collation of cached clips into batches of tensors."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from uvos_stream.models.window import create_window_rule
from uvos_stream.settings import WindowSettings
from uvos_stream.train.recipe import Recipe
from uvos_stream.train.sample_cache import Sample


@dataclass(frozen=True)
class SeededClip:
    """A clip and the random generator for its augmentation. `rng` is None during validation."""

    samples: list[Sample]
    rng: Generator | None = None


@dataclass(frozen=True)
class Batch:
    """The N views of a training step, grouped by shape."""

    groups: list[Sample]
    """The stacked samples of each view shape."""
    edges: Tensor
    """(N, N) attention adjacency matrix, with the views in the order of `groups`."""
    prompts: list[Sample] = field(default_factory=list)
    """The stacked mask tracking prompts of each group."""

    def to_device(self, device: torch.device) -> Batch:
        groups, prompts = (
            [
                {name: tensor.to(device, non_blocking=True) for name, tensor in sample.items()}
                for sample in samples
            ]
            for samples in (self.groups, self.prompts)
        )
        return Batch(groups, self.edges.to(device, non_blocking=True), prompts)


def build_batch(samples: list[Sample], clip_edges: list[Tensor]) -> tuple[Batch, list[int]]:
    """Group `samples` by shape, and return the batch and each view's index in `samples`.

    `clip_edges` holds one square adjacency matrix per clip, in the order of `samples`.
    """
    indices_by_shape = defaultdict(list)
    for index, sample in enumerate(samples):
        indices_by_shape[sample["pixels"].shape].append(index)
    order = [index for indices in indices_by_shape.values() for index in indices]
    groups = [
        stack_samples([samples[index] for index in indices], samples[0])
        for indices in indices_by_shape.values()
    ]
    return Batch(groups, torch.block_diag(*clip_edges)[order][:, order]), order


def stack_samples(samples: list[Sample], names: Iterable[str]) -> Sample:
    """Return the tensors of `samples` that are in `names`, stacked along a new first axis."""
    return {name: torch.stack([sample[name] for sample in samples]) for name in names}


def dequantise_features(features: Tensor) -> Tensor:
    """Convert `features`, float8 values viewed as uint8, to a float tensor of the same shape.

    A lookup table is several times faster than torch's float8 conversion.
    """
    table = torch.arange(256, dtype=torch.uint8, device=features.device).view(torch.float8_e4m3fn)
    dtype = torch.bfloat16 if torch.is_autocast_enabled(features.device.type) else torch.float32
    return table.to(dtype).index_select(0, features.flatten().int()).view(features.shape)


def augment_clip(clip: SeededClip) -> list[Sample]:
    """Return the samples of `clip` with the augmentations that need no new encoder features.

    These are a horizontal flip, and `jitter` (4,) for the ground-truth box.
    """
    rng = clip.rng
    samples = [dict(sample) for sample in clip.samples]
    has_features = "features" in samples[0]
    should_flip = rng and has_features and rng.random() < 0.5
    for sample in samples:
        sample["jitter"] = torch.tensor(rng.normal(0, 0.1, 4) if rng else np.zeros(4)).float()
        if has_features:
            sample["features"] = sample["features"].view(torch.uint8)
        if should_flip:
            for key in ("features", "pixels", "motion", "truth"):
                sample[key] = sample[key].flip(1)
            left, top, right, bottom = sample["norm_xyxy"]
            sample["norm_xyxy"] = torch.stack([1 - right, top, 1 - left, bottom])
    return samples


def build_clip_edges(clip: SeededClip, recipe: Recipe) -> Tensor:
    """Return the (N, N) attention adjacency matrix of the N views of `clip`."""
    architecture = recipe.model
    detection_count = sum(bool(sample["wide"]) for sample in clip.samples)
    is_pair = recipe.data.sampling == "pairs"
    # Some clips get a causal window, because a live stream has no future frames.
    is_causal = bool(clip.rng and architecture.has_frozen_encoder and clip.rng.random() < 0.3)
    rule = create_window_rule(architecture, WindowSettings())
    return torch.from_numpy(
        rule.build_clip_edges(
            len(clip.samples), detection_count, is_pair=is_pair, is_causal=is_causal
        )
    )
