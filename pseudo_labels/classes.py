"""Groups of COCO classes, which determine the role of an instance."""

ANIMATE_CLASSES = {
    *("person", "bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra"),
    "giraffe",
}
VEHICLE_CLASSES = {"bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"}
SCENERY_CLASSES = {
    *("chair", "couch", "bed", "dining table", "potted plant", "bench", "tv", "sink", "toilet"),
    *("oven", "microwave", "refrigerator", "clock", "traffic light", "stop sign", "parking meter"),
}
ACCESSORY_CLASSES = {"tie", "backpack", "baseball glove"}
"""Objects of these classes are labelled as part of the person who wears them."""
UNTRACKED_CLASSES = SCENERY_CLASSES | {"book", "vase", "fire hydrant", "tie", "N/A"}


def get_background_role(label: str) -> str:
    """Return the role of a non-subject instance of the class `label`."""
    return (
        "scenery"
        if label in SCENERY_CLASSES
        else "bystander"
        if label in ANIMATE_CLASSES
        else "parked"
    )
