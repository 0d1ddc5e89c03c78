"""Detection of the labelled sequences that a data set holds out of its training split."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from uvos_stream.labels.coco import find_coco_files, read_coco
from uvos_stream.labels.discovery import MAX_DEPTH, read_split_names
from uvos_stream.labels.sequence import LabelledSequence

_TRAIN_PATTERN = re.compile(r"(instances_)?train(ing)?[\d_-]*", re.IGNORECASE)
_HELD_OUT_PATTERN = re.compile(
    r"(instances_)?(val|valid|validation|test|testing)[\d_-]*", re.IGNORECASE
)


def compute_train_membership(root: Path, sequences: Iterable[LabelledSequence]) -> list[bool]:
    """Return one flag per sequence: False if a training split under `root` excludes it.

    A split is a list in DAVIS's `ImageSets/`, a directory such as `val2017` next to `train2017`,
    or a file such as `instances_val.json` next to `instances_train.json`.
    """
    root = root.absolute()

    @cache
    def read_train_names(directory: Path) -> set[str] | None:
        return read_split_names(directory, "train")

    @cache
    def is_held_out(path: Path) -> bool:
        sibling_stems = (
            sibling.stem for sibling in path.parent.iterdir() if sibling.is_dir() == path.is_dir()
        )
        return bool(_HELD_OUT_PATTERN.fullmatch(path.stem)) and any(
            map(_TRAIN_PATTERN.fullmatch, sibling_stems)
        )

    held_out_files = filter(is_held_out, find_coco_files(root, MAX_DEPTH))
    held_out_frames = {
        frame
        for path in held_out_files
        for sequence in read_coco(path)
        for frame in sequence.frames
    }

    def is_in_train_split(sequence: LabelledSequence) -> bool:
        ancestors = sequence.source.parents if sequence.source else ()
        directories = [directory for directory in ancestors if directory.is_relative_to(root)]
        return (
            held_out_frames.isdisjoint(sequence.frames)
            and not any(is_held_out(directory) for directory in directories if directory != root)
            and all(sequence.name in names for names in map(read_train_names, directories) if names)
        )

    return list(map(is_in_train_split, sequences))
