"""Benchmark clips, their segmentation options and their ground truth."""

import zipfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from uvos_stream.errors import UsageError
from uvos_stream.labels.mask_file import VOID_ID


class GroundTruth:
    """A directory of id maps, on disk or in a zip file, that are named by frame number.

    If a file assigns roles to its objects, every object that is not a subject becomes background.
    """

    def __init__(self, directory, is_binary=False):
        self.directory = directory
        self.is_binary = is_binary

    @cached_property
    def paths(self):
        """The path of each id map, by frame number."""
        png_paths = (path for path in self.directory.iterdir() if path.suffix == ".png")
        return {int(path.stem): path for path in sorted(png_paths, key=lambda path: path.name)}

    def __getitem__(self, frame_index):
        with self.paths[frame_index].open("rb") as file, Image.open(file) as image:
            if self.is_binary:
                return (np.asarray(image.convert("L")) > 127).view(np.uint8)
            id_map = np.asarray(image)
            roles = image.info.get("roles")
        if roles is None:
            return id_map
        subject_ids = [
            object_id for object_id, role in enumerate(roles.split(","), 1) if role == "subject"
        ]
        return id_map * np.isin(np.arange(256), [*subject_ids, VOID_ID])[id_map]


@dataclass(frozen=True)
class CliOptions:
    """The settings from the command line, which are the defaults for every segmentation."""

    model: str | None
    preset: str | None
    assignments: list[str]

    def to_set_arguments(self):
        return [argument for assignment in self.assignments for argument in ("--set", assignment)]

    def to_arguments(self):
        options = {"--model": self.model, "--preset": self.preset}
        return [
            argument for option in options.items() if option[1] for argument in option
        ] + self.to_set_arguments()


@dataclass(frozen=True)
class SegmentationRequest:
    """The inputs of one segmentation. A field that is None takes its command-line value."""

    video: Path
    model: str | None = None
    preset: str | None = None
    fps: float | None = None
    is_live: bool = False
    find: str | None = None
    hints: Path | None = None


@dataclass(frozen=True)
class Clip:
    name: str
    request: SegmentationRequest
    ground_truth: GroundTruth | None = None
    is_in_training_set: bool = False

    def with_options(self, **options):
        """Return a copy with `options` set in its request and appended to its name."""
        suffixes = (
            key.removeprefix("is_") if value is True else f"{key}={value}"
            for key, value in options.items()
        )
        return replace(
            self, name=" ".join([self.name, *suffixes]), request=replace(self.request, **options)
        )

    def __str__(self):
        return f"{self.name + '*' * self.is_in_training_set:29} "


@dataclass(frozen=True)
class ClipCatalogue:
    """The directories from which benchmark clips are read, and to which synthetic ones go."""

    video_directory: Path
    label_directory: Path
    temporary_directory: Path

    def find_clips(self, pattern, dataset=None):
        """Return the clips that match `pattern`, with the ground truth of `dataset` if given."""
        videos = _find_paths(self.video_directory, pattern)
        return [
            self._create_clip(video, dataset and self.open_ground_truth(dataset, video.stem))
            for video in videos
        ]

    def open_ground_truth(self, dataset, name):
        """Return the ground truth of the clip `name` from the `truth.zip` of `dataset`."""
        directory = zipfile.Path(self.video_directory / dataset / "truth.zip", f"{name}/")
        return GroundTruth(directory, is_binary=dataset == "davis16")

    def find_pseudo_labelled_clips(self, pattern):
        """Return the clips that match `pattern`, with their pseudo-labels as ground truth."""
        clips = []
        for video in _find_paths(self.video_directory, pattern):
            directory = _find_paths(self.label_directory, f"*/{_get_label_name(video)}")[0]
            clips.append(self._create_clip(video, GroundTruth(directory)))
        return clips

    def find_held_out_clips(self, dataset):
        """Return the held-out clips of `dataset`, with their pseudo-labels as ground truth."""
        return [
            Clip(video.stem, SegmentationRequest(video), GroundTruth(video.with_suffix("")))
            for video in _find_paths(self.label_directory, f"held/{dataset}-*.mp4")
        ]

    def _create_clip(self, video, ground_truth):
        is_in_training_set = (self.label_directory / "train" / _get_label_name(video)).exists()
        return Clip(video.stem, SegmentationRequest(video), ground_truth, is_in_training_set)


def _get_label_name(video):
    return f"{video.parent.name.replace('train', 'davis16')}-{video.stem}"


def _find_paths(directory, pattern):
    if not (paths := sorted(directory.glob(pattern))):
        raise UsageError(f"No path in {directory} matches {pattern}.")
    return paths
