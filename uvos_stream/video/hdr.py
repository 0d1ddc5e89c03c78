"""Tone mapping from HDR to SDR, because the model was trained on SDR images."""

from functools import cache

import cv2
import numpy as np
from av.video.reformatter import ColorTrc
from numpy.typing import NDArray

HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

_REFERENCE_WHITE_NITS = 203  # From BT.2408.
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_KNEE_POINT = 0.6
_MAX_RELATIVE_LUMINANCE = 4.0
_PQ_M1 = 0.1593017578125
_PQ_M2 = 78.84375
_PQ_C1 = 0.8359375
_PQ_C2 = 18.8515625
_PQ_C3 = 18.6875
_HLG_A = 0.17883277
_HLG_B = 0.28466892
_HLG_C = 0.55991073


def apply_tone_mapping(pixels: NDArray, transfer: int) -> NDArray:
    """Convert the BT.2020 RGB `pixels` to SDR BT.709 RGB. Both are uint8 of shape (H, W, 3).

    `transfer` is the transfer characteristic of `pixels`: PQ or HLG.
    """
    linear = cv2.transform(cv2.LUT(pixels, _build_luminance_lut(transfer)), _BT2020_TO_BT709)
    # The square root spaces the 256 entries of the lookup table perceptually evenly.
    lut_indices = cv2.convertScaleAbs(
        cv2.sqrt(np.maximum(linear, 0, out=linear)), alpha=255 / _MAX_RELATIVE_LUMINANCE**0.5
    )
    return cv2.LUT(lut_indices, _build_sdr_lut())


def to_linear_light(code_values: NDArray, transfer: int) -> NDArray:
    """Convert `code_values` to linear light, elementwise. Both are in the range [0, 1].

    PQ and HLG follow tables 4 and 5 of BT.2100. Any other `transfer` is treated as BT.709.
    """
    code_values = code_values.clip(0, 1)
    if transfer == ColorTrc.SMPTE2084:
        power = code_values ** (1 / _PQ_M2)
        return (np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1)
    if transfer == ColorTrc.ARIB_STD_B67:
        return np.where(
            code_values <= 0.5,
            code_values**2 / 3,
            (np.exp((code_values - _HLG_C) / _HLG_A) + _HLG_B) / 12,
        )
    return np.where(
        code_values < 0.081, code_values / 4.5, ((code_values + 0.099) / 1.099) ** (1 / 0.45)
    )


def to_code_values(linear: NDArray, transfer: int) -> NDArray:
    """Convert `linear` light to code values, elementwise. This inverts `to_linear_light`."""
    linear = linear.clip(0, 1)
    if transfer == ColorTrc.SMPTE2084:
        power = linear**_PQ_M1
        return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2
    if transfer == ColorTrc.ARIB_STD_B67:
        log_segment = _HLG_A * np.log(np.maximum(12 * linear, 1) - _HLG_B) + _HLG_C
        return np.where(linear <= 1 / 12, np.sqrt(3 * linear), log_segment)
    return np.where(linear < 0.018, 4.5 * linear, 1.099 * linear**0.45 - 0.099)


@cache
def _build_luminance_lut(transfer: int) -> NDArray:
    """Return a (256,) table from code value to display luminance, with reference white at 1."""
    linear = to_linear_light(np.linspace(0, 1, 256), transfer)
    nits = 10000 * linear if transfer == ColorTrc.SMPTE2084 else 1000 * linear**1.2
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)


@cache
def _build_sdr_lut() -> NDArray:
    """Return a (256,) table from the square root of luminance to an SDR code value.

    Luminance under `_KNEE_POINT` is preserved, and highlights are rolled off towards white.
    """
    linear = np.linspace(0, 1, 256) ** 2 * _MAX_RELATIVE_LUMINANCE
    highlights = _KNEE_POINT + (1 - _KNEE_POINT) * np.tanh(
        (linear - _KNEE_POINT) / (1 - _KNEE_POINT)
    )
    return np.rint(255 * np.where(linear < _KNEE_POINT, linear, highlights) ** (1 / 2.4)).astype(
        np.uint8
    )
