"""Training targets from a view's id map, on the grids of the instance and mask tracking heads.

A view has h by w patches, and each patch has 2 by 2 cells.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.looks.view import PATCH
from uvos_stream.structures import FloatArray
from uvos_stream.train.labelled_image import UNKNOWN_LABEL
from uvos_stream.train.sample_cache import Sample

CELL_SIDE = PATCH // 2
MIN_AREA_CELLS = 0.6
"""An instance with a smaller area, in cells, is excluded from the targets."""
SEED_COUNT = 32
MAX_BOXES = 8


@dataclass(frozen=True)
class InstanceCoverage:
    """The fraction of each cell that each instance of a view covers."""

    ids: list[int]
    masks: FloatArray
    """(K, 2h, 2w) coverage, in the order of `ids`."""
    valid_fraction: FloatArray
    """(2h, 2w) fraction of each cell that is background or belongs to one of `ids`."""

    @classmethod
    def from_id_map(cls, id_map: NDArray[np.uint8]) -> InstanceCoverage:
        """Return the coverage of the instances in `id_map` (H, W)."""
        grid_height, grid_width = id_map.shape[0] // CELL_SIDE, id_map.shape[1] // CELL_SIDE
        present_ids = np.flatnonzero(np.bincount(id_map.ravel()))
        bin_offsets = np.zeros(256, np.int32)
        bin_offsets[present_ids] = np.arange(len(present_ids)) * grid_height * grid_width
        bin_indices = (bin_offsets[id_map] + _build_cell_index_map(grid_height, grid_width)).ravel()
        pixel_counts = np.bincount(
            bin_indices, minlength=len(present_ids) * grid_height * grid_width
        )
        fractions = (
            pixel_counts.reshape(-1, grid_height, grid_width).astype(np.float32) / CELL_SIDE**2
        )
        is_target = (
            (present_ids > 0) & (present_ids != VOID_ID) & (fractions.sum((1, 2)) >= MIN_AREA_CELLS)
        )
        return cls(
            present_ids[is_target].tolist(),
            fractions[is_target],
            fractions[is_target | (present_ids == 0)].sum(0),
        )

    def merge_instances(self, target_id: int, source_id: int) -> InstanceCoverage:
        """Return a copy in which instance `source_id` is part of instance `target_id`."""
        ids = sorted(
            {target_id if instance_id == source_id else instance_id for instance_id in self.ids}
        )
        masks = [
            self.get_mask(instance_id) + (instance_id == target_id) * self.get_mask(source_id)
            for instance_id in ids
        ]
        return InstanceCoverage(
            ids, np.reshape(masks, (-1, *self.valid_fraction.shape)), self.valid_fraction
        )

    def get_mask(self, instance_id: int) -> FloatArray:
        """Return the (2h, 2w) coverage of `instance_id`, which is zero if it is absent."""
        return (
            self.masks[self.ids.index(instance_id)]
            if instance_id in self.ids
            else 0 * self.valid_fraction
        )


@lru_cache(maxsize=16)
def _build_cell_index_map(grid_height: int, grid_width: int) -> NDArray[np.int32]:
    """Return the flat cell index of each pixel (H, W) of a `grid_height` by `grid_width` grid."""
    grid = np.arange(grid_height * grid_width, dtype=np.int32).reshape(grid_height, grid_width)
    return grid.repeat(CELL_SIDE, 0).repeat(CELL_SIDE, 1)


def pool_to_patches(cells: NDArray[Any]) -> NDArray[Any]:
    """Average-pool `cells` (..., 2h, 2w), and return an array of shape (..., h, w)."""
    row_sums = cells[..., ::2, :] + cells[..., 1::2, :]
    return (row_sums[..., ::2] + row_sums[..., 1::2]) / 4


def build_dense_targets(
    sample: Sample, coverage: InstanceCoverage, rng: Generator
) -> dict[str, NDArray[Any]]:
    """Return the targets and loss weights of the instance and selection heads for `sample`.

    `seeds` (SEED_COUNT,) are random patch indices, and `seed_masks` (SEED_COUNT, 2h, 2w) are the
    masks of their instances. `valid_fraction` is (2h, 2w), `boxes` is (MAX_BOXES, 4), the selection
    target and weight are (2, h, w), and every other array is (h, w).
    """
    ids = coverage.ids
    patch_validity = pool_to_patches(coverage.valid_fraction)
    patch_masks = pool_to_patches(coverage.masks)
    # Normalise each peak to 1, so that an instance smaller than a patch has a positive patch.
    normalised_masks = patch_masks / patch_masks.max((1, 2), keepdims=True, initial=1e-6)
    areas = normalised_masks.sum((1, 2), keepdims=True)
    is_object = ~sample["scenery"].numpy()[ids]
    salience = sample["salience"].numpy()[ids]
    animate_labels = sample["animate"].numpy()[ids]
    size_weight = 1 + (normalised_masks * (20 / areas).clip(max=8)).max(0, initial=0)

    def merge_masks(is_selected: NDArray[Any]) -> NDArray[Any]:
        return normalised_masks[is_selected].sum(0).clip(max=1)

    seed_weights = (
        (normalised_masks > 0.45)
        * normalised_masks
        / areas**0.7
        * np.where(is_object, 1, 0.3)[:, None, None]
    ).ravel()
    seeds = np.zeros(SEED_COUNT, np.int64)
    seed_masks = np.zeros((SEED_COUNT, *coverage.valid_fraction.shape), np.float32)
    if ids:
        instance_indices, seeds = np.divmod(
            rng.choice(seed_weights.size, SEED_COUNT, p=seed_weights / seed_weights.sum()),
            patch_validity.size,
        )
        seed_masks = coverage.masks[instance_indices]
    float_targets = {
        "valid_fraction": coverage.valid_fraction,
        "seed_masks": seed_masks,
        "objectness": merge_masks(is_object),
        "objectness_weight": patch_validity * size_weight,
        "nameable": normalised_masks.sum(0).clip(max=1),
        # Videos have no labels for furniture, so they cannot supervise `nameable`.
        "nameable_weight": patch_validity * size_weight * ("filmed" not in sample),
        "is_animate": merge_masks(animate_labels == 1),
        "animate_weight": merge_masks(animate_labels != UNKNOWN_LABEL) * size_weight,
        "selection": [merge_masks(labels == 1) for labels in salience.T],
        "selection_weight": [
            patch_validity * size_weight * (1 - merge_masks(labels == UNKNOWN_LABEL))
            for labels in salience.T
        ],
        "boxes": _compute_largest_boxes(coverage.masks[is_object]),
    }
    return {name: np.asarray(array, np.float32) for name, array in float_targets.items()} | {
        "seeds": seeds
    }


def _compute_largest_boxes(masks: FloatArray) -> NDArray[Any]:
    """Return the boxes (MAX_BOXES, 4) of the largest of `masks` (K, 2h, 2w), padded with zeros.

    Each box is centre x, centre y, width and height, as fractions of the view size.
    """
    boxes = np.zeros((MAX_BOXES, 4))
    grid_size = masks.shape[:0:-1]
    for box, mask in zip(boxes, masks[np.argsort(-masks.sum((1, 2)))], strict=False):
        coordinates = np.nonzero(mask >= mask.max() / 2)[::-1]
        min_corner = np.min(coordinates, 1) / grid_size
        max_corner = (np.max(coordinates, 1) + 1) / grid_size
        box[:] = *(min_corner + max_corner) / 2, *(max_corner - min_corner)
    return boxes
