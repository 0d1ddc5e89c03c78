"""Discovery and validation of labelled sequences, and their split into training and validation."""

import hashlib
import logging
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from uvos_stream.errors import InputError, UsageError
from uvos_stream.labels.discovery import LabelledSequence, find_labelled_sequences
from uvos_stream.labels.mask_file import read_ids
from uvos_stream.labels.splits import compute_train_membership
from uvos_stream.settings import DecodeSettings
from uvos_stream.structures import Size, resize_image
from uvos_stream.train.labelled_image import CvImage, LabelledImage, read_instance_info
from uvos_stream.train.recipe import DataSettings, DataSource
from uvos_stream.video.alpha import composite_over_black

log = logging.getLogger(__name__)

NEIGHBOUR_GAPS = (1, 2, 3, 6, 15)
"""The possible distances, in frames, from a frame to the neighbours that give its motion cue."""


@dataclass(frozen=True)
class TrainSequence:
    """A still image or a video, as the paths of its image and mask files by frame number."""

    name: str
    source: Path
    frames: dict[int, Path]
    masks: dict[int, Path]
    is_still: bool
    size: Size
    """The (W, H) used for training, which is the size that the decoder would output."""

    @property
    def labelled_frames(self) -> list[int]:
        return list(self.masks)

    def read_pixels(self, frame_number: int) -> CvImage:
        """Return frame `frame_number` as RGB (H, W, 3), composited over black if it has alpha."""
        path = self.frames[frame_number]
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
        if pixels is None:
            raise InputError(f"Cannot read the frame {path}.")
        with Image.open(path) as image:
            if image.has_transparency_data:
                alpha = ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")
                pixels = composite_over_black(np.asarray(pixels, np.uint8), np.asarray(alpha))
        return resize_image(pixels, self.size)

    def read_labelled_image(self, frame_number: int) -> LabelledImage:
        path = self.masks[frame_number]
        instance_ids = cv2.resize(read_ids(path), self.size, interpolation=cv2.INTER_NEAREST_EXACT)
        return LabelledImage(
            self.read_pixels(frame_number),
            np.asarray(instance_ids, np.uint8),
            read_instance_info(path),
        )


@dataclass(frozen=True)
class DataSplits:
    """The training and validation sequences, and the `load_splits` arguments that produced them."""

    train: list[TrainSequence]
    val: list[TrainSequence]
    digest: str
    """A hash of the dataset's files."""
    data_settings: DataSettings
    """The recipe's data settings, with `root` made absolute."""
    use_all_splits: bool

    def materialise_locally(self) -> DataSplits:
        """Return equivalent splits whose files exist on this node.

        The frames of video files and the masks of COCO files are stored in the cache directory,
        which a worker may not share with the driver.
        """
        sequences = (*self.train, *self.val)
        paths = {
            path
            for sequence in sequences
            for path in (*sequence.frames.values(), *sequence.masks.values())
        }
        if all(map(Path.exists, paths)):
            return self
        local_splits = load_splits(self.data_settings, self.use_all_splits)
        if local_splits.digest != self.digest:
            raise UsageError(
                f"The data under {self.data_settings.root} differs between a worker and the driver."
            )
        return local_splits


def load_splits(data_settings: DataSettings, use_all_splits: bool = False) -> DataSplits:
    """Find and validate every mask in `data_settings`, and return the train and validation splits.

    A dataset with no `split` contributes only its train split, if it defines one, unless
    `use_all_splits` is True. Raise a single UsageError that lists every invalid mask.
    """
    data_settings = data_settings.model_copy(
        update={"root": str(Path(data_settings.root).absolute())}
    )
    datasets = [
        (_find_sequences(data_settings, source, use_all_splits), source)
        for source in data_settings.sets
    ]
    labelled_sequences = [sequence for sequences, _ in datasets for sequence in sequences]
    repeat_counts = [source.repeat for sequences, source in datasets for _ in sequences]
    with ThreadPoolExecutor() as pool:
        pending_results = pool.map(_validate_sequence, labelled_sequences)
        results = list(
            tqdm(
                pending_results,
                "Checking the masks",
                len(labelled_sequences),
                leave=False,
                disable=None,
            )
        )
    errors = [error for _, sequence_errors in results for error in sequence_errors]
    sequence_names = {sequence.name for sequence in labelled_sequences}
    errors += [
        f"data.held_videos: no video is named {name}"
        for name in data_settings.held_videos
        if name not in sequence_names
    ]
    if errors:
        raise UsageError(
            "\n  ".join([f"The data under {data_settings.root} cannot be used:", *errors])
        )
    train_sequences = []
    val_sequences = []
    for (sequence, _), repeat_count in zip(results, repeat_counts, strict=True):
        if sequence:
            masks = list(sequence.masks.items())
            train_count = len(sequence.masks) - _count_held_out_masks(sequence, data_settings)
            train_sequences += [replace(sequence, masks=dict(masks[:train_count]))] * (
                repeat_count if train_count else 0
            )
            val_sequences += (
                [replace(sequence, masks=dict(masks[train_count:]))] if masks[train_count:] else []
            )
    if not train_sequences:
        raise UsageError(
            "The training split is empty because all the data is held out. "
            "Reduce data.held_videos or data.held_stills."
        )
    return DataSplits(
        train_sequences,
        val_sequences,
        _compute_digest(labelled_sequences),
        data_settings,
        use_all_splits,
    )


