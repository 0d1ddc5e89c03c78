"""Augmentations of labelled images: affine and colour jitter, occlusion, blur and noise."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.looks.motion import pixel_grid, warp
from uvos_stream.structures import BoxXYXY, Size, resize_image
from uvos_stream.train.labelled_image import CvImage, LabelledImage


class RandomTransform:
    """A random affine and colour transform, sampled once and applied to every frame of a clip."""

    def __init__(self, rng: Generator, frame_box: BoxXYXY, max_rotation_deg: float) -> None:
        self.size = (frame_box.width, frame_box.height)
        angle = rng.uniform(-max_rotation_deg, max_rotation_deg) * (rng.random() < 0.4)
        zoom = 1 + rng.uniform(0, 0.3) * (rng.random() < 0.5) + abs(angle) / 50
        self.affine_matrix: NDArray[Any] = cv2.getRotationMatrix2D(
            (frame_box.width / 2, frame_box.height / 2), angle, zoom
        )
        shift: NDArray[Any] = rng.uniform(-0.5, 0.5, 2) * (zoom - 1) * self.size
        self.affine_matrix[:, 2] += shift
        if rng.random() < 0.5:  # Horizontal flip.
            self.affine_matrix[0] = (0, 0, frame_box.width - 1) - self.affine_matrix[0]
        saturation = 0 if rng.random() < 0.04 else rng.uniform(0.6, 1.3)
        channel_mix = saturation * np.eye(3) + (1 - saturation) / 3
        gain = rng.uniform(0.65, 1.2) * rng.uniform(0.92, 1.08, (3, 1))
        self.colour_matrix = np.hstack([channel_mix * gain, np.full((3, 1), rng.uniform(-15, 25))])

    def transform_pixels(self, pixels: CvImage) -> NDArray[Any]:
        """Return `pixels` (H, W, 3) after the affine and colour transforms, in the same shape."""
        warped_pixels = cv2.warpAffine(
            pixels, self.affine_matrix, self.size, borderMode=cv2.BORDER_REPLICATE
        )
        return cv2.transform(warped_pixels, self.colour_matrix)

    def transform_image(self, image: LabelledImage) -> LabelledImage:
        """Return `image` with its pixels transformed and its id map warped to match."""
        instance_ids = cv2.warpAffine(
            image.instance_ids, self.affine_matrix, self.size, flags=cv2.INTER_NEAREST
        )
        return LabelledImage(
            self.transform_pixels(image.pixels), np.asarray(instance_ids), image.instances
        )


def sample_smooth_noise(rng: Generator, size: Size, grid_side: int) -> NDArray[Any]:
    """Return a smooth random field of shape (H, W, 2), with a standard deviation near 1.

    `size` is (W, H). The field is interpolated from a `grid_side` by `grid_side` Gaussian grid.
    """
    coarse_noise = rng.standard_normal((grid_side, grid_side, 2), np.float32)
    return cv2.resize(coarse_noise, size, interpolation=cv2.INTER_CUBIC)


def simulate_later_frame(rng: Generator, image: LabelledImage) -> LabelledImage:
    """Return `image` rotated, scaled, deformed and relit, to simulate a frame one second later."""
    height, width = image.instance_ids.shape
    angle = rng.normal(0, 6)
    zoom = rng.uniform(0.75, 1.1)
    matrix: NDArray[Any] = cv2.getRotationMatrix2D((width / 2, height / 2), angle, zoom)
    matrix[:, 2] += rng.normal(0, 0.05, 2) * (width, height)
    deformation = sample_smooth_noise(rng, (width, height), 5) * np.float32(
        rng.uniform(0, 0.025) * width
    )
    source_grid = cv2.transform(pixel_grid(height, width), matrix) + deformation
    instance_ids = cv2.remap(
        image.instance_ids, source_grid, None, cv2.INTER_NEAREST, borderValue=(VOID_ID,)
    )
    pixels = cv2.convertScaleAbs(warp(image.pixels, source_grid), alpha=rng.uniform(0.75, 1.2))
    return LabelledImage(pixels, np.asarray(instance_ids, np.uint8), image.instances)


def sample_empty_box(
    rng: Generator, mask: NDArray[np.bool_], min_area_fraction: float
) -> BoxXYXY | None:
    """Return the largest of 300 random boxes that does not overlap `mask` (H, W), or None.

    Each candidate covers at least `min_area_fraction` of the frame.
    """
    height, width = mask.shape
    integral_image = cv2.integral(mask.view(np.uint8))
    aspect_ratios = rng.choice([0.65, 1.0, 1.5, 1.7], 300)
    areas = np.sort(rng.uniform(min_area_fraction, 0.8, 300))[::-1] * height * width
    widths = np.clip(np.sqrt(areas * aspect_ratios), 1, width).astype(int)
    heights = np.clip(np.sqrt(areas / aspect_ratios), 1, height).astype(int)
    x, y = (
        np.clip(rng.uniform(-0.5, 1.5, (2, 300)), 0, 1) * [width - widths, height - heights]
    ).astype(int)
    overlap_areas = (
        integral_image[y + heights, x + widths]
        - integral_image[y, x + widths]
        - integral_image[y + heights, x]
        + integral_image[y, x]
    )
    for i in np.flatnonzero(overlap_areas == 0)[:1]:
        return BoxXYXY(int(x[i]), int(y[i]), int(x[i] + widths[i]), int(y[i] + heights[i]))
    return None


def add_occluders(rng: Generator, image: LabelledImage, texture: CvImage) -> LabelledImage:
    """Return `image` occluded by 1 to 4 near-vertical bars that are filled from `texture`."""
    height, width = image.instance_ids.shape
    bar_mask = np.zeros((height, width), np.uint8)
    for _ in range(rng.integers(1, 5)):
        x = rng.uniform(0.15, 0.85) * width
        slant = rng.normal(0, 0.1) * width
        thickness = max(1, round(width * rng.uniform(0.005, 0.05)))
        cv2.line(bar_mask, (round(x - slant), 0), (round(x + slant), height), 1, thickness)
    pixels = np.where(bar_mask[..., None], resize_image(texture, (width, height)), image.pixels)
    return replace(
        image, pixels=pixels, instance_ids=np.where(bar_mask, np.uint8(0), image.instance_ids)
    )


def add_motion_blur(rng: Generator, image: LabelledImage) -> LabelledImage:
    """Return `image` convolved with a random line kernel, which simulates camera motion."""
    kernel = np.zeros((9, 9), np.float32)
    dx, dy = (int(offset) for offset in rng.integers(-4, 5, 2))
    cv2.line(kernel, (4 - dx, 4 - dy), (4 + dx, 4 + dy), 1)
    return replace(image, pixels=cv2.filter2D(image.pixels, -1, kernel / kernel.sum()))


def sample_zoom_crop(rng: Generator, image: LabelledImage) -> LabelledImage:
    """Return a random crop of 20% to 60% of the width of `image`, in a video aspect ratio."""
    frame_box = image.bounds
    width = frame_box.width * rng.uniform(0.2, 0.6)
    height = width / rng.choice((1.7, 1.7, 1.33, 0.6))
    x, y = rng.uniform(0, 1, 2) * (frame_box.width - width, frame_box.height - height)
    return image.crop_to_box(
        BoxXYXY(0, 0, 0, 0).expand_edges(-x, -y, x + width, y + height).clamp_edges(frame_box)
    )


def sample_close_up(rng: Generator, image: LabelledImage) -> LabelledImage:
    """Return a crop of `image` that is mostly subject, or `image` if 30 attempts find none.

    This simulates a subject that is very near the camera.
    """
    for _ in range(30):
        crop = sample_zoom_crop(rng, image)
        if rng.uniform(0.5, 0.9) < crop.subject_mask.mean() < 0.98:
            return crop
    return image


def generate_texture(rng: Generator) -> LabelledImage:
    """Return an image of multi-scale noise with no instances, from near-uniform to white noise."""
    size = (400, int(rng.choice((240, 240, 300, 400))))
    pixels = np.full((size[1], size[0], 3), rng.uniform(0, 255) + rng.normal(0, 35, 3))
    for _ in range(rng.integers(1, 4)):
        grid_shape = np.exp(rng.uniform(0.7, 5.5) + rng.normal(0, 0.5, 2)).astype(int) + 1
        coarse_noise = rng.standard_normal((*grid_shape, rng.choice((1, 3))), np.float32)
        interpolation = int(rng.choice((cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC)))
        layer = np.atleast_3d(cv2.resize(coarse_noise, size, interpolation=interpolation))
        pixels += layer * rng.uniform(2, 50)
    return LabelledImage(pixels.clip(0, 255).astype(np.uint8), np.zeros(size[::-1], np.uint8))


def degrade_image(rng: Generator, image: LabelledImage) -> LabelledImage:
    """Return `image` with reduced resolution and brightness, noise, and random JPEG artefacts."""
    height, width = image.instance_ids.shape
    scale = rng.uniform(0.3, 1)
    downscaled_pixels = resize_image(
        image.pixels, (max(8, round(width * scale)), max(8, round(height * scale)))
    )
    noise = rng.standard_normal((*downscaled_pixels.shape[:2], rng.choice((1, 3))), np.float32)
    gain = np.float32(rng.uniform(0.35, 1))
    noisy_pixels = downscaled_pixels * gain + noise * np.float32(rng.uniform(0, 9))
    pixels: CvImage = noisy_pixels.clip(0, 255).astype(np.uint8)
    if rng.random() < 0.5:
        _, jpeg = cv2.imencode(
            ".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(15, 80))]
        )
        pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
    return replace(image, pixels=resize_image(pixels, (width, height)))
