"""Code shared by the data set formats: file paths, images, binary masks and class indices."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from uvos_stream.export.destination import write_atomically
from uvos_stream.export.mask_image import to_binary_image
from uvos_stream.export.selection import Selection, get_text_prompts, read_labels
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import Subject

COCO_FILE = "annotations/instances_default.json"
DEFAULT_CLASS = "subject"
FramePathBuilder = Callable[[Path, Selection, int], Path]


def get_png_path(output_directory: Path, selection: Selection, frame: int) -> Path:
    return output_directory / selection.name / f"{selection.format_frame(frame)}.png"


def get_coco_image_path(output_directory: Path, selection: Selection, frame: int) -> Path:
    return (
        output_directory
        / "images"
        / "default"
        / f"{selection.name}_{selection.format_frame(frame)}.jpg"
    )


def get_yolo_image_path(output_directory: Path, selection: Selection, frame: int) -> Path:
    return output_directory / "images" / f"{selection.name}_{selection.format_frame(frame)}.jpg"


def get_yolo_label_path(output_directory: Path, selection: Selection, frame: int) -> Path:
    return output_directory / "labels" / f"{selection.name}_{selection.format_frame(frame)}.txt"


def write_masks(selection: Selection, output_directory: Path) -> None:
    """Write the mask of each frame of `selection` as a greyscale PNG of 0 and 255."""
    selection.check_source_unchanged()
    for row in selection.iter_rows():
        pixels = to_binary_image(row.mask()) * np.uint8(255)
        with write_atomically(
            get_png_path(output_directory, selection, row.frame)
        ) as temporary_path:
            temporary_path.write_bytes(cv2.imencode(".png", pixels)[1].tobytes())


def write_images(
    selection: Selection, output_directory: Path, build_path: FramePathBuilder
) -> None:
    """Write each source frame of `selection` as a JPEG, upright and aligned with its mask."""
    with selection.open_source_frames() as source:
        for row in selection.iter_rows():
            with write_atomically(
                build_path(output_directory, selection, row.frame)
            ) as temporary_path:
                Image.fromarray(source.read_pixels(row)).save(temporary_path, "JPEG", quality=95)


def get_class_name(subject: Subject) -> str:
    return subject.label or DEFAULT_CLASS


def assign_class_indices(table: MaskTable, selections: Sequence[Selection]) -> dict[str, int]:
    """Return each class's zero-based index, which depends on `table` and not on `--where`.

    The text prompts of `--find` come first, in their order. The other labels follow, sorted.
    """
    table_names = {label or DEFAULT_CLASS for label in read_labels(table)}
    # A correction may have replaced rows since `read_labels`.
    selected_names = {
        get_class_name(subject)
        for selection in selections
        for row in selection.iter_rows()
        for subject in row.subjects
    }
    names = dict.fromkeys([*get_text_prompts(table), *sorted(table_names), *sorted(selected_names)])
    return {name: index for index, name in enumerate(names or [DEFAULT_CLASS])}
