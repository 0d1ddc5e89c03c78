"""Conversion of decoded video frames and image files to RGB in display orientation."""

import io
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter
from av.video.stream import VideoStream
from PIL import Image, ImageCms, ImageOps

from uvos_stream.errors import InputError
from uvos_stream.structures import MAX_PIXELS, Pixels, Size
from uvos_stream.video.alpha import (
    composite_over_black,
    encode_transparent_rle,
    has_alpha,
    normalise_alpha,
)
from uvos_stream.video.colour_matrices import UNSPECIFIED_MATRIX, to_supported_matrix
from uvos_stream.video.container import FRAME_TOO_LARGE_MESSAGE
from uvos_stream.video.geometry import Geometry
from uvos_stream.video.hdr import HDR_TRANSFERS, apply_tone_mapping

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP")

_EXIF_ORIENTATION = 0x0112
_MAX_PIXEL_ASPECT = 8
_DOWNSCALE_FIRST_FORMATS = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p")
"""Formats that FFmpeg scales and converts four times faster in two passes than in one."""


@dataclass(frozen=True, slots=True)
class DecodedImage:
    """RGB pixels in display orientation, with the unscaled `height` and `width` of the frame."""

    pixels: Pixels
    """Shape (H, W, 3). Possibly downscaled, and composited over black if the frame has alpha."""
    height: int
    width: int
    transparent_rle: str | None = None
    """The RLE of the fully transparent pixels at full size, as in `FrameInfo`."""


class RgbConverter:
    """A callable that converts the frames of one video stream to `DecodedImage`.

    If `max_short_side` is set, the output is model input: it has the display aspect ratio, and its
    short side is at most that many pixels. If it is None, the output is for exports: it is at full
    size, on the same pixel grid as the masks.

    >>> with av.open("clip.mp4") as container:
    ...     converter = RgbConverter(container.streams.video[0], max_short_side=540)
    ...     converter(next(container.decode(video=0))).pixels.shape
    (540, 960, 3)
    """

    def __init__(
        self,
        stream: VideoStream,
        max_short_side: int | None = None,
        initial_geometry: Geometry | None = None,
    ) -> None:
        self._stream = stream
        self._max_short_side = max_short_side
        self._initial_size = stream.cctx.width, stream.cctx.height
        self._reformatter = VideoReformatter()
        self._downscaler = VideoReformatter()
        self.geometry = initial_geometry or Geometry.from_stream(stream)
        """The geometry of the frames since the last call of `update_orientation`."""
        self._initial_geometry = initial_geometry

    def update_orientation(self, keyframe: av.VideoFrame) -> None:
        """Set the orientation from the side data of `keyframe`, or else from the initial geometry.

        It applies until the next keyframe. An orientation in the container takes precedence.
        """
        if "display_matrix" not in self._stream.cctx.coded_side_data:
            self.geometry = (self._initial_geometry or self.geometry).apply_frame_orientation(
                keyframe
            )
            self._initial_geometry = self._initial_geometry or self.geometry

    @property
    def pixel_aspect(self) -> float:
        """The displayed width of a pixel divided by its height, in display orientation."""
        stored_aspect = self._get_stored_pixel_aspect(*self._initial_size)
        return 1 / stored_aspect if self.geometry.is_transposed else stored_aspect

    def __call__(self, frame: av.VideoFrame) -> DecodedImage:
        frame = to_supported_matrix(frame)
        geometry = self.geometry
        height, width = cropped_shape = geometry.get_cropped_shape(frame)
        if self._max_short_side:
            pixel_aspect = self._get_stored_pixel_aspect(frame.width, frame.height)
            width, height = compute_scaled_size(width * pixel_aspect, height, self._max_short_side)
        alpha = self.extract_alpha(frame)
        if alpha is None and cropped_shape == (frame.height, frame.width):
            pixels = self.convert_to_rgb(frame, (width, height))
        else:  # Convert at full size, or scaling would blend in cropped or transparent pixels.
            pixels = geometry.crop_plane(self.convert_to_rgb(frame), frame)
            pixels = _resize_pixels(
                pixels if alpha is None else composite_over_black(pixels, alpha), width, height
            )
        transparent_rle = (
            None if alpha is None else encode_transparent_rle(geometry.orient_pixels(alpha))
        )
        return DecodedImage(
            geometry.orient_pixels(pixels), *geometry.get_display_shape(frame), transparent_rle
        )

    def extract_alpha(self, frame: av.VideoFrame) -> Pixels | None:
        """Return the (H, W) normalised alpha plane of `frame`, or None if it is opaque.

        `frame` must have a supported colour matrix. The plane is cropped but not oriented.
        """
        if not has_alpha(frame):
            return None
        rgba = self._reformatter.reformat(frame, format="rgba", threads=1).to_ndarray()
        return normalise_alpha(self.geometry.crop_plane(rgba[..., 3], frame))

    def convert_to_rgb(self, frame: av.VideoFrame, size: Size | None = None) -> Pixels:
        """Return `frame` as (H, W, 3) RGB, scaled to the (width, height) `size` if that is set.

        `frame` must have a supported colour matrix. Crop, orientation and alpha are not applied.
        """
        width, height = size or (frame.width, frame.height)
        matrix = "itu709" if is_untagged_hd(frame) else None
        transfer = frame.color_trc
        if height < frame.height and frame.format.name in _DOWNSCALE_FIRST_FORMATS:
            frame = self._downscaler.reformat(frame, width, height, interpolation="AREA", threads=1)
        pixels = (
            self._reformatter.reformat(
                frame,
                width,
                height,
                "rgb24",
                src_colorspace=matrix,
                interpolation="AREA" if height < frame.height else "BILINEAR",
                threads=1,
            )
            .to_ndarray()
            .view(np.uint8)
        )
        return apply_tone_mapping(pixels, transfer) if transfer in HDR_TRANSFERS else pixels

    def _get_stored_pixel_aspect(self, width: int, height: int) -> float:
        # The container's ratio overrides the codec's, but is valid only for the initial frame size.
        is_initial_size = (width, height) == self._initial_size
        aspect = float(
            (self._stream if is_initial_size else self._stream.cctx).sample_aspect_ratio or 1
        )
        return aspect if 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT else 1


