"""Alpha matting: estimates a soft alpha from a binary mask by unmixing the colours at its edge.

An edge pixel is `alpha * foreground + (1 - alpha) * background`. The nearby pixels on each side
give the mean and covariance of both colours, so alpha is a least-squares estimate. Where the two
colours are similar the estimate has low precision, and the prior from the mask dominates. Any
linear colour space works, such as RGB or YUV.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BoxSlices = tuple[slice, slice]
Planes = Sequence[NDArray] | NDArray

BAND_RADIUS_FRACTION = 0.015
"""The maximum distance of soft alpha from the mask's edge, as a fraction of the short side."""
NOISE_SIGMA = 3.0
"""The standard deviation of pixel noise, in 8-bit levels."""
MASK_SIGMA = 0.25
"""The standard deviation of the true alpha at the mask's edge."""
MAX_FLIPPED_FRACTION = 0.05
"""The maximum number of pixels that may cross alpha 0.5, as a fraction of the mask's area."""
MAX_SMOOTHING_WEIGHT = 0.8
"""The weight of the previous frame's alpha where the image is static."""


@dataclass(frozen=True, slots=True)
class _EdgeBand:
    """The N pixels within `radius` of the mask's edge, relative to a `box` around the mask."""

    box: BoxSlices
    radius: float
    mask: NDArray[np.uint8]
    """The mask cropped to `box`, as 0 and 1."""
    grid_stride: int
    grid_distances: Array
    """The signed distance of every `grid_stride`-th pixel of `box`, along both axes."""
    flat_indices: NDArray[np.intp]
    """The (N,) flat indices into `box`. They are several times faster than `rows` and `columns`."""
    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    distances: Array
    """The (N,) signed distances from the edge, positive inside the mask."""


class Foreground(NamedTuple):
    """The colours and alpha inside `box`. Alpha is 0 outside it."""

    box: BoxSlices
    colours: NDArray
    """The (3, height, width) colours, with the background's contribution removed at the edge."""
    alpha: Array
    """The (height, width) float32 opacity, from 0 to 1."""


