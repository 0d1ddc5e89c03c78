"""Reading of COCO JSON instance labels, and grouping of their images into videos and stills."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uvos_stream.errors import InputError
from uvos_stream.labels.coco_mask import CocoRecord, is_crowd, write_mask
from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.labels.sequence import LabelledSequence
from uvos_stream.parsing.json_text import parse_json
from uvos_stream.storage.cache import get_cache_directory

COCO_FILE_PATTERN = re.compile(r"(instances.*|labels|annotations|.*\.coco)\.json")
MAX_FRAME_INDEX = 10_000_000
MASK_VERSION = 2
"""Increment this when rasterisation changes, to invalidate the cached masks."""


@dataclass(frozen=True)
class _AnnotatedImage:
    record: CocoRecord
    annotations: list[CocoRecord]
    image_path: Path
    mask_path: Path

    @property
    def track_ids(self) -> list[Any]:
        """The track id of each non-crowd annotation, or None for one that has no track."""
        return [
            _get_track_id(annotation) for annotation in self.annotations if not is_crowd(annotation)
        ]


def find_coco_files(root: Path, depth: int, split: str | None = None) -> list[Path]:
    """Return the files up to `depth` levels below `root` whose names match `COCO_FILE_PATTERN`.

    If `split` is set, it must be a prefix of the file's subset name or of one of its directories.
    """
    paths = [
        path
        for level in range(depth + 1)
        for path in sorted(root.glob("*/" * level + "*.json"))
        if COCO_FILE_PATTERN.fullmatch(path.name)
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    ]
    if split:
        names = {
            path: [*path.relative_to(root).parts[:-1], _get_subset_name(path)] for path in paths
        }
        return [path for path in paths if any(name.startswith(split) for name in names[path])]
    # COCO's annotation archive covers every subset, including those whose images are absent.
    paths_with_images = {
        path for path in paths if any(map(Path.is_dir, _get_subset_directories(path)))
    }
    directories = {path.parent for path in paths_with_images}
    return [path for path in paths if path in paths_with_images or path.parent not in directories]


def read_coco(path: Path) -> list[LabelledSequence]:
    """Return the still images and videos that the JSON file at `path` labels.

    The list is empty if the file is not in COCO format or has only bounding boxes.
    """
    try:
        data = path.read_bytes()
        document = parse_json(data)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the labels {path}: {error}") from error
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return []
    cache_directory = (
        get_cache_directory() / "coco" / f"{MASK_VERSION}-{hashlib.sha256(data).hexdigest()[:16]}"
    )
    try:
        if not any(annotation.get("segmentation") for annotation in document["annotations"]):
            return []
        return list(_iter_sequences(path, document, _parse_images(path, document, cache_directory)))
    except KeyError as error:
        raise InputError(f"{path} is not valid COCO: an entry has no {error}.") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not valid COCO: {error}") from error


def _get_subset_name(path: Path) -> str:
    return path.stem.removeprefix("instances_")


def _get_subset_directories(path: Path) -> list[Path]:
    root = path.parent.parent
    has_subset_name = path.stem.startswith("instances_")
    return (
        [root / _get_subset_name(path), root / "images" / _get_subset_name(path)]
        if has_subset_name
        else []
    )


def _parse_images(path: Path, document: CocoRecord, cache_directory: Path) -> list[_AnnotatedImage]:
    annotations: dict[Any, list[CocoRecord]] = {record["id"]: [] for record in document["images"]}
    if len(annotations) < len(document["images"]):
        raise ValueError("two images have the same id.")
    for annotation in document["annotations"]:
        if annotation["image_id"] not in annotations:
            raise ValueError(
                f"an annotation has image_id {annotation['image_id']}, which is not in `images`."
            )
        annotations[annotation["image_id"]].append(annotation)
    image_paths = find_image_paths(path, document["images"])
    return [
        _AnnotatedImage(
            record,
            annotations[record["id"]],
            image_path,
            cache_directory / f"{index}-{image_path.stem}.png",
        )
        for index, (record, image_path) in enumerate(
            zip(document["images"], image_paths, strict=True)
        )
    ]


def find_image_paths(path: Path, image_records: list[CocoRecord]) -> list[Path]:
    """Return the file path of each of `image_records`, which come from the COCO file at `path`.

    COCO does not specify the image directory, so the conventional locations are searched.
    """
    names = [record["file_name"].replace("\\", "/") for record in image_records]
    roots = path.parent, path.parent.parent
    candidates = _get_subset_directories(path) + [
        root / name for root in roots for name in ("", "data", "images")
    ]
    directory = max(
        candidates, key=lambda candidate: sum((candidate / name).is_file() for name in names[:50])
    )
    image_paths = [directory / name for name in names]
    if missing_paths := [image_path for image_path in image_paths if not image_path.is_file()]:
        raise InputError(
            f"{len(missing_paths)} of the {len(image_paths)} images in {path} are missing, such as "
            f"{missing_paths[0]}. Add them to that directory, or remove them from the file."
        )
    return image_paths


def _iter_sequences(
    path: Path, document: CocoRecord, images: list[_AnnotatedImage]
) -> Iterator[LabelledSequence]:
    has_tracks = any(track_id is not None for image in images for track_id in image.track_ids)
    video_names = {
        record["id"]: record.get("name") or record.get("file_name")
        for record in document.get("videos", [])
    }
    images_by_video: dict[str | None, list[_AnnotatedImage]] = defaultdict(list)
    for image in images:
        video = image.record.get("video", image.record.get("video_id"))
        if video is None and has_tracks:  # CVAT has no video field, and uses a directory per video.
            video = image.image_path.parent
        images_by_video[None if video is None else str(video_names.get(video) or video)].append(
            image
        )
    stem_counts = Counter(Path(video).stem for video in images_by_video if video)
    for video, frames in images_by_video.items():
        # Without track ids, multiple objects cannot be associated across frames.
        if not video or any(image.track_ids.count(None) > 1 for image in frames):
            yield from (_build_still_sequence(path, image) for image in frames)
        else:
            stem = Path(video).stem
            yield _build_video_sequence(path, stem if stem_counts[stem] == 1 else video, frames)


def _build_still_sequence(path: Path, image: _AnnotatedImage) -> LabelledSequence:
    _write_cached_mask(path, image, list(range(1, len(image.track_ids) + 1)))
    return LabelledSequence(
        image.image_path.stem, image.image_path, {0: image.mask_path}, (image.image_path,)
    )


def _build_video_sequence(path: Path, name: str, images: list[_AnnotatedImage]) -> LabelledSequence:
    images = sorted(images, key=_get_frame_sort_key)
    track_ids = dict.fromkeys(track_id for image in images for track_id in image.track_ids)
    can_keep_ids = all(
        isinstance(track_id, int) and 0 < track_id < VOID_ID for track_id in track_ids
    )
    object_ids = {
        track_id: track_id if can_keep_ids else sequential_id
        for sequential_id, track_id in enumerate(track_ids, 1)
    }
    frames: list[Path] = []
    masks = {}
    for image in images:
        _write_cached_mask(path, image, [object_ids[track_id] for track_id in image.track_ids])
        # `uvos export` may skip frames but keeps their indices. The next image fills each gap.
        frame_index = _get_frame_index(image, "frame") if "frame" in image.record else len(frames)
        if frame_index > MAX_FRAME_INDEX:
            raise ValueError(f"a frame index of {name} is over the limit of {MAX_FRAME_INDEX:,}.")
        if frame_index < len(frames):
            raise ValueError(f"frame {frame_index} of {name} is out of order.")
        frames += [image.image_path] * (frame_index + 1 - len(frames))
        masks[frame_index] = image.mask_path
    return LabelledSequence(name, frames[0].parent, masks, tuple(frames))


def _get_frame_sort_key(image: _AnnotatedImage) -> list[int]:
    for key in ("frame", "frame_id", "frame_index"):
        if key in image.record:
            return [_get_frame_index(image, key)]
    return [int(digits) for digits in re.findall(r"\d+", image.image_path.stem)]


def _get_frame_index(image: _AnnotatedImage, key: str) -> Any:
    """Return the field `key` of `image`. A digit string becomes an int, to sort numerically."""
    index = image.record[key]
    return int(index) if isinstance(index, str) and index.isdecimal() else index


def _get_track_id(annotation: CocoRecord) -> Any:
    attributes = annotation.get("attributes")
    cvat_track_id = attributes.get("track_id") if isinstance(attributes, dict) else None
    return annotation.get("track_id", cvat_track_id)


def _write_cached_mask(path: Path, image: _AnnotatedImage, object_ids: list[int]) -> None:
    try:
        write_mask(image.mask_path, image.image_path, image.record, image.annotations, object_ids)
    except ValueError as error:
        raise InputError(f"{path} has invalid labels for {image.image_path}: {error}") from error
