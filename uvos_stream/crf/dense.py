"""The fully connected CRF of Krähenbühl and Koltun, as in the papers, run by pydensecrf."""

import numpy as np
from pydensecrf import densecrf

from uvos_stream.structures import FloatArray, Pixels

SMOOTHNESS_SIGMA = 1
SMOOTHNESS_WEIGHT = 5
SPATIAL_SIGMA = 30
COLOUR_SIGMA = 5
COLOUR_WEIGHT = 9
ITERATION_COUNT = 5


def refine_logits(pixels: Pixels, logits: FloatArray) -> FloatArray:
    """Return (H, W) `logits` refined by mean-field inference on the (H, W, 3) image `pixels`.

    `logits` are not min-max normalised, because that would create an object in an empty frame.
    """
    height, width = logits.shape
    crf = densecrf.DenseCRF2D(width, height, 2)
    crf.setUnaryEnergy(np.stack([logits.ravel(), -logits.ravel()]) / 2)
    crf.addPairwiseGaussian(SMOOTHNESS_SIGMA, SMOOTHNESS_WEIGHT)
    crf.addPairwiseBilateral(SPATIAL_SIGMA, COLOUR_SIGMA, pixels.copy(), COLOUR_WEIGHT)
    background, foreground = np.log(np.asarray(crf.inference(ITERATION_COUNT)).clip(1e-6))
    return (foreground - background).reshape(height, width)