class AlphaMatter:
    """Estimates the foreground colours and alpha of one video's frames, in order.

    `feather` and `grow` are as in `CutoutOptions`. `bit_depth` is that of the input planes.
    """

    def __init__(self, *, feather: float = 0, grow: int = 0, bit_depth: int = 8) -> None:
        self._feather = feather
        self._grow = grow
        self._value_scale = 2 ** (bit_depth - 8)
        self._previous_state: tuple[Planes, _EdgeBand, Array] | None = None

    def extract_foreground(
        self, planes: Planes, mask: NDArray[np.bool_], *, is_new_shot: bool = False
    ) -> Foreground:
        """Return the foreground under `mask` from three `planes`, all of shape (height, width).

        Alpha is smoothed with that of the previous call unless `is_new_shot` is set. `planes` are
        referenced until the next call, so the caller must not modify them.
        """
        previous_state = self._previous_state
        self._previous_state = None
        if not mask.any() or mask.all():
            box = (slice(0, None if mask.any() else 0),) * 2
            return Foreground(box, _crop_planes(planes, box), mask[box].astype(np.float32))
        band = _find_edge_band(mask, margin=abs(self._grow) + math.ceil(2 * self._feather))
        crop = _crop_planes(planes, band.box)
        colours = (
            crop.reshape(3, -1).take(band.flat_indices, 1).astype(np.float32) / self._value_scale
        )
        raw_alpha, foreground, background = _unmix_colours(crop, colours, band, self._value_scale)
        if previous_state and not is_new_shot and previous_state[0][0].shape == mask.shape:
            raw_alpha = self._apply_temporal_smoothing(raw_alpha, crop, band, *previous_state)

        box_alpha = band.mask.astype(np.float32)
        box_alpha.put(band.flat_indices, raw_alpha)
        blurred_alpha = cv2.GaussianBlur(box_alpha, (0, 0), band.radius / 16).take(
            band.flat_indices
        )
        # Clipped noise biases alpha away from 0 and 1. A slight contrast stretch removes the bias.
        alpha = _constrain_alpha(np.clip((blurred_alpha - 0.03) / 0.94, 0, 1), band)
        box_alpha.put(band.flat_indices, alpha)
        self._previous_state = planes, band, raw_alpha

        # Blur-fusion (Forte, 2021), applied only where `alpha` is below 1.
        estimate = foreground + alpha * (colours - alpha * foreground - (1 - alpha) * background)
        estimate = colours + (estimate - colours) * np.minimum(1, 8 * (1 - alpha))
        if self._grow <= 0:  # A positive `grow` is meant to show the unmodified background.
            for plane, values in zip(
                crop, np.rint(estimate.clip(0, 255) * self._value_scale), strict=True
            ):
                plane.put(band.flat_indices, values.astype(plane.dtype))
        return Foreground(band.box, crop, self._apply_grow_and_feather(box_alpha))

    def _apply_temporal_smoothing(
        self,
        alpha: Array,
        crop: NDArray,
        band: _EdgeBand,
        previous_planes: Planes,
        previous_band: _EdgeBand,
        previous_alpha: Array,
    ) -> Array:
        """Return the (N,) `alpha` of `band`, blended with `previous_alpha` where `crop` is static.

        Where the image has not changed, a change in alpha can only be mask jitter.
        """
        squared_change = np.zeros_like(alpha)
        for plane, previous_plane in zip(crop, previous_planes, strict=True):
            difference = cv2.blur(
                cv2.subtract(plane, previous_plane[band.box], dtype=cv2.CV_16S), (5, 5)
            )
            squared_change += (
                difference.take(band.flat_indices).astype(np.float32) / self._value_scale
            ) ** 2
        # -1 marks pixels outside `previous_band`. Clipped indices land on a one-pixel border of it.
        height, width = np.add(previous_band.mask.shape, 2)
        alpha_map = np.full((height, width), -1, np.float32)
        alpha_map.put((previous_band.rows + 1) * width + previous_band.columns + 1, previous_alpha)
        axes = zip((band.rows, band.columns), band.box, previous_band.box, strict=True)
        map_indices = [
            indices + (extent.start - previous_extent.start + 1)
            for indices, extent, previous_extent in axes
        ]
        aligned_alpha = alpha_map.take(
            np.ravel_multi_index(map_indices, alpha_map.shape, mode="clip")
        )
        weight = MAX_SMOOTHING_WEIGHT * np.exp(-squared_change / NOISE_SIGMA**2)
        return alpha + weight * (aligned_alpha >= 0) * (aligned_alpha - alpha)

    def _apply_grow_and_feather(self, alpha: NDArray) -> NDArray:
        """Return the (height, width) `alpha` dilated or eroded by `grow`, and then feathered."""
        apply_morphology = cv2.dilate if self._grow > 0 else cv2.erode
        # Alternating cross and square kernels approximate a disk.
        for iteration in range(abs(self._grow)):
            kernel_shape = cv2.MORPH_RECT if iteration % 2 else cv2.MORPH_CROSS
            alpha = apply_morphology(alpha, cv2.getStructuringElement(kernel_shape, (3, 3)))
        return cv2.GaussianBlur(alpha, (0, 0), self._feather / 2) if self._feather else alpha


def _crop_planes(planes: Planes, box: BoxSlices) -> NDArray:
    """Return a (3, height, width) copy of the region `box` of `planes`."""
    return np.stack([plane[box] for plane in planes])


def _find_edge_band(mask: NDArray[np.bool_], margin: int) -> _EdgeBand:
    """Return the edge band of the non-empty `mask`, in a box padded by `margin` extra pixels."""
    radius = max(6.0, BAND_RADIUS_FRACTION * min(mask.shape))
    margin += math.ceil(2 * radius)
    rows = np.flatnonzero(mask.any(1))
    columns = np.flatnonzero(mask.any(0))
    box = (
        slice(max(rows[0] - margin, 0), rows[-1] + 1 + margin),
        slice(max(columns[0] - margin, 0), columns[-1] + 1 + margin),
    )
    box_mask = np.ascontiguousarray(mask[box]).view(np.uint8)
    cross_kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    boundary_distances: Array = cv2.distanceTransform(
        1 - box_mask + cv2.erode(box_mask, cross_kernel), cv2.DIST_L2, 3
    )
    flat_indices = np.flatnonzero(boundary_distances < radius)
    stride = round(radius / 3)

    def to_signed_distances(distances: Array, is_inside: NDArray[np.uint8]) -> Array:
        """Return signed `distances` from the edge, half a pixel outside the boundary pixels."""
        return np.where(is_inside, distances, -distances) + 0.5

    grid_distances = to_signed_distances(
        boundary_distances[::stride, ::stride], box_mask[::stride, ::stride]
    )
    distances = to_signed_distances(
        boundary_distances.take(flat_indices), box_mask.take(flat_indices)
    )
    rows, columns = np.divmod(flat_indices, box_mask.shape[1])
    return _EdgeBand(
        box, radius, box_mask, stride, grid_distances, flat_indices, rows, columns, distances
    )


