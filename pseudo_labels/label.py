"""Parallel pseudo-labelling of the videos and still images that have no raw labels yet."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import cv2
from tqdm import tqdm

from pseudo_labels.layout import DataLayout, find_matching_files
from pseudo_labels.records import Record, prepare_resume
from uvos_stream.errors import UsageError
from uvos_stream.labels.coco import find_coco_files, find_image_paths
from uvos_stream.storage.disk import replace_atomically

MIN_BOX_AREA = 256


def label_videos(layout: DataLayout, video_names: Sequence[str], process_count: int) -> None:
    """Write a raw label file for each of `video_names` that has none."""
    from pseudo_labels.annotate import annotate_video

    pending_names = [
        name for name in video_names if not layout.get_video_labels_path(name).exists()
    ]
    records = _map_in_processes(
        partial(annotate_video, layout), pending_names, process_count, "videos"
    )
    for record, name in zip(records, pending_names, strict=True):
        with replace_atomically(layout.get_video_labels_path(name)) as temporary_path:
            temporary_path.write_text(json.dumps(record))


def label_stills(layout: DataLayout, process_count: int) -> None:
    """Append a raw label record for each COCO and DUTS image in `layout` that has none."""
    from pseudo_labels.annotate import annotate_coco, annotate_duts

    datasets = {
        "coco": (annotate_coco, list_coco_images(layout.data_root)),
        "duts": (annotate_duts, list_duts_images(layout.data_root)),
    }
    for dataset, (annotate, stills) in datasets.items():
        completed_names = prepare_resume(path := layout.get_still_labels_path(dataset))
        pending_stills = [still for still in stills if still["name"] not in completed_names]
        with path.open("a", buffering=1) as file:
            for record in _map_in_processes(
                partial(annotate, layout), pending_stills, process_count, dataset
            ):
                file.write(json.dumps(record) + "\n")


def list_duts_images(data_root: Path) -> list[Record]:
    return [
        _create_image_record(data_root, image_path)
        for image_path in find_matching_files(data_root, "DUTS-TR/DUTS-TR-Image/*.jpg")
    ]


def list_coco_images(data_root: Path) -> list[Record]:
    """Return a record, with its boxes, for each distinct image of the COCO files in `data_root`."""
    records: dict[str, Record] = {}
    for path in find_coco_files(data_root, depth=2):
        coco = json.loads(path.read_text())
        instances_by_image = defaultdict(list)
        labels = {category["id"]: category["name"] for category in coco["categories"]}
        for annotation in coco["annotations"]:
            x, y, width, height = annotation["bbox"]
            if not annotation.get("iscrowd") and width * height > MIN_BOX_AREA:
                instance = {
                    "annotation": annotation["id"],
                    "label": labels[annotation["category_id"]],
                }
                instances_by_image[annotation["image_id"]].append(
                    instance | {"xyxy": [x, y, x + width, y + height]}
                )
        for image, image_path in zip(
            coco["images"], find_image_paths(path, coco["images"]), strict=True
        ):
            coco_fields = {
                "listing": path.relative_to(data_root).as_posix(),
                "things": instances_by_image[image["id"]],
            }
            records.setdefault(
                image_path.stem, _create_image_record(data_root, image_path) | coco_fields
            )
    if not records:
        raise UsageError(f"{data_root} has no COCO JSON file. See docs/training.md for the layout.")
    return list(records.values())


def _create_image_record(data_root: Path, image_path: Path) -> Record:
    return {"name": image_path.stem, "path": image_path.relative_to(data_root).as_posix()}


def _map_in_processes(
    function: Callable[[Any], Record], items: list[Any], process_count: int, description: str
) -> Iterator[Record]:
    """Yield `function(item)` for each of `items` in order, using `process_count` processes."""
    pool = ProcessPoolExecutor(process_count, get_context("spawn"), initializer=_limit_threads)
    try:
        yield from tqdm(
            pool.map(function, items), f"Labelling {description}", len(items), mininterval=5
        )
    finally:
        pool.shutdown(cancel_futures=True)


def _limit_threads() -> None:
    import torch

    torch.set_num_threads(1)
    cv2.setNumThreads(1)
