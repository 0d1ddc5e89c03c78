"""The instances of an image as an indexed PNG, whose text chunks hold each id's attributes."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from uvos_stream.structures import IdMap, Mask

PALETTE = [0, 0, 0, *np.random.default_rng(0).integers(40, 256, 3 * 255).tolist()]


@dataclass(frozen=True)
class Instance:
    mask: Mask
    role: str
    """`subject`, `unsure`, or a result of `classes.get_background_role`."""
    is_animate: bool | None
    """True for a person or an animal, or None if the class is unknown."""


@dataclass(frozen=True)
class AnnotatedIdMap:
    ids: IdMap
    instances: list[Instance]
    """The instances in id order, starting from id 1."""
    ground_truth_count: int = 0
    """The number of leading instances with a ground-truth boundary. SAM segmented the others."""

    def write_png(self, path: Path) -> None:
        """Write `ids` to `path`, with the text chunks `roles`, `animate` and `rough`."""
        image = Image.fromarray(self.ids)
        chunks = PngInfo()
        image.putpalette(PALETTE)
        animate_flags = (
            "" if instance.is_animate is None else str(int(instance.is_animate))
            for instance in self.instances
        )
        chunks.add_text("roles", ",".join(instance.role for instance in self.instances))
        chunks.add_text("animate", ",".join(animate_flags))
        coarse_flags = (
            str(int(index >= self.ground_truth_count)) for index in range(len(self.instances))
        )
        chunks.add_text("rough", ",".join(coarse_flags))
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, pnginfo=chunks, compress_level=1)


def rasterise_instances(instances: list[Instance], shape: tuple[int, ...]) -> IdMap:
    """Return the id map of `instances`, of `shape` (H, W). Smaller instances are drawn on top."""
    ids = np.zeros(shape, np.uint8)
    for instance_id, instance in sorted(
        enumerate(instances, 1), key=lambda pair: -pair[1].mask.sum()
    ):
        ids[instance.mask] = instance_id
    return ids


def fill_nearest_id(ids: IdMap, region: Mask) -> IdMap:
    """Return an (H, W) map with the nearest non-zero id of `ids` inside `region`, and 0 outside."""
    if not ids.any():
        return ids
    _, nearest_indices = cv2.distanceTransformWithLabels(
        (ids == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.insert(ids[ids > 0], 0, 0)[np.asarray(nearest_indices, np.intp)] * region
