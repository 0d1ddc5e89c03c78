"""Conversion of sparse per-frame detections into one track of masks for each object."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from pseudo_labels.boxes import compute_box_area, compute_box_iou, compute_mask_box
from pseudo_labels.classes import UNTRACKED_CLASSES
from pseudo_labels.records import Record
from uvos_stream.structures import Mask, compute_iou

if TYPE_CHECKING:
    from pseudo_labels.models import SamSession

Track = dict[int, Mask]
"""(H, W) masks, keyed by index among the sampled frames."""
Detections = dict[int, list[Record]]
"""Detections, keyed by index among the sampled frames."""

MIN_MASK_AREA = 12
MAX_LOST_FRAMES = 8
DUPLICATE_IOU = 0.6


def iter_tracks(
    session: SamSession, detections: Detections, is_fixed_camera: bool
) -> Iterator[tuple[int, Record, Track]]:
    """Yield (seed frame index, seed detection, track) for each object, in `rank_seeds` order."""
    tracks: list[Track] = []
    for frame_index, detection in rank_seeds(detections, session.height * session.width):
        existing_masks = [track[frame_index] for track in tracks if frame_index in track]
        if any(
            compute_box_iou(compute_mask_box(existing_mask), detection["xyxy"]) > DUPLICATE_IOU
            for existing_mask in existing_masks
        ):
            continue
        mask = session.segment_box(frame_index, detection["xyxy"])
        if (
            mask.sum() < MIN_MASK_AREA
            or (mask & np.any(existing_masks, axis=0)).sum() > 0.5 * mask.sum()
        ):
            continue
        track = {frame_index: mask}
        for reverse in (False, True):
            track |= build_track(
                session.propagate_mask(frame_index, reverse=reverse), tracks, is_fixed_camera
            )
        tracks.append(track)
        yield frame_index, detection, track


def rank_seeds(detections: Detections, frame_area: int) -> list[tuple[int, Record]]:
    """Return the trackable `detections` with their frame indices, ranked by score and then area."""
    seeds = [
        (frame_index, detection)
        for frame_index, frame_detections in detections.items()
        for detection in frame_detections
        if detection["label"] not in UNTRACKED_CLASSES
        and compute_box_area(detection["xyxy"]) > 0.002 * frame_area
    ]
    return sorted(
        seeds, key=lambda seed: -(seed[1]["score"] ** 8) * compute_box_area(seed[1]["xyxy"]) ** 0.5
    )


def build_track(
    masks: Iterable[tuple[int, Mask]], existing_tracks: list[Track], is_fixed_camera: bool
) -> Track:
    """Return the `masks` that are large enough and do not duplicate one of `existing_tracks`.

    The track ends after more than `MAX_LOST_FRAMES` consecutive masks are rejected.
    """
    track: Track = {}
    lost_count = 0
    last_box = None
    for frame_index, mask in masks:
        is_duplicate = any(
            frame_index in existing_track
            and compute_iou(mask, existing_track[frame_index]) > DUPLICATE_IOU
            for existing_track in existing_tracks
        )
        # When an object leaves a fixed camera's view, SAM may switch to a similar object.
        is_id_switch = (
            is_fixed_camera
            and last_box is not None
            and compute_box_iou(compute_mask_box(mask), last_box) == 0
        )
        if mask.sum() >= MIN_MASK_AREA and not is_duplicate and not is_id_switch:
            track[frame_index] = mask
            lost_count = 0
            last_box = compute_mask_box(mask)
        elif (lost_count := lost_count + 1) > MAX_LOST_FRAMES:
            break
    return track


def count_confirmations(track: Track, detections: Detections) -> Record:
    """Return the number of frames in which `detections` confirm `track`, and the number checked.

    A low ratio indicates a false positive, or a track that has drifted.
    """
    confirmations = [
        any(
            compute_box_iou(compute_mask_box(track[frame_index]), detection["xyxy"]) > 0.5
            for detection in frame_detections
        )
        for frame_index, frame_detections in detections.items()
        if frame_index in track
    ]
    return {"confirmed": sum(confirmations), "checked": len(confirmations)}
