"""The common representation of all label layouts."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class LabelledSequence:
    """A video, frame directory or still image, with ground-truth masks for some of its frames."""

    name: str
    source: Path | None
    """The video file, frame directory or still image. None if only masks were found."""
    masks: dict[int, Path]
    """The mask files by frame index, in ascending order."""
    frames: tuple[Path, ...] = ()
    """The image file of each frame. Empty for a video file."""
    unmatched_masks: tuple[Path, ...] = ()
    """Masks that match no frame. For a video file, also check `masks` against its frame count."""

    @property
    def is_still(self) -> bool:
        return self.frames == (self.source,)
