"""The raw labels: JSON records with COCO RLE masks. Still images are stored as JSON Lines."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from uvos_stream.structures import Mask
from uvos_stream.structures.rle import decode_rle

Record = dict[str, Any]


def decode_mask(rle: str, record: Record) -> Mask:
    """Return `rle` as a C-contiguous mask of shape (`record["height"]`, `record["width"]`)."""
    return np.ascontiguousarray(decode_rle(rle, record["height"], record["width"]))


def read_records(path: Path) -> list[Record]:
    """Return the records in `path`, ignoring a partial last line from an interrupted run."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def prepare_resume(path: Path) -> set[str]:
    """Truncate any partial last line of `path`, and return the names of its records."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
    return {record["name"] for record in read_records(path)}
