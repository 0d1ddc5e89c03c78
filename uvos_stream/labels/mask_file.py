"""Decoding of a mask image, with automatic detection of its encoding convention."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from uvos_stream.errors import InputError
from uvos_stream.structures import MAX_PIXELS, IdMap, Mask, Pixels

VOID_ID = 255
PALETTE = np.array(
    [
        [
            sum((object_id >> 3 * bit + channel & 1) << 7 - bit for bit in range(3))
            for channel in range(3)
        ]
        for object_id in range(256)
    ],
    np.uint8,
)
"""The PASCAL VOC colour of each id, with shape (256, 3)."""
VOID_COLOUR = PALETTE[VOID_ID]
MAX_IDS = 32


def read_mask(path: str | Path) -> tuple[Mask, Mask]:
    """Return the union of all objects in the mask file at `path`, and its non-void pixels.

    Both are bool arrays of shape (H, W).
    """
    id_map = read_ids(path)
    return (id_map > 0) & (id_map != VOID_ID), id_map != VOID_ID


def read_ids(path: str | Path) -> IdMap:
    """Return the (H, W) uint8 id map in the file at `path`: 0 is background and `VOID_ID` is void.

    The file may be 0/255 (grey edges are thresholded at 128), 0/1, indexed, RGB or a cut-out with
    alpha. Indexed files, greyscale files and RGB files with a uniform colour per object encode
    object ids. In the others, all foreground has id 1.
    """
    with open_image(path, f"the mask {path}") as image:
        return _decode_id_map(image, split_colours=True)


def read_foreground(stream: BinaryIO, name: str) -> Mask:
    """Return the (H, W) mask of the pixels of `stream` at which `read_ids` would be non-zero.

    This skips the assignment of ids to colours.
    """
    with open_image(stream, f"the mask {name}") as image:
        return _decode_id_map(image, split_colours=False) > 0


@contextmanager
def open_image(source: str | Path | BinaryIO, description: str) -> Iterator[Image.Image]:
    """Open `source`, and check the size in its header. Convert decoding errors to `InputError`."""
    limit_text = f"the limit of {MAX_PIXELS:,} pixels"
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(source)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it is {image.width}x{image.height}, over {limit_text}.")
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"Cannot read {description}: it is over {limit_text}.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read {description}: it is not an image.") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read {description}: {error}") from error


def _decode_id_map(image: Image.Image, split_colours: bool) -> IdMap:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "P":
        return _decode_palette_ids(image)
    if image.mode.startswith("I"):
        grey_16bit = np.asarray(image)
        if grey_16bit.max() > 255:
            return (grey_16bit >= (2**15 if grey_16bit.max() >= 2**15 else 1)).view(np.uint8)
        return _decode_greyscale_ids(grey_16bit.astype(np.uint8))
    if "A" in image.getbands():
        alpha = np.asarray(image.getchannel("A"))
        if alpha.min() < alpha.max() or alpha.max() == 0:
            return (alpha > alpha.max() // 2).view(np.uint8)
    if image.mode in ("1", "L", "LA"):
        return _decode_greyscale_ids(np.asarray(image.convert("L")))
    if image.mode not in ("RGB", "RGBA"):
        image = image.convert("RGB")
    red, green, blue = (np.asarray(image.getchannel(channel)) for channel in "RGB")
    channel_max = np.maximum(np.maximum(red, green), blue)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return _decode_greyscale_ids(channel_max)
    void_mask = (red == VOID_COLOUR[0]) & (green == VOID_COLOUR[1]) & (blue == VOID_COLOUR[2])
    foreground = channel_max >= (1 if _has_object_ids(channel_max) else 128)
    id_map = (
        _decode_colour_ids(np.dstack([red, green, blue]) * ~void_mask[..., None])
        if split_colours
        else 1
    )
    return np.where(void_mask, np.uint8(VOID_ID), id_map * foreground.view(np.uint8))


def _decode_colour_ids(rgb: Pixels) -> IdMap:
    """Return an (H, W) id map with one id per colour of the (H, W, 3) `rgb`.

    If most colours occur only on anti-aliased edges, every pixel has id 1.
    """
    packed_rgb = _pack_rgb(rgb)
    colours, colour_indices = np.unique(packed_rgb, return_inverse=True)
    kernel = np.ones((3, 3), np.uint8)
    packed_floats = packed_rgb.astype(np.float32)  # float32 represents 24-bit integers exactly.
    solid_colours = np.unique(
        packed_rgb[cv2.erode(packed_floats, kernel) == cv2.dilate(packed_floats, kernel)]
    )
    if len(colours[colours > 0]) > min(2 * len(solid_colours[solid_colours > 0]), VOID_ID - 1):
        return np.ones(packed_rgb.shape, np.uint8)
    # An id is derived from its colour, so that it is stable when other objects appear or disappear.
    palette_ids = {colour: index for index, colour in enumerate(_pack_rgb(PALETTE).tolist())}
    colour_ids = {
        colour: palette_ids[colour] for colour in colours.tolist() if colour in palette_ids
    }
    for colour in sorted(set(colours.tolist()) - set(colour_ids)):
        colour_hash = zlib.crc32(colour.to_bytes(3))
        candidate_ids = ((colour_hash + step) % (VOID_ID - 1) + 1 for step in range(VOID_ID))
        colour_ids[colour] = next(
            object_id for object_id in candidate_ids if object_id not in colour_ids.values()
        )
    return np.array([colour_ids[colour] for colour in colours.tolist()], np.uint8)[colour_indices]


def _pack_rgb(rgb: Pixels) -> NDArray[np.int32]:
    """Pack the last axis of the (..., 3) array `rgb` into 0xRRGGBB integers."""
    return rgb.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _decode_palette_ids(image: Image.Image) -> IdMap:
    index_map = np.asarray(image)
    used_indices = np.flatnonzero(image.histogram())
    stored_palette = np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(stored_palette)] = stored_palette
    # A PNG optimiser may store greyscale with a palette in any order, so use the grey values.
    if (palette == palette[:, :1]).all() and len(set(palette[used_indices, 0])) == len(
        used_indices
    ):
        return _decode_greyscale_ids(palette[index_map, 0])
    black_indices = [index for index in used_indices if not palette[index].any()]
    background_index = int(black_indices[0]) if black_indices and palette[0].any() else 0
    index_to_id = np.arange(256, dtype=np.uint8)
    index_to_id[[0, background_index]] = min(background_index, VOID_ID - 1), 0
    return index_to_id[index_map]


def _decode_greyscale_ids(grey: NDArray[np.uint8]) -> IdMap:
    if not _has_object_ids(grey):
        return (grey >= 128).view(np.uint8)
    return grey if grey[grey != VOID_ID].max() <= MAX_IDS else np.minimum(grey, VOID_ID - 1)


def _has_object_ids(grey: NDArray[np.uint8]) -> bool:
    """Return True if the values 1 to 127 in the (H, W) `grey` are object ids, not anti-aliasing.

    Ids form solid regions, whereas anti-aliased edges are thin.
    """
    dark_mask = (grey > 0) & (grey < 128)
    if not 0 < len(np.unique(grey[dark_mask])) <= MAX_IDS:
        return False
    if grey.max() < 128:
        return True
    kernel = np.ones((3, 3), np.uint8)
    uniform_mask = cv2.erode(grey, kernel) == cv2.dilate(grey, kernel)
    return bool(uniform_mask[dark_mask].mean() > 0.5)