def decode_image(data: bytes, name: str, max_short_side: int | None = None) -> DecodedImage:
    """Decode the JPEG, PNG or WebP file in `data`, and apply its EXIF orientation.

    `name` prefixes the message of the `InputError` for an invalid file.

    >>> Image.new("RGB", (1920, 1080)).save(jpeg := io.BytesIO(), "JPEG")
    >>> image = decode_image(jpeg.getvalue(), "1.jpg", max_short_side=540)
    >>> image.height, image.pixels.shape
    (1080, (540, 960, 3))
    """
    return _composite_layers(*decode_layers(data, name, max_short_side), max_short_side)


def to_decoded_image(image: object, name: str, max_short_side: int) -> DecodedImage:
    """Convert `image` to a `DecodedImage` that shares no memory with it.

    `image` is an image file's bytes, a PIL image, or a uint8 array of shape (H, W) or (H, W, C)
    with 1, 3 or 4 channels. `name` prefixes the message of the `InputError` for any other value.
    """
    if isinstance(image, bytes):
        return decode_image(image, name, max_short_side)
    if isinstance(image, Image.Image):
        return _composite_layers(*_extract_layers(image.copy(), name, None), max_short_side)
    pixels = np.asarray(image) if hasattr(image, "__array__") else None
    if pixels is None:
        actual_type = (
            "None, which a capture returns at its end" if image is None else type(image).__name__
        )
        raise InputError(f"{name}: expected an RGB array or a PIL image, not {actual_type}.")
    shape = pixels.shape
    has_image_shape = len(shape) > 1 and pixels.size and shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not has_image_shape:
        raise InputError(
            f"{name}: expected uint8 of shape (height, width, 3), "
            f"not {pixels.dtype} of shape {shape}."
        )
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(f"{name}: {FRAME_TOO_LARGE_MESSAGE}.")
    alpha = normalise_alpha(pixels[..., 3]) if shape[2:] == (4,) else None
    rgb = np.broadcast_to(np.atleast_3d(pixels)[..., :3], (*shape[:2], 3)).copy()
    return _composite_layers(rgb, alpha, (shape[1], shape[0]), max_short_side)


