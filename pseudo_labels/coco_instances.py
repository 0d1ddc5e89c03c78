"""The instances of a COCO image. COCO has no salience labels, so area determines each role."""

import cv2
import numpy as np

from pseudo_labels.classes import (
    ACCESSORY_CLASSES,
    ANIMATE_CLASSES,
    SCENERY_CLASSES,
    get_background_role,
)
from pseudo_labels.id_map import AnnotatedIdMap, Instance, rasterise_instances
from pseudo_labels.records import Record, decode_mask


def build_coco_id_map(record: Record) -> AnnotatedIdMap:
    """Return the id map of `record`, with each accessory merged into the person it touches most."""
    labelled_masks = [
        (decode_mask(annotation["rle"], record), annotation["label"])
        for annotation in record["things"]
    ]
    person_masks = [mask for mask, label in labelled_masks if label == "person"]
    for mask, label in labelled_masks:
        if label in ACCESSORY_CLASSES and person_masks:
            dilated_mask = cv2.dilate(mask.view(np.uint8), np.ones((7, 7), np.uint8)) > 0
            contact_areas = [(dilated_mask & person_mask).sum() for person_mask in person_masks]
            if max(contact_areas):
                person_masks[int(np.argmax(contact_areas))] |= mask
    labelled_masks = [
        (mask, label) for mask, label in labelled_masks if label not in ACCESSORY_CLASSES
    ]
    max_area = max(
        (int(mask.sum()) for mask, label in labelled_masks if label not in SCENERY_CLASSES),
        default=0,
    )
    instances = [
        Instance(
            mask,
            _classify_role(label, int(mask.sum()), max_area, mask.size),
            label in ANIMATE_CLASSES,
        )
        for mask, label in labelled_masks
    ]
    return AnnotatedIdMap(
        rasterise_instances(instances, (record["height"], record["width"])), instances
    )


def _classify_role(label: str, area: int, max_area: int, image_area: int) -> str:
    """Return the role of an instance from its `area` relative to `max_area` and `image_area`."""
    if label in SCENERY_CLASSES or area <= max(0.12 * max_area, 0.004 * image_area):
        return get_background_role(label)
    is_prominent = area > max(
        0.4 * max_area, (0.02 if label in ANIMATE_CLASSES else 0.05) * image_area
    )
    return "subject" if is_prominent else "unsure"
