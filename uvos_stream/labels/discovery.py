"""Discovery of ground-truth masks under a directory, and pairing of each mask with its frame."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from uvos_stream.errors import UsageError
from uvos_stream.labels.coco import find_coco_files, read_coco
from uvos_stream.labels.sequence import LabelledSequence
from uvos_stream.parsing.text import decode_text, read_file
from uvos_stream.video.inputs import find_source
from uvos_stream.video.source import IMAGE_SUFFIXES, VIDEO_SUFFIXES

MASK_DIRECTORY_PATTERN = re.compile(
    r"mask|annot|label|truth|(?<![a-z])gt(?![a-z])|(?-i:GT)", re.IGNORECASE
)
STILLS_DIRECTORY_PATTERN = re.compile(r"image|img|photo|picture|still", re.IGNORECASE)
MAX_DEPTH = 3
MAX_SPLIT_BYTES = 64 * 2**20


@dataclass(slots=True)
class _DirectoryListing:
    path: Path
    subdirectories: dict[str, Path] = field(default_factory=dict)
    videos: dict[str, Path] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)


def find_labelled_sequences(root: str | Path, split: str | None = None) -> list[LabelledSequence]:
    """Return every labelled sequence under `root`. Raise `UsageError` if there is none.

    The supported layouts are:

    - DAVIS 2016 and 2017. `split` is the name of a list in `ImageSets/`.
    - `NAME.mp4` next to `NAME/00000.png`, or those masks alone.
    - A mask directory (`masks`, `Annotations`, `GT`...) next to one of stills, frames or videos.
    - `X.jpg` next to `X.png`.
    - COCO JSON, which is rasterised to PNGs in the cache directory. `split` is a prefix of the
      file's name after `instances_`, or of its directory's name.
    """
    root = Path(root).absolute()
    sequences = list(_search_directory(_list_directory(root), depth=0))
    coco_files = find_coco_files(root, MAX_DEPTH, split)
    if split and coco_files and not (root / "ImageSets").is_dir():
        sequences = [sequence for path in coco_files for sequence in read_coco(path)]
    elif split:
        if (names := read_split_names(root, split)) is None:
            raise UsageError(f"{root} has no split {split}: there is no {split}.txt in ImageSets/.")
        if missing_names := names - {sequence.name for sequence in sequences}:
            raise UsageError(
                f"{root} has no masks for these sequences of the split {split}: "
                f"{sorted(missing_names)}."
            )
        sequences = [sequence for sequence in sequences if sequence.name in names]
    else:
        sequences = _merge_sequences(
            sequences, [sequence for path in coco_files for sequence in read_coco(path)]
        )
    if not sequences:
        raise UsageError(
            f"{root} contains no masks. Store them as NAME/00000.png, or as COCO JSON with "
            "segmentations."
        )
    return sequences


def _merge_sequences(
    png_sequences: list[LabelledSequence], coco_sequences: list[LabelledSequence]
) -> list[LabelledSequence]:
    """Concatenate the two lists. If both label an image, `png_sequences` takes precedence.

    A PNG sequence is dropped if its masks are in fact numbered images that a COCO file labels.
    """
    coco_frames = {frame for sequence in coco_sequences for frame in sequence.frames}
    png_sequences = [
        sequence for sequence in png_sequences if coco_frames.isdisjoint(sequence.masks.values())
    ]
    labelled_frames = {frame for sequence in png_sequences for frame in sequence.frames}
    return png_sequences + [
        sequence for sequence in coco_sequences if labelled_frames.isdisjoint(sequence.frames)
    ]


def _list_directory(path: Path) -> _DirectoryListing:
    listing = _DirectoryListing(path)
    try:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"Cannot read the directory {path}: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        child_path = path / entry.name
        if entry.is_dir():
            listing.subdirectories[entry.name] = child_path
        elif child_path.suffix.lower() in VIDEO_SUFFIXES:
            listing.videos[child_path.stem] = child_path
        elif child_path.suffix.lower() in IMAGE_SUFFIXES:
            listing.images.append(child_path)
    return listing


def _search_directory(listing: _DirectoryListing, depth: int) -> Iterator[LabelledSequence]:
    annotation_directories = [
        path for name, path in listing.subdirectories.items() if name.startswith("Annotations")
    ]
    if "JPEGImages" in listing.subdirectories and annotation_directories:
        yield from _pair_directories(
            _list_directory(listing.subdirectories["JPEGImages"]),
            _list_directory(annotation_directories[0]),
        )
        return

    png_paths = [path for path in listing.images if path.suffix.lower() == ".png"]
    non_png_paths = [path for path in listing.images if path.suffix.lower() != ".png"]
    if {path.stem for path in png_paths} & {path.stem for path in non_png_paths}:
        if depth == 0 or STILLS_DIRECTORY_PATTERN.search(listing.path.name):
            yield from _pair_with_stills(non_png_paths, png_paths)
        else:
            yield from _pair_with_frames(listing.path.name, listing.path, non_png_paths, png_paths)
    elif any(_parse_frame_index(path) is not None for path in png_paths) and not listing.videos:
        yield _pair_with_video(listing.path.name, None, png_paths)
    if depth == MAX_DEPTH:
        return

    unpaired_listings = {
        name: _list_directory(path) for name, path in listing.subdirectories.items()
    }
    for name in listing.videos:
        if name in unpaired_listings and (mask_paths := unpaired_listings.pop(name).images):
            yield _pair_with_video(name, listing.videos[name], mask_paths)
    for name in [name for name in unpaired_listings if MASK_DIRECTORY_PATTERN.search(name)]:
        candidates = [
            candidate
            for candidate_name, candidate in unpaired_listings.items()
            if not MASK_DIRECTORY_PATTERN.search(candidate_name)
        ]
        if source_listing := _find_source_listing(unpaired_listings[name], [*candidates, listing]):
            yield from _pair_directories(source_listing, unpaired_listings.pop(name))
            unpaired_listings.pop(source_listing.path.name, None)
    for child_listing in unpaired_listings.values():
        yield from _search_directory(child_listing, depth + 1)


def _find_source_listing(
    mask_listing: _DirectoryListing, candidates: list[_DirectoryListing]
) -> _DirectoryListing | None:
    """Return the one of `candidates` that `mask_listing` labels, or None if there is none.

    Candidates must share an entry name with `mask_listing`. They are ranked by whether their own
    name is a prefix of the mask directory's, and then by the number of shared entry names.
    """

    def get_entry_names(listing: _DirectoryListing) -> set[str | int]:
        return {*listing.subdirectories, *listing.videos, *map(_get_match_key, listing.images)}

    mask_names = get_entry_names(mask_listing)
    scores = [
        (mask_listing.path.name.startswith(candidate.path.name), shared_count, -index)
        for index, candidate in enumerate(candidates)
        if (shared_count := len(mask_names & get_entry_names(candidate)))
    ]
    if not scores:
        return None
    is_name_prefix, _, negated_index = max(scores)
    best_listing = candidates[-negated_index]
    # `mask_listing` may be a sequence such as `masked-dancer`, whose siblings also contain masks.
    has_only_pngs = all(path.suffix.lower() == ".png" for path in best_listing.images)
    has_source_name = (
        is_name_prefix
        or STILLS_DIRECTORY_PATTERN.search(best_listing.path.name)
        or "frame" in best_listing.path.name.lower()
    )
    return None if mask_listing.images and has_only_pngs and not has_source_name else best_listing


def _pair_directories(
    source_listing: _DirectoryListing, mask_listing: _DirectoryListing
) -> Iterator[LabelledSequence]:
    name = source_listing.path.name
    if mask_listing.images and STILLS_DIRECTORY_PATTERN.search(name):
        yield from _pair_with_stills(source_listing.images, mask_listing.images)
    elif mask_listing.images:
        name = source_listing.path.parent.name if name.lower() == "frames" else name
        yield from _pair_with_frames(
            name, source_listing.path, source_listing.images, mask_listing.images
        )
    if "480p" in mask_listing.subdirectories and "480p" in source_listing.subdirectories:
        yield from _pair_directories(
            _list_directory(source_listing.subdirectories["480p"]),
            _list_directory(mask_listing.subdirectories["480p"]),
        )
        return
    for name, path in mask_listing.subdirectories.items():
        child_listing = _list_directory(path)
        if name in source_listing.subdirectories:
            frame_listing = _list_directory(source_listing.subdirectories[name])
            if child_listing.images:
                yield from _pair_with_frames(
                    name, frame_listing.path, frame_listing.images, child_listing.images
                )
            else:
                yield from _pair_directories(frame_listing, child_listing)
        elif child_listing.images:
            yield _pair_with_video(name, source_listing.videos.get(name), child_listing.images)


def _pair_with_stills(
    image_paths: list[Path], mask_paths: list[Path]
) -> Iterator[LabelledSequence]:
    images_by_stem = {path.stem: path for path in image_paths}
    for mask_path in mask_paths:
        if image_path := images_by_stem.get(mask_path.stem):
            yield LabelledSequence(mask_path.stem, image_path, {0: mask_path}, (image_path,))
        else:
            yield LabelledSequence(mask_path.stem, None, {}, unmatched_masks=(mask_path,))


def _pair_with_frames(
    name: str, directory: Path, image_paths: list[Path], mask_paths: list[Path]
) -> Iterator[LabelledSequence]:
    """Match `mask_paths` to the frames in `directory` by stem, whatever the first frame number."""
    source = find_source(directory)
    if not source.is_frame_directory:  # The images are not numbered.
        yield from _pair_with_stills(image_paths, mask_paths)
        return
    frames = tuple(Path(file.uri) for file in source.files)
    frame_indices = {_get_match_key(path): index for index, path in enumerate(frames)}
    masks_by_index = {
        frame_indices[_get_match_key(path)]: path
        for path in mask_paths
        if _get_match_key(path) in frame_indices
    }
    unmatched_masks = tuple(
        path for path in mask_paths if _get_match_key(path) not in frame_indices
    )
    yield LabelledSequence(
        name, directory, dict(sorted(masks_by_index.items())), frames, unmatched_masks
    )


def _pair_with_video(
    name: str, video_path: Path | None, mask_paths: list[Path]
) -> LabelledSequence:
    masks_by_index = {
        index: path for path in mask_paths if (index := _parse_frame_index(path)) is not None
    }
    unmatched_masks = tuple(sorted(set(mask_paths) - set(masks_by_index.values())))
    return LabelledSequence(
        name, video_path, dict(sorted(masks_by_index.items())), unmatched_masks=unmatched_masks
    )


def _parse_frame_index(path: Path) -> int | None:
    return int(path.stem) if path.stem.isdecimal() else None


def _get_match_key(path: Path) -> str | int:
    return int(path.stem) if path.stem.isdecimal() else path.stem


def read_split_names(root: Path, split: str) -> set[str] | None:
    """Return the sequence names in the DAVIS list `split`, or None if `root` has no such list."""
    for edition in ("480p", "2017", "2016", ""):
        if (split_path := root / "ImageSets" / edition / f"{split}.txt").is_file():
            text = decode_text(read_file(str(split_path), MAX_SPLIT_BYTES), str(split_path))
            lines = (line.strip().rstrip("/") for line in text.splitlines())
            # DAVIS 2016 lists the path of every frame, and DAVIS 2017 the name of every sequence.
            return {
                PureWindowsPath(line).parent.name or line
                for line in lines
                if line and not line.startswith("# ")
            }
    return None
