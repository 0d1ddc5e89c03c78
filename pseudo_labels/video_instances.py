"""The instances of a video's labelled frames."""

from collections.abc import Iterator

import numpy as np

from pseudo_labels.choices import TrackGroups
from pseudo_labels.classes import ANIMATE_CLASSES, VEHICLE_CLASSES, get_background_role
from pseudo_labels.id_map import AnnotatedIdMap, Instance, fill_nearest_id, rasterise_instances
from pseudo_labels.records import Record, decode_mask
from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.structures import Mask


def iter_video_id_maps(
    video_record: Record, subjects: TrackGroups, *, include_background: bool
) -> Iterator[tuple[int, AnnotatedIdMap]]:
    """Yield the number and the id map of each frame of `video_record`.

    `subjects` get the lowest ids. If `include_background` is True, the other confirmed tracks of
    people and vehicles get the following ids.
    """
    tracks = video_record["tracks"]
    shape = (video_record["height"], video_record["width"])
    groups_with_roles = [([tracks[index] for index in group], "subject") for group in subjects]
    subject_indices = {index for group in subjects for index in group}
    for track_index, track in enumerate(tracks):
        is_reliable = (
            track["label"] in {"person", *VEHICLE_CLASSES}
            and 2 * track["confirmed"] >= track["checked"]
        )
        if include_background and is_reliable and track_index not in subject_indices:
            groups_with_roles.append(([track], get_background_role(track["label"])))
    for frame_number in video_record["frames"]:
        instances = [
            Instance(
                _merge_track_masks(group, frame_number, video_record),
                role,
                group[0]["label"] in ANIMATE_CLASSES,
            )
            for group, role in groups_with_roles
        ]
        yield frame_number, AnnotatedIdMap(rasterise_instances(instances, shape), instances)


def fit_to_ground_truth(id_map: AnnotatedIdMap, ground_truth: Mask) -> AnnotatedIdMap:
    """Return `id_map` with its subjects reshaped to cover `ground_truth` (H, W) exactly.

    If no subject overlaps `ground_truth`, that region is set to `VOID_ID`.
    """
    ids = id_map.ids
    subject_count = sum(instance.role == "subject" for instance in id_map.instances)
    subject_ids = ids * (ids <= subject_count) * ground_truth
    filled_ids = fill_nearest_id(subject_ids, ground_truth) if subject_ids.any() else VOID_ID
    ids = np.where(ground_truth, filled_ids, ids * (ids > subject_count)).astype(np.uint8)
    return AnnotatedIdMap(ids, id_map.instances, subject_count)


def _merge_track_masks(tracks: list[Record], frame_number: int, video_record: Record) -> Mask:
    """Return the (H, W) union of the masks of `tracks` at `frame_number`."""
    mask = np.zeros((video_record["height"], video_record["width"]), bool)
    for track in tracks:
        if rle := track["rle"].get(str(frame_number)):
            mask |= decode_mask(rle, video_record)
    return mask
