"""The label files, the splits and the `data.yaml` of a YOLO data set."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from uvos_stream.export.datasets import (
    assign_class_indices,
    get_class_name,
    get_yolo_image_path,
    get_yolo_label_path,
)
from uvos_stream.export.destination import write_atomically
from uvos_stream.export.polygon import trace_polygon
from uvos_stream.export.selection import FrameIndices, Selection, query_video
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import Subject
from uvos_stream.masks.video_names import build_file_names
from uvos_stream.parsing.yaml_text import format_yaml
from uvos_stream.structures import Mask

DATA_FILE = "data.yaml"
SPLIT_FILES = {"train": "train.txt", "val": "val.txt"}


def write_labels(
    table: MaskTable, selections: Sequence[Selection], output_directory: Path, *, val_share: float
) -> None:
    """Write the label files, split lists and `data.yaml` of `selections` to `output_directory`.

    The label file of a frame with no subject is empty.
    """
    class_indices = assign_class_indices(table, selections)
    image_lists: dict[str, list[str]] = {split: [] for split in SPLIT_FILES}
    for selection, is_val in zip(selections, split_frames(selections, val_share), strict=True):
        for row in selection.iter_rows():
            lines = (_format_label(subject, class_indices) for subject in row.subjects)
            _write_text(get_yolo_label_path(output_directory, selection, row.frame), "".join(lines))
        for frame, is_val_frame in zip(selection.frames.tolist(), is_val, strict=True):
            # Ultralytics resolves a line that starts with `./` against the list's directory.
            path = get_yolo_image_path(Path(), selection, frame).as_posix()
            image_lists["val" if is_val_frame else "train"].append(f"./{path}\n")
    for split, file_name in SPLIT_FILES.items():
        _write_text(output_directory / file_name, "".join(image_lists[split]))
    dataset_config = SPLIT_FILES | {"nc": len(class_indices), "names": list(class_indices)}
    _write_text(output_directory / DATA_FILE, format_yaml(dataset_config))


def split_frames(selections: Sequence[Selection], val_share: float) -> list[Mask]:
    """Return a boolean array for each of `selections` that marks its frames in the `val` split.

    The split is computed on the entire table, so that its exports are consistent. It is computed on
    `selections` alone only if `train` or `val` would otherwise be empty.
    """
    if not selections or not val_share:
        return [np.zeros(len(selection.frames), bool) for selection in selections]
    table = selections[0].table
    if len(selections) == 1:
        frames = selections[0].frames
        stored_frames = query_video(table, selections[0].video, "frame", "masks")["frame"]
        is_val = frames >= _find_val_start(stored_frames.to_numpy(), val_share)
        if is_val.all() or not is_val.any():
            is_val = frames >= _find_val_start(frames, val_share)
        return [is_val]
    names = build_file_names(table)
    frame_counts = {
        names[row["video"]]: row["frames"]
        for row in table.query("SELECT video, frames FROM videos WHERE frames > 0").to_pylist()
        if row["video"] in names
    }
    selected_counts = {selection.name: len(selection.frames) for selection in selections}
    val_names = _choose_val_videos(frame_counts, val_share) & selected_counts.keys()
    if len(val_names) in (0, len(selections)):
        val_names = _choose_val_videos(selected_counts, val_share)
    return [np.full(len(selection.frames), selection.name in val_names) for selection in selections]


def _find_val_start(frames: FrameIndices, val_share: float) -> float:
    """Return the first frame of the last `val_share` of `frames`, leaving `train` non-empty."""
    val_count = min(max(round(val_share * len(frames)), 1), len(frames) - 1)
    return frames[-val_count] if val_count else np.inf


def _choose_val_videos(frame_counts: Mapping[str, int], val_share: float) -> set[str]:
    """Return a non-empty proper subset of `frame_counts` with about `val_share` of the frames.

    Names are selected in hash order, so adding a video moves few others between the splits.
    """
    names = sorted(frame_counts, key=lambda name: hashlib.sha256(name.encode()).digest())
    remaining_count = val_share * sum(frame_counts.values())
    val_names = set[str]()
    for name in names:
        if frame_counts[name] < 2 * remaining_count and len(val_names) < len(names) - 1:
            val_names.add(name)
            remaining_count -= frame_counts[name]
    return val_names or {min(names, key=frame_counts.__getitem__)}


def _format_label(subject: Subject, class_indices: Mapping[str, int]) -> str:
    # With an offset of 0.25 pixels, both rounding and truncation recover the original pixel.
    vertices = (trace_polygon(subject) + 0.25) / (subject.width, subject.height)
    coordinates = " ".join(f"{value:.6f}" for value in vertices.flat)
    return f"{class_indices[get_class_name(subject)]} {coordinates}\n"


def _write_text(output_path: Path, text: str) -> None:
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(text, "utf-8")
