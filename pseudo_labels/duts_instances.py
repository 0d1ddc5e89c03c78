"""The instances of a DUTS image: its ground-truth mask, partitioned by the pseudo-labels."""

import cv2
import numpy as np

from pseudo_labels.classes import (
    ACCESSORY_CLASSES,
    ANIMATE_CLASSES,
    SCENERY_CLASSES,
    VEHICLE_CLASSES,
    get_background_role,
)
from pseudo_labels.id_map import AnnotatedIdMap, Instance, fill_nearest_id, rasterise_instances
from pseudo_labels.records import Record, decode_mask
from uvos_stream.structures import Mask

SegmentedDetections = list[tuple[Record, Mask]]
MIN_COMPONENT_FRACTION = 0.15
"""The minimum fraction of the ground-truth mask for an undetected component to be an instance."""
RELIABLE_CLASSES = (ANIMATE_CLASSES | VEHICLE_CLASSES) - {"bird"}
"""The classes that the detector rarely assigns to a part of another object."""


def build_duts_id_map(record: Record, ground_truth: Mask) -> AnnotatedIdMap:
    """Return an id map whose first instances partition `ground_truth` (H, W) exactly.

    The remaining instances are the detections of `record` that lie outside it.
    """
    background: list[Instance] = []
    if record["alone"]:
        foreground = [
            _create_foreground_instance(ground_truth, detection["label"])
            for detection in record["things"][:1]
        ]
    else:
        detections = [
            (detection, decode_mask(detection["rle"], record))
            for detection in record["things"]
            if detection["label"] not in ACCESSORY_CLASSES
        ]
        foreground = _split_ground_truth(ground_truth, detections)
        background = _find_background_instances(ground_truth, detections)
    foreground = foreground or [
        _create_foreground_instance(mask)
        for mask in _find_components(ground_truth, MIN_COMPONENT_FRACTION * ground_truth.sum())
    ]
    foreground = foreground or [_create_foreground_instance(ground_truth)]
    ids = fill_nearest_id(rasterise_instances(foreground, ground_truth.shape), ground_truth)
    background_ids = rasterise_instances(background, ground_truth.shape)
    ids = np.where(background_ids > 0, background_ids + len(foreground), ids).astype(np.uint8)
    return AnnotatedIdMap(ids, foreground + background, len(foreground))


def _split_ground_truth(ground_truth: Mask, detections: SegmentedDetections) -> list[Instance]:
    """Return the instances in `ground_truth` (H, W), or none if `detections` are unreliable."""
    total_area = ground_truth.sum()
    labelled_instances: list[tuple[Instance, str]] = []
    for detection, detection_mask in detections:
        mask = detection_mask & ground_truth
        label = detection["label"]
        is_inside = detection["in_truth"] > 0.5 and mask.sum() > 0.02 * total_area
        if is_inside and not any(
            _is_duplicate(mask, label, *labelled_instance)
            for labelled_instance in labelled_instances
        ):
            labelled_instances.append((_create_foreground_instance(mask, label), label))
    instances = [instance for instance, _ in labelled_instances]
    labels = {label for _, label in labelled_instances}
    residual_mask = ground_truth & (rasterise_instances(instances, ground_truth.shape) == 0)
    if residual_mask.sum() > 0.25 * total_area and not labels & RELIABLE_CLASSES:
        return []
    if "person" in labels or len(_find_components(ground_truth, 0.1 * total_area)) > 1:
        opened_mask = (
            cv2.morphologyEx(
                residual_mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)
            )
            > 0
        )
        instances += [
            _create_foreground_instance(mask)
            for mask in _find_components(opened_mask, MIN_COMPONENT_FRACTION * total_area)
        ]
    return instances


def _is_duplicate(mask: Mask, label: str, instance: Instance, instance_label: str) -> bool:
    """Return True if `mask` (H, W), of the class `label`, repeats `instance` or is a part of it."""
    intersection = (mask & instance.mask).sum()
    is_nested = intersection > 0.8 * min(mask.sum(), instance.mask.sum())
    has_high_iou = intersection > 0.6 * (mask | instance.mask).sum()
    return bool(has_high_iou or (is_nested and (label == instance_label or instance.is_animate)))


def _find_background_instances(
    ground_truth: Mask, detections: SegmentedDetections
) -> list[Instance]:
    """Return the small, confident and distinct `detections` outside `ground_truth` (H, W)."""
    instances: list[Instance] = []
    for detection, mask in detections:
        label = detection["label"]
        is_small = mask.mean() < (0.3 if label in ANIMATE_CLASSES | VEHICLE_CLASSES else 0.1)
        is_distinct = not any(
            (mask & instance.mask).sum() > 0.5 * mask.sum() for instance in instances
        )
        if detection["in_truth"] < 0.2 and detection["score"] > 0.85 and is_small and is_distinct:
            instances.append(
                Instance(mask & ~ground_truth, get_background_role(label), label in ANIMATE_CLASSES)
            )
    return instances


def _create_foreground_instance(mask: Mask, label: str | None = None) -> Instance:
    role = "scenery" if label in SCENERY_CLASSES else "subject"
    return Instance(mask, role, label in ANIMATE_CLASSES if label else None)


def _find_components(mask: Mask, min_area: float) -> list[Mask]:
    """Return the connected components (H, W) of `mask` that have at least `min_area` pixels."""
    component_count, component_ids, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return [
        component_ids == index
        for index in range(1, component_count)
        if stats[index, cv2.CC_STAT_AREA] >= min_area
    ]
