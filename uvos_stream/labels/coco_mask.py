"""Rasterisation of one image's COCO annotations to an indexed PNG."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from pydantic import ValidationError

from uvos_stream.config import format_validation_error
from uvos_stream.hints import Rle
from uvos_stream.labels.mask_file import PALETTE, VOID_ID, open_image
from uvos_stream.storage.disk import replace_atomically
from uvos_stream.structures import IdMap, Size
from uvos_stream.structures.rle import compute_rle_area, decode_rle, encode_polygons

CocoRecord = dict[str, Any]
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
_MAX_COORDINATE_RATIO = 10
"""The maximum magnitude of a polygon coordinate, as a multiple of the image's longer side."""


def write_mask(
    mask_path: Path,
    image_path: Path,
    image_record: CocoRecord,
    annotations: list[CocoRecord],
    object_ids: list[int],
) -> None:
    """Rasterise `annotations` to `mask_path`, unless that file exists.

    `object_ids` has one id per non-crowd annotation. Raise `ValueError` if the labels are invalid.
    """
    size = int(image_record["width"]), int(image_record["height"])
    exif = _build_mask_exif(image_path, size)
    if mask_path.exists():
        return
    if max(object_ids, default=0) >= VOID_ID:
        raise ValueError(f"an image or a video can have at most {VOID_ID - 1} objects.")
    mask_image = Image.fromarray(_rasterise_annotations(annotations, object_ids, size))
    mask_image.putpalette(PALETTE.tobytes())
    with replace_atomically(mask_path) as temporary_path:
        mask_image.save(temporary_path, "PNG", compress_level=1, exif=exif or None)


def is_crowd(annotation: CocoRecord) -> bool:
    """Return the `iscrowd` flag of `annotation`. Converters may write it as "0" or "False"."""
    value = annotation.get("iscrowd")
    if not isinstance(value, str):
        return bool(value)
    if value.lower() not in ("", "0", "1", "false", "true"):
        raise ValueError(f"iscrowd must be 0 or 1, not {value!r}.")
    return value.lower() in ("1", "true")


def _build_mask_exif(image_path: Path, label_size: Size) -> Image.Exif:
    """Return the EXIF data for the mask of the image at `image_path`.

    Some tools label an image in its stored orientation. The mask then needs the same orientation
    tag as the image. Raise `ValueError` if `label_size` matches neither orientation.
    """
    with open_image(image_path, f"the image {image_path}") as image:
        stored_size = image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    exif = Image.Exif()
    display_size = stored_size[::-1] if orientation in _TRANSPOSED_ORIENTATIONS else stored_size
    if label_size not in (display_size, stored_size):
        raise ValueError(
            f"the labels are for {label_size[0]}x{label_size[1]} pixels, but the image is "
            f"{display_size[0]}x{display_size[1]}. Use the images that were labelled."
        )
    if label_size != display_size:
        exif[ExifTags.Base.Orientation] = orientation
    return exif


def _rasterise_annotations(
    annotations: list[CocoRecord], object_ids: list[int], size: Size
) -> IdMap:
    """Return the (height, width) id map of `annotations`, with smaller objects drawn on top.

    Crowds and objects that have only a bounding box are set to `VOID_ID`.
    """
    id_map = np.zeros(size[::-1], np.uint8)
    objects = []
    id_iterator = iter(object_ids)
    width, height = size
    for annotation in annotations:
        object_id = VOID_ID if is_crowd(annotation) else next(id_iterator)
        if rle := _parse_segmentation(annotation.get("segmentation"), size):
            objects.append(
                (object_id != VOID_ID, -compute_rle_area(rle, height, width), object_id, rle)
            )
        elif annotation.get("bbox"):
            x, y, w, h = annotation["bbox"]
            left, top, right, bottom = (max(0, round(edge)) for edge in (x, y, x + w, y + h))
            id_map[top:bottom, left:right] = VOID_ID
    for _, _, object_id, rle in sorted(objects, key=lambda entry: entry[:2]):
        id_map[decode_rle(rle, height, width)] = object_id
    return id_map


def _parse_segmentation(segmentation: Any, size: Size) -> str | None:
    """Return `segmentation`, polygons or an RLE object, as an RLE. Return None if it is empty."""
    width, height = size
    if not isinstance(segmentation, dict):
        polygons = [_parse_polygon(points, size) for points in segmentation or []]
        polygons = [points for points in polygons if len(points) >= 6]
        return encode_polygons(polygons, height, width) if polygons else None
    if list(segmentation["size"]) != [height, width]:
        mask_height, mask_width = segmentation["size"]
        raise ValueError(
            f"a mask is {mask_width}x{mask_height}, but the image is {width}x{height}."
        )
    try:
        return Rle(size=(height, width), counts=segmentation["counts"]).counts
    except ValidationError as error:
        raise ValueError(f"a mask is invalid: {format_validation_error(error)}.") from error


def _parse_polygon(points: Any, size: Size) -> list[float]:
    """Validate `points` against the image `size`, and return them as [x1, y1, x2, y2, ...].

    pycocotools allocates memory in proportion to a polygon's perimeter, without a limit.
    """
    coordinates = np.asarray(points, float)
    if coordinates.ndim != 1 or (len(coordinates) > 6 and len(coordinates) % 2):
        raise ValueError("a segmentation must be a list of polygons, each [x1, y1, x2, y2, ...].")
    if not (np.abs(coordinates) <= _MAX_COORDINATE_RATIO * max(size)).all():
        max_coordinate = np.abs(coordinates).max()
        raise ValueError(f"a polygon has the coordinate {max_coordinate:g}, far outside the image.")
    return coordinates.tolist()
