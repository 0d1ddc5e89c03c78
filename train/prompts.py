"""Training prompts for the mask tracking head, perturbed to simulate a tracker's errors."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uvos_stream.looks.motion import pixel_grid, warp
from uvos_stream.structures import FloatArray, resize_image
from uvos_stream.train.augment import sample_smooth_noise
from uvos_stream.train.instance_targets import InstanceCoverage, pool_to_patches

PROMPTS_PER_VIEW = 2
MERGE_PROBABILITY = 0.1


@dataclass(frozen=True)
class TrackingPrompt:
    """The inputs and the target for tracking one instance in one view of h by w patches."""

    instance_ids: list[int]
    """The instance's id, or two ids to simulate a hint that merges two instances."""
    target_mask: FloatArray
    """(2h, 2w) ground-truth coverage."""
    prior: FloatArray
    """(2, 2h, 2w) expected coverage of the instance, and of the other instances."""
    references: list[tuple[int, FloatArray]]
    """Two reference views of the clip: each one's index, and its patch coverage (n, 2)."""


def sample_prompts(
    rng: Generator, coverages: list[InstanceCoverage], view_index: int, *, has_local_ids: bool
) -> list[TrackingPrompt]:
    """Return prompts for a few instances of view `view_index`, and sometimes for an absent one.

    `coverages` has one entry per view of the clip. If `has_local_ids` is True, ids do not
    correspond between views, so the other views are not used as references.
    """
    current_coverage = coverages[view_index]
    if has_local_ids:
        coverages = [
            current_coverage if index == view_index else replace(coverage, ids=[])
            for index, coverage in enumerate(coverages)
        ]
    weights = current_coverage.masks.sum((1, 2), np.float64) ** 0.4
    prompt_count = min(PROMPTS_PER_VIEW, len(weights))
    ids = (
        rng.choice(current_coverage.ids, prompt_count, False, weights / weights.sum()).tolist()
        if prompt_count
        else []
    )
    absent_ids = sorted(
        {instance_id for coverage in coverages for instance_id in coverage.ids}
        - {*current_coverage.ids}
    )
    if absent_ids and rng.random() < 0.4:
        ids.append(int(rng.choice(absent_ids)))
    prompts = [_sample_prompt(rng, coverages, view_index, instance_id) for instance_id in ids]
    if prompt_count == PROMPTS_PER_VIEW and rng.random() < MERGE_PROBABILITY:
        merged_prompt = _sample_prompt(
            rng, [coverage.merge_instances(*ids[:2]) for coverage in coverages], view_index, ids[0]
        )
        prompts[1] = replace(merged_prompt, instance_ids=ids[:2])
    return prompts


def _sample_prompt(
    rng: Generator, coverages: list[InstanceCoverage], view_index: int, instance_id: int
) -> TrackingPrompt:
    current_coverage = coverages[view_index]
    target_mask = current_coverage.get_mask(instance_id)
    is_present = instance_id in current_coverage.ids
    candidate_views = [
        index
        for index, coverage in enumerate(coverages)
        if index != view_index and instance_id in coverage.ids
    ]
    has_references = bool(candidate_views) and (not is_present or rng.random() < 0.85)
    references = [(view_index, np.zeros((target_mask.size // 4, 2), np.float32))] * 2
    if has_references:
        reference_views = rng.permutation(candidate_views)[[0, -1]].tolist()
        references = [
            (index, _sample_patch_coverage(rng, coverages[index], instance_id))
            for index in reference_views
        ]
    other_ids = [other_id for other_id in current_coverage.ids if other_id != instance_id]
    prior = target_mask
    prior_draw = rng.random()
    if not is_present:
        # The prior is another instance's mask, or the absent instance's mask in another view.
        use_other_instance = other_ids and prior_draw < 0.5
        previous_mask = resize_image(
            coverages[candidate_views[0]].get_mask(instance_id),
            (target_mask.shape[1], target_mask.shape[0]),
        )
        prior = (
            current_coverage.get_mask(other_ids.pop(rng.integers(len(other_ids))))
            if use_other_instance
            else previous_mask
        )
    elif has_references and prior_draw < 0.1 and other_ids:
        prior = target_mask * (prior_draw < 0.07) + current_coverage.get_mask(
            other_ids.pop(rng.integers(len(other_ids)))
        )
    if rng.random() < 0.15:
        prior = _erase_random_region(rng, prior)
    relative_error = np.exp(rng.uniform(np.log(0.02), np.log(0.7 if has_references else 0.15)))
    prior = _deform_mask(rng, prior, relative_error) * (not has_references or rng.random() > 0.12)
    negative_prior = sum(
        (current_coverage.get_mask(other_id) for other_id in other_ids if rng.random() < 0.6),
        0 * target_mask,
    )
    negative_prior = _deform_mask(rng, negative_prior, relative_error / 3) * (1 - prior)
    return TrackingPrompt([instance_id], target_mask, np.stack([prior, negative_prior]), references)


def _sample_patch_coverage(
    rng: Generator, coverage: InstanceCoverage, instance_id: int
) -> FloatArray:
    """Return the noisy foreground and background fractions (hw, 2) of `instance_id` per patch."""
    mask = coverage.get_mask(instance_id)
    if rng.random() < 0.15:
        mask = _erase_random_region(rng, mask)
    foreground = pool_to_patches(_deform_mask(rng, mask, rng.uniform(0, 0.04))).ravel()
    # Two views of a still image match far better than two video frames, so drop some patches.
    keep_mask = rng.random(foreground.shape) > rng.uniform(0, 0.6) * (foreground.sum() > 8)
    return (np.stack([foreground, 1 - foreground], 1) * keep_mask[:, None]).astype(np.float32)


def _erase_random_region(rng: Generator, mask: FloatArray) -> FloatArray:
    """Return `mask` (2h, 2w) with a smooth random region of 10% to 50% of its area set to 0."""
    noise = sample_smooth_noise(rng, (mask.shape[1], mask.shape[0]), int(rng.integers(3, 8)))[
        ..., 0
    ]
    foreground_noise = noise[mask >= mask.max() / 2]
    return mask * (noise >= np.quantile(foreground_noise, rng.uniform(0.1, 0.5)))


def _deform_mask(rng: Generator, mask: NDArray[Any], relative_error: float) -> NDArray[Any]:
    """Return `mask` (2h, 2w) shifted, scaled and warped by about `relative_error` of its size."""
    if not mask.any():
        return mask
    grid = pixel_grid(*mask.shape)
    offset_scale = relative_error * (np.sqrt(mask.sum()) + 2)
    centre = (grid * mask[..., None]).sum((0, 1)) / mask.sum()
    deformation = sample_smooth_noise(rng, (mask.shape[1], mask.shape[0]), int(rng.integers(3, 12)))
    offset = offset_scale * (
        0.6 * rng.normal(0, 1, 2) + min(0.5, 0.08 / (relative_error + 1e-3)) * deformation
    )
    source_grid = (
        centre + (grid - centre) * np.exp(rng.normal(0, min(relative_error, 0.2), 2)) + offset
    )
    return warp(mask.astype(np.float32), source_grid.astype(np.float32), cv2.BORDER_CONSTANT)
