"""Collation of clips for an instance model: each view's dense targets and tracking prompts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.looks.view import PATCH
from uvos_stream.train.batches import (
    Batch,
    SeededClip,
    augment_clip,
    build_batch,
    build_clip_edges,
    stack_samples,
)
from uvos_stream.train.instance_targets import (
    InstanceCoverage,
    build_dense_targets,
    pool_to_patches,
)
from uvos_stream.train.prompts import TrackingPrompt, sample_prompts
from uvos_stream.train.recipe import Recipe
from uvos_stream.train.sample_cache import Sample

EDGE_CROP_PATCHES = 10
"""The side of the boundary crop that trains the edge refiner, which is local and expensive."""
DROPPED_KEYS = ("truth", "salience", "animate", "scenery", "rough", "jitter", "divided", "filmed")
"""The keys of a sample that are not needed once its targets and prompts are built."""


def collate_instance_clips(clips: list[SeededClip], recipe: Recipe) -> Batch:
    """Return the views of `clips` as a batch with dense targets and mask tracking prompts."""
    samples: list[Sample] = []
    prompts_by_sample: list[list[Sample]] = []
    for clip in clips:
        rng = clip.rng or np.random.default_rng(0)
        views = augment_clip(clip)
        clip_offset = len(samples)
        coverages = [InstanceCoverage.from_id_map(view["truth"].numpy()) for view in views]
        for view_index, (view, coverage) in enumerate(zip(views, coverages, strict=True)):
            samples.append(
                {name: tensor for name, tensor in view.items() if name not in DROPPED_KEYS}
                | _to_tensors(build_dense_targets(view, coverage, rng))
            )
            has_local_ids = "divided" in view
            view_prompts = (
                []
                if recipe.choice_only
                else sample_prompts(rng, coverages, view_index, has_local_ids=has_local_ids)
            )
            prompts_by_sample.append(
                list(_iter_prompt_tensors(rng, view, view_prompts, clip_offset))
            )
    batch, order = build_batch(samples, [build_clip_edges(clip, recipe) for clip in clips])
    batch_indices = torch.tensor(order).argsort()
    max_patch_count = max(sample["objectness"].numel() for sample in samples)
    sample_indices = iter(order)
    prompts_by_group = []
    for group in batch.groups:
        group_prompts = [
            prompt | {"row": torch.tensor(row)}
            for row in range(len(group["wide"]))
            for prompt in prompts_by_sample[next(sample_indices)]
        ]
        prompts_by_group.append(
            _stack_prompts(group_prompts, batch_indices, max_patch_count) if group_prompts else {}
        )
    return replace(batch, prompts=prompts_by_group)


def _iter_prompt_tensors(
    rng: Generator, view: Sample, prompts: list[TrackingPrompt], clip_offset: int
) -> Iterator[Sample]:
    """Yield each of `prompts` as tensors, with `clip_offset` added to its reference indices.

    The first prompt whose instance has an accurate boundary also gets an edge crop of `view`.
    """
    edge_crop: dict[str, Any] = {}
    for prompt in prompts:
        reference_indices, patch_coverages = zip(*prompt.references, strict=True)
        arrays = {
            "target_mask": prompt.target_mask,
            "prior": prompt.prior,
            "references": np.add(clip_offset, reference_indices),
        }
        arrays |= {
            f"patch_coverage_{slot}": coverage for slot, coverage in enumerate(patch_coverages)
        }
        if not edge_crop and not view["rough"][prompt.instance_ids].any():
            arrays |= (edge_crop := _sample_edge_crop(rng, view, prompt))
        yield _to_tensors(arrays)


def _sample_edge_crop(rng: Generator, view: Sample, prompt: TrackingPrompt) -> dict[str, Any]:
    """Return a random crop of `view` on the boundary of the target of `prompt`, or an empty dict.

    `edge_corner` (2,) is its top-left patch. `edge_pixels` is (H, W, 3), and its masks are (H, W).
    """
    patch_mask = pool_to_patches(prompt.target_mask)
    boundary_patches = np.argwhere((patch_mask > 0.05) & (patch_mask < 0.95))
    if not len(boundary_patches):
        return {}
    crop_shape = np.minimum(patch_mask.shape, EDGE_CROP_PATCHES)
    corner = (rng.choice(boundary_patches) - rng.integers(2, EDGE_CROP_PATCHES - 2, 2)).clip(
        0, patch_mask.shape - crop_shape
    )
    crop_slices = tuple(map(slice, PATCH * corner, PATCH * (corner + crop_shape), strict=True))
    ids = view["truth"].numpy()[crop_slices]
    return {
        "edge_corner": corner,
        "edge_pixels": view["pixels"].numpy()[crop_slices],
        "edge_target": np.isin(ids, prompt.instance_ids),
        "edge_valid": ids != VOID_ID,
    }


def _stack_prompts(
    prompts: list[Sample], batch_indices: torch.Tensor, max_patch_count: int
) -> Sample:
    """Return the P `prompts` of one group, stacked into tensors.

    `batch_indices` (N,) maps each sample index to its index in the batch. The references'
    `patch_coverage` is zero-padded to shape (2, P, `max_patch_count`, 2).
    """
    tensors = stack_samples(prompts, ("row", "target_mask", "references", "prior"))
    tensors |= {
        "references": batch_indices[tensors["references"]],
        "prior": tensors["prior"].float(),
    }
    tensors["patch_coverage"] = torch.zeros(2, len(prompts), max_patch_count, 2)
    for index, prompt in enumerate(prompts):
        for slot in range(2):
            coverage = prompt[f"patch_coverage_{slot}"]
            tensors["patch_coverage"][slot, index, : len(coverage)] = coverage
    if edge_indices := [index for index, prompt in enumerate(prompts) if "edge_corner" in prompt]:
        edge_keys = [name for name in prompts[edge_indices[0]] if name.startswith("edge_")]
        tensors |= stack_samples([prompts[index] for index in edge_indices], edge_keys) | {
            "edge_indices": torch.tensor(edge_indices)
        }
    return tensors


def _to_tensors(arrays: dict[str, Any]) -> Sample:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
