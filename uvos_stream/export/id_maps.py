"""Indexed PNGs, whose pixel values are subject ids, with DAVIS 2017's palette."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from uvos_stream.errors import InputError
from uvos_stream.export.datasets import get_png_path
from uvos_stream.export.destination import write_atomically
from uvos_stream.export.selection import Selection, query_video
from uvos_stream.labels.mask_file import PALETTE, VOID_ID

PIXEL_VALUES = range(1, VOID_ID)
FrameRanges = Mapping[int, range]
"""Maps each subject id to the range from its first frame through its last."""


def get_mapping_path(output_directory: Path, selection: Selection) -> Path:
    return output_directory / selection.name / "ids.json"


def write_id_maps(selection: Selection, output_directory: Path) -> None:
    """Write an indexed PNG for each frame of `selection`, and `ids.json` if an id exceeds 254."""
    selection.check_source_unchanged()
    selected_ids = sorted(
        {
            subject_id
            for row in selection.disable_progress().iter_rows()
            for subject_id in row.subject_ids
        }
    )
    values = {subject_id: subject_id for subject_id in selected_ids}
    mapping_path = get_mapping_path(output_directory, selection)
    if max(selected_ids, default=0) >= VOID_ID or mapping_path.exists():
        values = _write_value_mapping(selection, selected_ids, mapping_path)
    for row in selection.iter_rows():
        id_map = row.id_map()
        pixels = id_map.astype(np.uint8)
        for subject_id in row.subject_ids:
            if values[subject_id] != subject_id:
                pixels[id_map == subject_id] = values[subject_id]
        image = Image.fromarray(pixels)
        image.putpalette(PALETTE.tobytes())
        with write_atomically(
            get_png_path(output_directory, selection, row.frame)
        ) as temporary_path:
            image.save(temporary_path, "PNG", compress_level=1)


def _write_value_mapping(
    selection: Selection, selected_ids: list[int], path: Path
) -> dict[int, int]:
    """Assign a pixel value to each of `selected_ids`, write the mapping to `path` and return it."""
    columns = "id, first_frame, last_frame"
    subjects = query_video(selection.table, selection.video, columns, "subjects").to_pylist()
    frame_ranges = {
        subject["id"]: range(subject["first_frame"], subject["last_frame"] + 1)
        for subject in subjects
    }
    # Assigning over the entire video keeps its exports consistent. If two selected ids then have
    # the same value, the assignment is repeated for `selected_ids` alone.
    values = assign_pixel_values(frame_ranges)
    if len({values[subject_id] for subject_id in selected_ids if subject_id in values}) < len(
        selected_ids
    ):
        values = assign_pixel_values(
            {subject_id: frame_ranges[subject_id] for subject_id in selected_ids}
        )
    if missing_ids := [subject_id for subject_id in selected_ids if subject_id not in values]:
        raise InputError(
            f"{selection.video}: over {len(PIXEL_VALUES)} subjects overlap in time, so a PNG has "
            f"no unused pixel value for id {missing_ids[0]}. Use --format coco, or choose fewer "
            "subjects with --where."
        )
    included_ids = set(selected_ids)
    entries = [
        {"value": values[subject["id"]], **subject}
        for subject in subjects
        if subject["id"] in included_ids
    ]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(entries, indent=1) + "\n")
    return values


def assign_pixel_values(frame_ranges: FrameRanges) -> dict[int, int]:
    """Return each id's pixel value. An id for which no value is free is omitted.

    An id up to 254 maps to itself. A larger id is assigned the least used value that is free
    throughout its entry of `frame_ranges`.

    >>> assign_pixel_values({1: range(9), 300: range(9), 3: range(9), 301: range(9)})
    {1: 1, 3: 3, 300: 2, 301: 4}
    """
    values = {subject_id: subject_id for subject_id in frame_ranges if subject_id in PIXEL_VALUES}
    reserved_ranges = {value: frame_ranges.get(value, range(0)) for value in PIXEL_VALUES}
    use_counts = {value: int(value in values) for value in PIXEL_VALUES}
    next_free_frames = dict.fromkeys(PIXEL_VALUES, 0)
    large_ids = sorted(
        frame_ranges.keys() - values,
        key=lambda subject_id: (frame_ranges[subject_id].start, subject_id),
    )
    for subject_id in large_ids:
        frames = frame_ranges[subject_id]
        free_values = [
            value
            for value, reserved_range in reserved_ranges.items()
            if next_free_frames[value] <= frames.start
            and (reserved_range.stop <= frames.start or reserved_range.start >= frames.stop)
        ]
        if free_values:
            values[subject_id] = value = min(free_values, key=use_counts.__getitem__)
            use_counts[value] += 1
            next_free_frames[value] = frames.stop
    return values
