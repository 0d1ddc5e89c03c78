"""COCO run-length encoding (RLE) of binary masks. No other module calls pycocotools.

An RLE is COCO's compressed `counts` string. It does not contain the mask's size, so every function
that reads one takes `height` and `width`. Runs are in column-major order and start with background.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from uvos_stream.structures.image import Mask


def encode_rle(mask: Mask) -> str:
    """Return the RLE of `mask`, an array of shape (height, width).

    >>> decode_rle(encode_rle(np.eye(2, dtype=bool)), 2, 2).tolist()
    [[True, False], [False, True]]
    """
    return coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()


def encode_rle_patch(patch: Mask, x: int, y: int, height: int, width: int) -> str:
    """Return the RLE of a (`height`, `width`) mask that is empty except for `patch` at (`x`, `y`).

    The cost is proportional to the size of `patch`, not of the mask.
    """
    columns = np.zeros((patch.shape[1], patch.shape[0] + 2), bool)
    columns[:, 1:-1] = patch.T
    column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), patch.shape[0] + 1)
    # A run that reaches the last row and continues in the next column yields the same edge twice.
    edges, edge_counts = np.unique((column + x) * height + row + y, return_counts=True)
    edges = edges[(edge_counts == 1) & (edges < height * width)]
    run_lengths = np.diff(edges, prepend=0, append=height * width)
    return encode_run_lengths(run_lengths.tolist(), height, width)


def encode_run_lengths(run_lengths: list[int], height: int, width: int) -> str:
    """Compress `run_lengths`, which must pass `validate_run_lengths`, into an RLE."""
    uncompressed = {"size": [height, width], "counts": run_lengths}
    return coco_mask.frPyObjects(uncompressed, height, width)["counts"].decode()


def encode_polygons(polygons: list[list[float]], height: int, width: int) -> str:
    """Return the RLE of the union of `polygons`, each a list [x1, y1, x2, y2, ...]."""
    return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))["counts"].decode()


def decode_rle(rle: str, height: int, width: int) -> Mask:
    """Return the mask that `rle` encodes, as a Fortran-ordered (`height`, `width`) bool array."""
    return coco_mask.decode(_to_coco_dict(rle, height, width)).view(bool)


def iter_run_lengths(rle: str) -> Iterator[int]:
    """Yield the run lengths of `rle`, and raise ValueError if it is malformed.

    Each length is a sequence of 5-bit groups. From the fourth run on, the stored value is the
    difference from the length two runs earlier.
    """
    value = 0
    shift = 0
    run_index = 0
    previous_runs = [0, 0]
    for character in rle:
        code = ord(character) - 48
        value |= (code & 0x1F) << shift
        shift += 5
        if not 0 <= code < 64 or shift > 35:
            raise ValueError("counts is not a COCO RLE string")
        if not code & 0x20:
            value |= -1 << shift if code & 0x10 else 0
            value += previous_runs[run_index % 2] if run_index > 2 else 0
            yield value
            previous_runs[run_index % 2] = value
            run_index += 1
            value = 0
            shift = 0
    if shift:
        raise ValueError("counts is truncated")


def validate_run_lengths(run_lengths: Iterable[Any], height: int, width: int) -> None:
    """Raise ValueError unless `run_lengths` are integers that sum to `height` * `width`.

    pycocotools does not check this, and would overrun its buffer or leave it uninitialised.
    """
    pixel_count = height * width
    remaining = pixel_count
    for index, length in enumerate(run_lengths):
        if not (isinstance(length, int | float) and 0 <= length <= remaining and length % 1 == 0):
            break
        if index > 2 * pixel_count:  # Only zero-length runs can reach this index.
            break
        remaining -= int(length)
    else:
        if not remaining:
            return
    raise ValueError(f"the run lengths do not add up to {width}x{height} pixels")


def merge_rles(rles: Iterable[str], height: int, width: int) -> str:
    """Return the RLE of the union of `rles`, which must not be empty."""
    return coco_mask.merge([_to_coco_dict(rle, height, width) for rle in rles])["counts"].decode()


def compute_rle_area(rle: str, height: int, width: int) -> int:
    """Return the number of foreground pixels in `rle`."""
    return int(coco_mask.area(_to_coco_dict(rle, height, width)))


def compute_rle_box(rle: str, height: int, width: int) -> tuple[int, int, int, int]:
    """Return the bounding box of the foreground of `rle`, as (x, y, w, h)."""
    x, y, w, h = map(int, coco_mask.toBbox(_to_coco_dict(rle, height, width)))
    return x, y, w, h


def compute_rle_ious(
    first_rles: Sequence[str], second_rles: Sequence[str], height: int, width: int
) -> NDArray[np.float64]:
    """Return the pairwise IoU matrix, of shape (len(`first_rles`), len(`second_rles`))."""
    ious = coco_mask.iou(
        [_to_coco_dict(rle, height, width) for rle in first_rles],
        [_to_coco_dict(rle, height, width) for rle in second_rles],
        [0] * len(second_rles),
    )
    return np.reshape(ious, (len(first_rles), len(second_rles)))


def _to_coco_dict(rle: str, height: int, width: int) -> dict[str, Any]:
    return {"size": [height, width], "counts": rle}