def _unmix_colours(
    crop: NDArray, colours: Array, band: _EdgeBand, value_scale: int
) -> tuple[Array, ...]:
    """Return the (N,) alpha and the (3, N) foreground and background colours of `band`.

    `crop` has shape (3, height, width), and dividing it by `value_scale` gives 8-bit levels.
    `colours` holds the (3, N) observed colours of `band`, in 8-bit levels.
    """
    # Both colours vary slowly, so their statistics are computed once per cell of a coarse grid.
    stride = band.grid_stride
    depth = band.grid_distances / band.radius
    grid_colours = (
        crop[:, ::stride, ::stride].transpose(1, 2, 0).astype(np.float32) / value_scale - 128
    )
    rows, columns = (
        np.minimum((indices + stride // 2) // stride, size - 1)
        for indices, size in zip((band.rows, band.columns), depth.shape, strict=True)
    )
    is_cell_used = np.bincount(pixel_cells := rows * depth.shape[1] + columns) > 0
    used_cells = np.flatnonzero(is_cell_used)
    pixel_cells = (is_cell_used.cumsum() - 1).take(pixel_cells)  # indices into `used_cells`
    foreground, foreground_covariance = _compute_colour_statistics(grid_colours, depth, used_cells)
    background, background_covariance = _compute_colour_statistics(grid_colours, -depth, used_cells)

    cell_prior = _compute_prior_alpha(depth.ravel()[used_cells])[:, None, None]
    covariance = (
        cell_prior * foreground_covariance
        + (1 - cell_prior) * background_covariance
        + NOISE_SIGMA**2 * np.eye(3)
    )
    axis = np.linalg.solve(covariance, (foreground - background)[..., None])[..., 0].astype(
        np.float32
    )
    data_precision = (axis * (foreground - background)).sum(1).take(pixel_cells)
    foreground, background = (
        (mean.T + 128).take(pixel_cells, 1) for mean in (foreground, background)
    )
    projection = (axis.T.take(pixel_cells, 1) * (colours - background)).sum(0)

    prior = _compute_prior_alpha(band.distances / band.radius)
    prior_precision = 1 / (MASK_SIGMA**2 * np.sqrt(np.maximum(4 * prior * (1 - prior), 1e-3)))
    return (
        np.clip((projection + prior_precision * prior) / (data_precision + prior_precision), 0, 1),
        foreground,
        background,
    )


def _compute_prior_alpha(depth: Array) -> Array:
    """Return the alpha that the mask alone predicts at `depth`, a signed distance in band radii."""
    return 0.5 + 0.5 * np.tanh(7 * depth)


def _compute_colour_statistics(
    colours: Array, depth: Array, cell_indices: NDArray[np.intp]
) -> tuple[Array, Array]:
    """Return the (M, 3) means and (M, 3, 3) covariances of `colours` around M `cell_indices`.

    `colours` has shape (height, width, 3) and `depth` has shape (height, width). The weight of a
    pixel increases with `depth`, so the statistics describe the side on which `depth` is positive.
    """
    weight = (np.clip(depth / 0.7, 0, 1) ** 6 + 1e-9)[..., None]

    def compute_local_sum(values: Array) -> Array:
        return cv2.GaussianBlur(values, (0, 0), 1.5).reshape(weight.size, -1)[cell_indices]

    weight_sum = compute_local_sum(weight)
    weighted_colours = colours * weight
    mean = compute_local_sum(weighted_colours) / weight_sum
    second_moments = np.stack(
        [
            compute_local_sum(weighted_colours * colours[..., [channel]]) / weight_sum
            for channel in range(3)
        ],
        1,
    )
    return mean, second_moments - mean[:, :, None] * mean[:, None]


def _constrain_alpha(alpha: Array, band: _EdgeBand) -> Array:
    """Return the (N,) `alpha` of `band`, clamped so that its 0.5 contour follows the stored mask.

    At most `MAX_FLIPPED_FRACTION` of the mask's area may end up on the other side of 0.5.
    """
    distances = band.distances
    flipped_distances = np.sort(np.abs(distances[(alpha >= 0.5) != (distances > 0)]))
    max_flipped_count = int(MAX_FLIPPED_FRACTION * np.count_nonzero(band.mask))
    if len(flipped_distances) <= max_flipped_count:
        return alpha
    min_alpha = np.minimum(
        0.52 + 2 * (np.abs(distances) - flipped_distances[max_flipped_count]) / band.radius, 1
    )
    return np.where(distances > 0, np.maximum(alpha, min_alpha), np.minimum(alpha, 1 - min_alpha))
