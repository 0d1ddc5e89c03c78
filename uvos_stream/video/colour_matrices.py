"""Conversion from colour matrices that FFmpeg's scaler does not support, following ITU-T H.273."""

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter
from numpy.typing import NDArray

from uvos_stream.video.alpha import has_alpha
from uvos_stream.video.hdr import to_code_values, to_linear_light

UNSPECIFIED_MATRIX = 2
_BT709 = 1
_BT2020 = 9
_SUPPORTED_MATRICES = (0, _BT709, UNSPECIFIED_MATRIX, 4, 5, 6, 7, _BT2020)
_YCGCO = 8
_BT2020_CL = 10
_DERIVED_CL = 13
_ICTCP = 14
_BT2020_LUMA = np.array([0.2627, 0.678, 0.0593], np.float32)
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_LMS_TO_ICTCP_HLG = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096


def to_supported_matrix(frame: av.VideoFrame) -> av.VideoFrame:
    """Return `frame`, converted if necessary to a matrix that the scaler and encoders support."""
    matrix = frame.colorspace
    if matrix in _SUPPORTED_MATRICES:
        return frame
    is_wide_gamut = frame.color_primaries == ColorPrimaries.BT2020
    frame.colorspace = _BT2020 if is_wide_gamut else _BT709
    has_chroma = len(frame.format.components) > 2 and not frame.format.is_rgb
    if matrix not in (_YCGCO, _BT2020_CL, _DERIVED_CL, _ICTCP) or not has_chroma:
        return frame  # The standard matrix of their primaries approximates the other matrices.
    pixel_format = "yuva444p16le" if has_alpha(frame) else "yuv444p16le"
    result = VideoReformatter().reformat(frame, format=pixel_format, threads=1)
    # Restore the tag, because `frame` may be converted again. If `result` is `frame`, the tag is
    # overwritten below.
    frame.colorspace = matrix
    result.make_writable()
    planes = [
        np.frombuffer(memoryview(plane), np.uint16).reshape(plane.height, -1)[:, : plane.width]
        for plane in result.planes[:3]
    ]
    is_full_range = frame.color_range == ColorRange.JPEG
    offsets = np.array([0 if is_full_range else 16, 128, 128], np.float32) * 256
    scales = np.array([255] * 3 if is_full_range else [219, 224, 224], np.float32) * 256
    rgb = _to_rgb((np.stack(planes, -1) - offsets) / scales, matrix, frame.color_trc).clip(0, 1)
    is_wide_gamut |= matrix in (_BT2020_CL, _ICTCP)
    weights = _BT2020_LUMA if is_wide_gamut else np.array([0.2126, 0.7152, 0.0722], np.float32)
    luma = rgb @ weights
    chromas = ((rgb[..., channel] - luma) / (2 - 2 * weights[channel]) for channel in (2, 0))
    for plane, values, scale, offset in zip(planes, (luma, *chromas), scales, offsets, strict=True):
        plane[:] = np.rint(values * scale + offset).clip(0, 65535)
    result.colorspace = _BT2020 if is_wide_gamut else _BT709
    return result


def _to_rgb(components: NDArray, matrix: int, transfer: int) -> NDArray:
    """Convert the (H, W, 3) luma and chroma `components` to (H, W, 3) non-linear RGB."""
    luma, chroma_u, chroma_v = np.moveaxis(components, -1, 0)
    if matrix == _YCGCO:
        return np.stack(
            [luma - chroma_u + chroma_v, luma + chroma_u, luma - chroma_u - chroma_v], -1
        )
    if matrix == _ICTCP:
        lms_to_ictcp = _LMS_TO_ICTCP_HLG if transfer == ColorTrc.ARIB_STD_B67 else _LMS_TO_ICTCP
        lms = to_linear_light(
            components @ np.linalg.inv(lms_to_ictcp).T.astype(np.float32), transfer
        )
        return to_code_values(lms @ np.linalg.inv(_RGB_TO_LMS).T.astype(np.float32), transfer)
    # Constant luminance derives luma from linear light, so green is also solved in linear light.
    negative_limits, coded_weights = to_code_values(
        np.stack([1 - _BT2020_LUMA, _BT2020_LUMA]), transfer
    )
    blue, red = (
        luma
        + 2 * chroma * np.where(chroma <= 0, negative_limits[channel], 1 - coded_weights[channel])
        for chroma, channel in ((chroma_u, 2), (chroma_v, 0))
    )
    weights = np.array([1, -_BT2020_LUMA[0], -_BT2020_LUMA[2]], np.float32) / _BT2020_LUMA[1]
    green = to_code_values(
        to_linear_light(np.stack([luma, red, blue], -1), transfer) @ weights, transfer
    )
    return np.stack([red, green, blue], -1)
