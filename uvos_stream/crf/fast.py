"""An approximate CRF that updates only the uncertain pixels.

It has both pairwise terms of the dense CRF. The expensive bilateral term, which is the mean belief
of nearby pixels of similar colour, is read from histograms over position and colour. Their bins are
hashed into a small table.
"""

import math
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.structures import FloatArray, Pixels

UNCERTAIN_LOGIT = 3.5
MAX_UNCERTAIN_PIXELS = 30_000
"""The maximum number of pixels to refine, which bounds the cost. The least certain are chosen."""
MAX_SAMPLES = 8_000
"""The approximate maximum number of pixels in the histograms. The sample stride grows to fit."""
SPATIAL_BIN_SIZE = 160
COLOUR_BIN_SIZE = 10
BIN_SHIFTS = (0, 1 / 3, 2 / 3)
"""The bin offset of each histogram. The sum of shifted histograms approximates a smooth kernel."""
COLOUR_WEIGHT = 9
SMOOTHNESS_WEIGHT = 2.5
ITERATION_COUNT = 2
MIN_SAMPLE_STRIDE = 3
"""The minimum distance between the pixels that are sampled into the histograms."""
HASH_TABLE_SIZE = 1 << 18
_HASH_MULTIPLIERS = (40503, 9973, 1031, 37, 28657)


def refine_logits(pixels: Pixels, logits: FloatArray) -> FloatArray:
    """Return (H, W) `logits` refined by mean-field inference on the (H, W, 3) image `pixels`.

    Logits whose magnitude is at least `UNCERTAIN_LOGIT` are held fixed.
    """
    uncertain_indices = np.flatnonzero(np.abs(logits) < UNCERTAIN_LOGIT)
    if len(uncertain_indices) > MAX_UNCERTAIN_PIXELS:
        certainty = np.abs(logits.take(uncertain_indices))
        uncertain_indices = uncertain_indices[
            np.argpartition(certainty, MAX_UNCERTAIN_PIXELS)[:MAX_UNCERTAIN_PIXELS]
        ]
    stride = max(MIN_SAMPLE_STRIDE, math.ceil(math.sqrt(logits.size / MAX_SAMPLES)))
    height, width = logits.shape
    sample_indices = (
        np.arange(0, height, stride)[:, None] * width + np.arange(0, width, stride)
    ).ravel()
    colours = pixels.reshape(-1, 3)
    query_bins, sample_bins = _compact_bins(
        _compute_bins(uncertain_indices, colours, width),
        _compute_bins(sample_indices, colours, width),
    )

    def sum_histograms(sample_weights: NDArray[Any]) -> NDArray[Any]:
        bin_sums = np.bincount(
            sample_bins, np.tile(sample_weights, len(BIN_SHIFTS)), len(sample_bins) + 1
        )
        return bin_sums.take(query_bins).sum(0)

    bilateral_weight = COLOUR_WEIGHT / (sum_histograms(np.ones(len(sample_indices))) + 1)
    belief = np.tanh(logits / 2)
    unary_logits = refined_logits = logits.take(uncertain_indices)
    for _ in range(ITERATION_COUNT):
        smoothed_belief = cv2.GaussianBlur(belief, (5, 5), 1).take(uncertain_indices)
        refined_logits = (
            unary_logits
            + bilateral_weight * sum_histograms(belief.take(sample_indices))
            + SMOOTHNESS_WEIGHT * smoothed_belief
        )
        belief.put(uncertain_indices, np.tanh(refined_logits / 2))
    result = logits.copy()
    result.put(uncertain_indices, refined_logits)
    return result


def _compute_bins(indices: NDArray[Any], colours: Pixels, width: int) -> NDArray[Any]:
    """Return the hashed bin of each pixel in each histogram, of shape (len(BIN_SHIFTS), N).

    `indices`, of shape (N,), are flat indices into `colours`, of shape (H * `width`, 3).
    """
    features = (*np.divmod(indices, width), *colours.take(indices, 0).T)
    lookups = zip(_build_hash_terms(), features, strict=True)
    hashes = np.sum([term.take(values, 0, mode="wrap") for term, values in lookups], 0, np.int32)
    return hashes.T & (HASH_TABLE_SIZE - 1)


@cache
def _build_hash_terms() -> list[NDArray[np.int32]]:
    """Return a lookup table for each feature (y, x, R, G, B), indexed by [value, histogram].

    An entry is the term that the feature's value adds to the hash in that histogram.
    """
    bin_sizes = (SPATIAL_BIN_SIZE,) * 2 + (COLOUR_BIN_SIZE,) * 3
    values = np.arange(SPATIAL_BIN_SIZE << 6)[:, None]
    terms = [
        (values + (bin_size * np.array(BIN_SHIFTS)).astype(int)) // bin_size * multiplier
        for bin_size, multiplier in zip(bin_sizes, _HASH_MULTIPLIERS, strict=True)
    ]
    terms[0] += np.arange(len(BIN_SHIFTS)) * (HASH_TABLE_SIZE // len(BIN_SHIFTS))
    return [term.astype(np.int32) for term in terms]


def _compact_bins(
    query_bins: NDArray[Any], sample_bins: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return both arrays renumbered into [0, `sample_bins.size`], so that histograms are small.

    `query_bins` keeps its shape, and `sample_bins` is flattened. A bin with no sample becomes 0.
    """
    compact_ids = np.zeros(HASH_TABLE_SIZE, np.int32)
    sample_bins = sample_bins.ravel()
    compact_ids[sample_bins] = np.arange(1, len(sample_bins) + 1)
    return (
        compact_ids.take(query_bins).astype(np.intp, order="C"),
        compact_ids.take(sample_bins).astype(np.intp),
    )
