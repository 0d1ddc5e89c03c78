"""Conversion of raw labels into the training dataset: indexed PNGs and symlinks to the sources."""

import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from tqdm import tqdm

from pseudo_labels.choices import read_selections
from pseudo_labels.coco_instances import build_coco_id_map
from pseudo_labels.duts_instances import build_duts_id_map
from pseudo_labels.id_map import AnnotatedIdMap, Instance
from pseudo_labels.images import read_ground_truth
from pseudo_labels.layout import DataLayout, find_matching_files
from pseudo_labels.records import Record, read_records
from pseudo_labels.video_instances import fit_to_ground_truth, iter_video_id_maps
from uvos_stream.errors import UsageError

SPLITS = ("train", "held", "scenery")
DAVIS16_HELD_OUT = {
    "bmx-bumps",
    "dance-jump",
    "dog-agility",
    "drift-turn",
    "flamingo",
    "scooter-gray",
}
DAVIS16_ANIMATE = {
    *("bear", "breakdance-flare", "dance-jump", "dog-agility", "elephant", "flamingo", "hike"),
    *("lucia", "mallard-fly", "mallard-water", "rhino", "rollerblade"),
}
DAVIS16_EXCLUDED = {"motocross-bumps"}
"""The pseudo-labels of this video do not separate the rider from the motorcycle."""
SCENERY_FRAMES = range(3, 72, 8)


@dataclass(frozen=True)
class _LabelledVideo:
    split: str
    name: str
    source: Path
    id_maps: Iterable[tuple[int, AnnotatedIdMap]]


def assemble_stills(layout: DataLayout) -> None:
    """Write a mask and an image symlink for each labelled COCO and DUTS image."""

    def build_valid_duts_id_map(record: Record) -> AnnotatedIdMap | None:
        ground_truth = read_ground_truth(layout.get_duts_mask_path(record["name"]))
        is_valid = ground_truth.shape == (record["height"], record["width"]) and ground_truth.any()
        return build_duts_id_map(record, ground_truth) if is_valid else None

    for dataset, build_id_map in (("coco", build_coco_id_map), ("duts", build_valid_duts_id_map)):
        records = read_records(_require_labels(layout.get_still_labels_path(dataset)))
        output_directory = layout.output_root / dataset
        for record in tqdm(records, f"Assembling {dataset}", mininterval=5):
            if id_map := build_id_map(record):
                id_map.write_png(output_directory / "masks" / f"{record['name']}.png")
                _create_symlink(
                    output_directory / "images" / Path(record["path"]).name,
                    layout.data_root / record["path"],
                )


def assemble_videos(layout: DataLayout) -> None:
    """Replace the directories in `SPLITS` with the masks and a symlink of each labelled video."""
    videos = [
        *_iter_selected_videos(layout),
        *_iter_single_subject_videos(layout),
        *_iter_scenery_videos(layout),
    ]
    for split in SPLITS:  # A video that has been moved to `held` must not remain in `train`.
        if (layout.output_root / split).exists():
            shutil.rmtree(layout.output_root / split)
    for video in tqdm(videos, "Assembling videos", mininterval=5):
        output_directory = layout.output_root / video.split
        for frame_number, id_map in video.id_maps:
            id_map.write_png(output_directory / video.name / f"{frame_number:05d}.png")
        _create_symlink(output_directory / (video.name + video.source.suffix), video.source)


def _iter_selected_videos(layout: DataLayout) -> Iterator[_LabelledVideo]:
    """Yield each video in `choices.yaml` whose subjects all match a track in its raw labels."""
    for name, selection in read_selections().items():
        record = json.loads(_require_labels(layout.get_video_labels_path(name)).read_text())
        if not (subjects := selection.match_subjects(record)):
            tqdm.write(f"Skipping {name}: a subject in choices.yaml has no matching track.")
            continue
        id_maps = iter_video_id_maps(record, subjects, include_background=name.startswith("davis"))
        if name.startswith("davis16-"):
            id_maps = _iter_fitted_id_maps(
                id_maps, layout.get_davis_mask_directory(name.removeprefix("davis16-"))
            )
        yield _LabelledVideo(selection.split, name, layout.footage_root / record["path"], id_maps)


def _iter_fitted_id_maps(
    id_maps: Iterable[tuple[int, AnnotatedIdMap]], mask_directory: Path
) -> Iterator[tuple[int, AnnotatedIdMap]]:
    for frame_number, id_map in id_maps:
        yield (
            frame_number,
            fit_to_ground_truth(
                id_map, read_ground_truth(mask_directory / f"{frame_number:05d}.png")
            ),
        )


def _iter_single_subject_videos(layout: DataLayout) -> Iterator[_LabelledVideo]:
    """Yield the remaining DAVIS 2016 training videos, whose ground truth is a single instance."""

    def iter_id_maps(
        mask_paths: list[Path], is_animate: bool | None
    ) -> Iterator[tuple[int, AnnotatedIdMap]]:
        for path in mask_paths:
            mask = read_ground_truth(path)
            yield (
                int(path.stem),
                AnnotatedIdMap(mask.view(np.uint8), [Instance(mask, "subject", is_animate)], 1),
            )

    selections = read_selections()
    for source in find_matching_files(layout.footage_root, "davis16/train/*.mp4"):
        stem = source.stem
        name = f"davis16-{source.stem}"
        if name not in selections and stem not in DAVIS16_EXCLUDED:
            mask_paths = find_matching_files(layout.get_davis_mask_directory(stem), "*.png")[::2]
            split = "held" if stem in DAVIS16_HELD_OUT else "train"
            yield _LabelledVideo(
                split, name, source, iter_id_maps(mask_paths, stem in DAVIS16_ANIMATE or None)
            )


def _iter_scenery_videos(layout: DataLayout) -> Iterator[_LabelledVideo]:
    """Yield the videos that have no subject, with empty id maps. One in three is held out."""
    for index, source in enumerate(find_matching_files(layout.footage_root, "scenery/*.mp4")):
        with av.open(str(source)) as container:
            stream = container.streams.video[0]
            empty_id_map = AnnotatedIdMap(np.zeros((stream.height, stream.width), np.uint8), [])
        id_maps = [(frame_number, empty_id_map) for frame_number in SCENERY_FRAMES]
        yield _LabelledVideo(
            "scenery" if index % 3 else "held", f"scenery-{source.stem}", source, id_maps
        )


def _require_labels(path: Path) -> Path:
    """Return `path`, or raise UsageError if that raw label file does not exist."""
    if not path.exists():
        raise UsageError(
            f"{path} is missing. Run --step label-videos and --step label-stills first."
        )
    return path


def _create_symlink(link_path: Path, target_path: Path) -> None:
    link_path.parent.mkdir(parents=True, exist_ok=True)
    link_path.unlink(missing_ok=True)
    link_path.symlink_to(target_path)
