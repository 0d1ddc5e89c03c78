"""The input and output paths of pseudo-labelling."""

from dataclasses import dataclass
from pathlib import Path

from uvos_stream.errors import UsageError


@dataclass(frozen=True)
class DataLayout:
    data_root: Path
    """The base directory of a still image's `path` in the raw labels, unless that is absolute."""
    footage_root: Path
    """The base directory of a video's `path` in the raw labels."""

    @property
    def output_root(self) -> Path:
        return self.data_root / "taught"

    def get_still_labels_path(self, dataset: str) -> Path:
        return self.data_root / "labels" / f"{dataset}.jsonl"

    def get_video_labels_path(self, name: str) -> Path:
        return self.data_root / "labels" / "videos" / f"{name}.json"

    def get_duts_mask_path(self, name: str) -> Path:
        return self.data_root / "DUTS-TR" / "DUTS-TR-Mask" / f"{name}.png"

    def get_davis_mask_directory(self, name: str) -> Path:
        return self.data_root / "DAVIS" / "Annotations" / "480p" / name


def find_matching_files(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted paths in `directory` that match `pattern`. Raise UsageError if none do."""
    if not (paths := sorted(directory.glob(pattern))):
        raise UsageError(
            f"No file in {directory} matches {pattern}. See docs/training.md for the layout."
        )
    return paths
