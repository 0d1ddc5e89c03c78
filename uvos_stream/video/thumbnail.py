"""Frame thumbnails, and the structure and colour metrics that compare them."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.video.image import DecodedImage

_WIDTH, _HEIGHT = 64, 36
_SEARCH_RADIUS_X, _SEARCH_RADIUS_Y = 10, 6
_MAX_LETTERBOX_LUMA = 12
_OVEREXPOSED_LUMA = 245
_NOISE_LEVEL = 4.0  # In grey levels.
_MIN_DETAIL_STD = 0.4  # An image under this threshold is treated as blank.
_EDGE_SCORE_WEIGHT = 0.85  # Edge maps correlate by chance more often than signed detail does.


@dataclass(frozen=True)
class Thumbnail:
    """A low-resolution copy of a frame, used for cut detection."""

    frame_shape: tuple[int, int]
    time_s: float
    pixels: NDArray
    """YCrCb, uint8 of shape (36, 64, 3)."""

    @classmethod
    def from_image(cls, image: DecodedImage, time_s: float) -> Self:
        # Subsampling before the area average is several times faster than averaging every pixel.
        subsampled_rgb = cv2.resize(image.pixels, (4 * _WIDTH, 4 * _HEIGHT))
        thumbnail_rgb = cv2.resize(subsampled_rgb, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA)
        return cls(
            (image.height, image.width), time_s, cv2.cvtColor(thumbnail_rgb, cv2.COLOR_RGB2YCrCb)
        )

    @property
    def is_flash(self) -> bool:
        """True if almost the entire frame is overexposed."""
        luma = self.pixels[..., 0]
        return bool(luma.min() > 160 and luma.mean() > 240)


def compute_structure_similarity(first: Thumbnail, second: Thumbnail) -> float:
    """Return the illumination-invariant block-matching correlation of `first` with `second`.

    The maximum is 1, and unrelated images score about 0.3.
    """
    if cv2.norm(first.pixels, second.pixels, cv2.NORM_L1) < _NOISE_LEVEL * _WIDTH * _HEIGHT:
        return 1
    first_pixels, second_pixels = _crop_letterbox(first, second)
    if _has_opposite_hues(first_pixels, second_pixels):
        return 0
    first_detail, second_detail = map(
        _extract_detail, _equalise_clipping(first_pixels[..., 0], second_pixels[..., 0])
    )
    if not first_detail.any() or not second_detail.any():
        return float(first_detail.any() == second_detail.any())
    padded_detail = np.pad(
        second_detail, ((_SEARCH_RADIUS_Y, _SEARCH_RADIUS_Y), (_SEARCH_RADIUS_X, _SEARCH_RADIUS_X))
    )
    height, width = _HEIGHT // 2, _WIDTH // 3
    scores = []
    weights = []
    for y in (0, height):
        for x in (0, width, 2 * width):
            template = first_detail[y : y + height, x : x + width]
            search_region = padded_detail[
                y : y + height + 2 * _SEARCH_RADIUS_Y, x : x + width + 2 * _SEARCH_RADIUS_X
            ]
            scores.append(cv2.matchTemplate(search_region, template, cv2.TM_CCOEFF_NORMED).max())
            weights.append(template.std() + 1e-6)
    # Infrared makes dark foliage bright, which preserves the location of edges but not their sign.
    edge_score = cv2.matchTemplate(
        _compute_edge_map(first_detail), _compute_edge_map(second_detail), cv2.TM_CCOEFF_NORMED
    )[0, 0]
    return float(max(np.average(scores, weights=weights), _EDGE_SCORE_WEIGHT * edge_score))


def compute_colour_distance(first: Thumbnail, second: Thumbnail) -> float:
    """Return the squared Hellinger distance, from 0 to 1, between the colour histograms."""
    first_histogram, second_histogram = map(_compute_histogram, _crop_letterbox(first, second))
    return float(1 - np.sqrt(first_histogram * second_histogram).sum())


def _crop_letterbox(first: Thumbnail, second: Thumbnail) -> tuple[NDArray, NDArray]:
    """Return the pixels of both thumbnails without shared black bars, resized to (36, 64, 3).

    The bars would otherwise make any two shots similar.
    """
    content_mask = np.maximum(first.pixels[..., 0], second.pixels[..., 0]) > _MAX_LETTERBOX_LUMA
    x, y, width, height = cv2.boundingRect(content_mask.view(np.uint8))
    if min(width, height) < 12 or (width, height) == (_WIDTH, _HEIGHT):
        return first.pixels, second.pixels
    region = np.s_[y + 1 : y + height - 1, x + 1 : x + width - 1]
    size = _WIDTH, _HEIGHT
    return cv2.resize(first.pixels[region], size), cv2.resize(second.pixels[region], size)


def _has_opposite_hues(first: NDArray, second: NDArray) -> bool:
    """Return True if two (H, W, 3) YCrCb images have saturated mean colours of distant hues.

    A change of illumination cannot turn a red scene blue, even if the structure matches.
    """
    first_chroma, second_chroma = (
        np.array(cv2.mean(pixels)[1:3]) - 128 for pixels in (first, second)
    )
    magnitudes = np.hypot(*first_chroma), np.hypot(*second_chroma)
    return bool(
        min(magnitudes) > 20 and first_chroma @ second_chroma < 0.3 * magnitudes[0] * magnitudes[1]
    )


def _equalise_clipping(first: NDArray, second: NDArray) -> tuple[NDArray, NDArray]:
    """Clip the highlights of two (H, W) luma planes, so that the same fraction is saturated."""
    clipped_fraction = min(
        max(float((luma > _OVEREXPOSED_LUMA).mean()) for luma in (first, second)), 0.95
    )
    if clipped_fraction < 0.05:
        return first, second
    return (
        np.minimum(first, np.quantile(first, 1 - clipped_fraction)),
        np.minimum(second, np.quantile(second, 1 - clipped_fraction)),
    )


def _extract_detail(luma: NDArray) -> NDArray:
    """Return the contrast-normalised difference of Gaussians of the (H, W) `luma` plane.

    The result is all zeros for a blank image.
    """
    luma = luma.astype(np.float32)
    detail = _blur_image(luma, 0.7) - _blur_image(luma, 2.5)
    detail_std = float(detail.std())
    if detail_std < _MIN_DETAIL_STD:
        return np.zeros_like(detail)
    return detail / (np.sqrt(_blur_image(detail * detail, 4)) + 0.5 * detail_std)


def _compute_edge_map(detail: NDArray) -> NDArray:
    """Return the high-pass filtered gradient magnitude of `detail`. Both have shape (H, W)."""
    magnitude = np.hypot(cv2.Sobel(detail, -1, 1, 0), cv2.Sobel(detail, -1, 0, 1))
    return magnitude - _blur_image(magnitude, 2.5)


def _compute_histogram(pixels: NDArray) -> NDArray:
    """Return the normalised (32 * 32 chroma, 8 luma) histogram of the (H, W, 3) YCrCb `pixels`."""
    clipped_pixels = pixels.clip((0, 64, 64), (255, 191, 191)).astype(np.uint8)
    counts = cv2.calcHist(
        [clipped_pixels], [1, 2, 0], None, [32, 32, 8], [64, 192, 64, 192, 0, 256]
    )
    # Smoothing makes a colour near a bin boundary contribute to both bins.
    counts = _blur_image(np.asarray(counts), 0.6)
    counts = cv2.blur(counts.reshape(-1, 8), (3, 1)) + 2 * counts.reshape(-1, 8)
    return counts / counts.sum()


def _blur_image(image: NDArray, sigma: float) -> NDArray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
