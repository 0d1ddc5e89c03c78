"""Synthetic motion, which lets still images supervise the motion cue and the propagator."""

from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uvos_stream.looks.motion import pixel_grid, small_grey, warp
from uvos_stream.structures import resize_image
from uvos_stream.train.augment import sample_smooth_noise
from uvos_stream.train.labelled_image import CvImage, LabelledImage


def iter_synthetic_warps(
    rng: Generator, shape: tuple[int, ...], layer_masks: Sequence[NDArray[Any]], speed: float
) -> Iterator[NDArray[Any]]:
    """Yield (H, W, 2) grids for `warp` that synthesise the previous and, usually, the next frame.

    `layer_masks` are float masks, of `shape` (H, W), of the regions that move. `speed` is their
    approximate displacement in pixels.
    """
    size = (shape[1], shape[0])
    identity_grid = pixel_grid(*shape)
    background_flow = np.zeros_like(identity_grid)
    if rng.random() < 0.65:  # Camera motion.
        pan = rng.normal(0, 2.5, 2)
        zoom = rng.normal(0, 0.005)
        matrix = np.column_stack([zoom * np.eye(2), pan - zoom * np.divide(size, 2)])
        background_flow += cv2.transform(identity_grid, matrix)
    if rng.random() < 0.35:  # Local background motion, such as water, leaves or parallax.
        region_weights = np.clip(sample_smooth_noise(rng, size, 4)[..., :1] - 0.2, 0, 1)
        noise_flow = sample_smooth_noise(rng, size, int(rng.integers(2, 24)))
        background_flow += region_weights * noise_flow * float(speed * rng.uniform(0.1, 0.9))
    deformation = float(speed * rng.uniform(0.15, 0.7)) * sample_smooth_noise(
        rng, size, int(rng.integers(3, 12))
    )
    shifts = speed * rng.normal(0, 0.8, (len(layer_masks), 2)) * (rng.random() < 0.8)
    if rng.random() < 0.25:  # Only part of a subject moves, such as a standing person's hands.
        deformation = 2 * deformation * (sample_smooth_noise(rng, size, 8)[..., :1] > 0.9)
        shifts = 0 * shifts
    for sign in (-1, 1)[: 1 if rng.random() < 0.25 else 2]:  # A live stream has no next frame.
        source_grid = identity_grid + sign * background_flow
        deformed_grid = source_grid + sign * deformation
        for layer_mask, shift in zip(layer_masks, shifts, strict=True):
            layer_grid = cv2.transform(deformed_grid, np.column_stack([np.eye(2), sign * shift]))
            warped_mask = warp(layer_mask, layer_grid, cv2.BORDER_CONSTANT) > 0.5
            cv2.copyTo(layer_grid, warped_mask.view(np.uint8), source_grid)
        yield source_grid


def synthesise_neighbours(
    rng: Generator, image: LabelledImage, moving_groups: Sequence[list[int]], min_speed: float
) -> list[CvImage]:
    """Return one or two downscaled greyscale frames (h, w) that are adjacent to `image` in time.

    The ids of each group in `moving_groups` move together, by about `min_speed` to 9 pixels.
    """
    grey_frame = small_grey(image.pixels)
    size = (grey_frame.shape[1], grey_frame.shape[0])
    layer_masks = [
        resize_image(image.build_mask(ids).astype(np.float32), size) for ids in moving_groups
    ]
    speed = np.exp(rng.uniform(np.log(min_speed), np.log(9)))
    neighbours: list[Any] = []
    for source_grid in iter_synthetic_warps(rng, grey_frame.shape, layer_masks, speed):
        noise = rng.standard_normal(grey_frame.shape, np.float32) * rng.uniform(0, 3)
        neighbours.append(
            cv2.convertScaleAbs(warp(grey_frame, source_grid, cv2.BORDER_REFLECT) + noise)
        )
    return neighbours