def _find_sequences(
    data_settings: DataSettings, source: DataSource, use_all_splits: bool
) -> list[LabelledSequence]:
    root = Path(data_settings.root) / source.path
    sequences = find_labelled_sequences(root, source.split)
    if source.split or use_all_splits:
        return sequences
    selected_sequences = [
        sequence
        for sequence, is_in_train_split in zip(
            sequences, compute_train_membership(root, sequences), strict=True
        )
        if is_in_train_split or sequence.name in data_settings.held_videos
    ]
    if len(selected_sequences) < len(sequences):
        log.warning(
            "Using the train split of %s: %d of its %d videos and still images. Set `split` in "
            "data.sets to use a different split.",
            root,
            len(selected_sequences),
            len(sequences),
        )
    return selected_sequences


def _count_held_out_masks(sequence: TrainSequence, data_settings: DataSettings) -> int:
    """Return the number of masks at the end of `sequence` that are held out for validation."""
    if sequence.is_still:
        return zlib.crc32(sequence.name.encode()) < data_settings.held_stills * 2**32
    if sequence.name in data_settings.held_videos:
        return len(sequence.masks)
    return min(round(data_settings.held_frames * len(sequence.masks)), len(sequence.masks) - 1)


def _validate_sequence(sequence: LabelledSequence) -> tuple[TrainSequence | None, list[str]]:
    """Return `sequence` as a `TrainSequence`, or None if it is unusable, and its error messages."""
    errors = [f"{path} has no frame" for path in sequence.unmatched_masks]
    if not sequence.source or not sequence.masks:
        return None, errors + [f"{path} has no frame" for path in sequence.masks.values()]
    try:
        frame_paths, frame_shapes = _resolve_frames(sequence)
    except InputError as error:
        return None, [*errors, str(error)]
    errors += _iter_mask_errors(sequence, frame_shapes)
    if errors:
        return None, errors
    height, width = _read_image_shape(frame_paths[next(iter(sequence.masks))])
    scale = min(1, DecodeSettings().side / min(height, width))
    size = (round(width * scale), round(height * scale))
    return TrainSequence(
        sequence.name, sequence.source, frame_paths, sequence.masks, sequence.is_still, size
    ), []


def _resolve_frames(
    sequence: LabelledSequence,
) -> tuple[dict[int, Path], dict[int, tuple[int, int]]]:
    """Return the image paths of the frames of `sequence` that training reads, by frame number.

    Also return the original (height, width) of at least each labelled frame.
    """
    if sequence.frames:
        shapes = {number: _read_image_shape(sequence.frames[number]) for number in sequence.masks}
        return dict(enumerate(sequence.frames)), shapes
    from uvos_stream.train.frame_cache import extract_frames  # Only video files need PyAV.

    assert sequence.source
    frame_numbers = {
        number + sign * gap
        for number in sequence.masks
        for gap in NEIGHBOUR_GAPS
        for sign in (-1, 0, 1)
    }
    return extract_frames(sequence.source, frame_numbers)


def _iter_mask_errors(
    sequence: LabelledSequence, frame_shapes: dict[int, tuple[int, int]]
) -> Iterator[str]:
    for frame_number, path in sequence.masks.items():
        try:
            height, width = read_ids(path).shape
            read_instance_info(path)
        except InputError as error:
            yield str(error)
            continue
        if frame_number not in frame_shapes:
            yield f"{path} has no frame: {sequence.source} ends before it"
        elif (height, width) != frame_shapes[frame_number]:
            frame_height, frame_width = frame_shapes[frame_number]
            yield f"{path} is {width}x{height}, but its frame is {frame_width}x{frame_height}"


def _read_image_shape(path: Path) -> tuple[int, int]:
    """Return the (height, width) of the image at `path`, after its EXIF orientation is applied."""
    try:
        with Image.open(path) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return image.height, image.width
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the frame {path}: {error}") from error


def _compute_digest(sequences: list[LabelledSequence]) -> str:
    """Return a SHA-256 digest of the file names, file sizes and mask bytes of `sequences`.

    Directories and timestamps are excluded, so a copy of the dataset has the same digest.
    """
    digest = hashlib.sha256()
    for sequence in sequences:
        for path in sequence.frames or filter(None, [sequence.source]):
            digest.update(repr((sequence.name, path.name, path.stat().st_size)).encode())
        for frame_number, path in sequence.masks.items():
            digest.update(b"%d" % frame_number + path.read_bytes())
    return digest.hexdigest()