def _composite_layers(
    pixels: Pixels, alpha: Pixels | None, full_size: Size, max_short_side: int | None
) -> DecodedImage:
    """Composite the (H, W, 3) `pixels` over black with the (H, W) `alpha`, then downscale them."""
    width, height = full_size
    if alpha is not None:
        pixels = composite_over_black(pixels, alpha)
    if max_short_side:
        pixels = _resize_pixels(pixels, *compute_scaled_size(width, height, max_short_side))
    return DecodedImage(pixels, height, width, encode_transparent_rle(alpha))


def decode_layers(
    data: bytes, name: str, max_short_side: int | None = None
) -> tuple[Pixels, Pixels | None, Size]:
    """Decode the image file in `data`, and return its RGB pixels, alpha plane and full size.

    The pixels are (H, W, 3) in display orientation, the alpha plane is (H, W) or None if opaque,
    and the size is (width, height). A JPEG may be downscaled towards `max_short_side`.
    """
    try:
        # Pillow warns about its own size limit and about invalid EXIF data.
        with warnings.catch_warnings(action="ignore"):
            return _extract_layers(
                Image.open(io.BytesIO(data), formats=IMAGE_FORMATS), name, max_short_side
            )
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: {FRAME_TOO_LARGE_MESSAGE}.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{name}: it is not a complete JPEG, PNG or WebP image.") from error


def _extract_layers(
    image: Image.Image, name: str, max_short_side: int | None
) -> tuple[Pixels, Pixels | None, Size]:
    """Return the layers of `image` as in `decode_layers`. This modifies `image` in place."""
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise InputError(f"{name}: {FRAME_TOO_LARGE_MESSAGE}.")
    if max_short_side:  # Only the JPEG decoder can downscale during decoding.
        image.draft("RGB", compute_scaled_size(width, height, max_short_side))
    if image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8):
        width, height = height, width
    ImageOps.exif_transpose(image, in_place=True)
    alpha = None
    icc_profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # `convert` would clip 16-bit greyscale.
        grey = np.asarray(image)
        alpha = normalise_alpha(np.where(grey == image.info.get("transparency", -1), 0, 255))
        image = Image.fromarray((grey >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = normalise_alpha(np.asarray(image.getchannel("A")))
    image = image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    if icc_profile and (transform := _build_srgb_transform(icc_profile, image.mode)):
        image = transform.apply(image)
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return pixels, alpha, (width, height)


@lru_cache(8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if it is sRGB or invalid.

    Image viewers also ignore an invalid profile.
    """
    with suppress(OSError, ImageCms.PyCMSError):
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if not (source_profile.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.buildTransform(
                source_profile, ImageCms.createProfile("sRGB"), mode, "RGB"
            )
    return None


def _resize_pixels(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA), np.uint8)


def compute_scaled_size(width: float, height: float, max_short_side: int) -> tuple[int, int]:
    """Return (`width`, `height`) downscaled so that the short side is at most `max_short_side`.

    The long side is limited to 4 * `max_short_side`, which bounds the memory of a panorama.
    """
    scale = min(1, max_short_side / min(width, height), 4 * max_short_side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def is_untagged_hd(frame: av.VideoFrame) -> bool:
    """Return True if `frame` is HD and has no colour matrix tag.

    Video players assume BT.709 for such frames, whereas FFmpeg defaults to BT.601.
    """
    is_untagged = frame.colorspace == UNSPECIFIED_MATRIX and frame.color_range != ColorRange.JPEG
    return is_untagged and (frame.width >= 1280 or frame.height > 576)
