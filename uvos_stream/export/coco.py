"""The annotation file of a COCO data set."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from uvos_stream.export.datasets import (
    COCO_FILE,
    assign_class_indices,
    get_class_name,
    get_coco_image_path,
)
from uvos_stream.export.destination import write_atomically
from uvos_stream.export.polygon import trace_components
from uvos_stream.export.selection import Selection
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import Subject


def write_annotations(
    table: MaskTable, selections: Sequence[Selection], output_directory: Path, *, use_polygons: bool
) -> None:
    """Write `COCO_FILE` for the images of `selections` below `output_directory`.

    Masks are encoded as polygons if `use_polygons` is set, and otherwise as RLE.
    """
    class_indices = assign_class_indices(table, selections)
    header = {
        "info": {"description": "Model-labelled by uvos-stream"},
        "licenses": [],
        "categories": [
            {"id": class_index + 1, "name": name, "supercategory": ""}
            for name, class_index in class_indices.items()
        ],
    }
    with (
        write_atomically(output_directory / COCO_FILE) as temporary_path,
        temporary_path.open("w") as file,
        # Annotations are buffered on disk, so that memory use is constant.
        tempfile.TemporaryFile("w+", dir=output_directory) as annotation_file,
    ):
        file.write(json.dumps(header).removesuffix("}") + ', "images": [')
        annotation_count = 0
        for image, subjects in _iter_images(table, selections, output_directory):
            file.write(("\n" if image["id"] == 1 else ",\n") + json.dumps(image))
            for subject in subjects:
                annotation_count += 1
                annotation = {
                    "id": annotation_count,
                    "image_id": image["id"],
                    "category_id": class_indices[get_class_name(subject)] + 1,
                    **_build_annotation_fields(subject, use_polygons),
                }
                annotation_file.write(",\n" if annotation_count > 1 else "\n")
                annotation_file.write(json.dumps(annotation))
        file.write('], "annotations": [')
        annotation_file.seek(0)
        shutil.copyfileobj(annotation_file, file)
        file.write("]}\n")


def _iter_images(
    table: MaskTable, selections: Sequence[Selection], output_directory: Path
) -> Iterator[tuple[dict[str, Any], tuple[Subject, ...]]]:
    """Yield the COCO image entry and the subjects of each row of `selections`."""
    video_ids = {video: video_id for video_id, video in enumerate(table.videos(), 1)}
    rows = ((selection, row) for selection in selections for row in selection.iter_rows())
    for image_id, (selection, row) in enumerate(rows, 1):
        image = {
            "id": image_id,
            "file_name": get_coco_image_path(output_directory, selection, row.frame).name,
            "height": row.height,
            "width": row.width,
            "video": row.video,
            "video_id": video_ids[selection.video],
            "frame": row.frame,
            "time_s": row.time_s,
        }
        yield image, row.subjects


def _build_annotation_fields(subject: Subject, use_polygons: bool) -> dict[str, Any]:
    box = subject.bbox
    segmentation = (
        [polygon.ravel().tolist() for polygon in trace_components(subject)]
        if use_polygons
        else {"size": [subject.height, subject.width], "counts": subject.rle}
    )
    return {
        "track_id": subject.id,
        "segmentation": segmentation,
        "area": subject.area,
        "bbox": [box.x, box.y, box.w, box.h],
        "iscrowd": 0,
        "score": subject.score,
        "attributes": {"track_id": subject.id},  # Datumaro and CVAT read the id from here.
    }
