"""Copy-paste scenes: a still image with pasted instances, which can move between renders."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np
from numpy.random import Generator

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.structures import BoxXYXY, resize_image
from uvos_stream.train.augment import simulate_later_frame
from uvos_stream.train.labelled_image import LabelledImage


@dataclass(frozen=True)
class PastedInstance:
    cutout: LabelledImage
    """An image that is cropped to its only subject."""
    box: BoxXYXY
    role: str
    is_in_front: bool
    """True if the instance occludes the subjects that are already in the image."""
    is_moving: bool


@dataclass
class Scene:
    """A base image, and the instances to paste onto it in order."""

    base_image: LabelledImage
    moving_groups: list[list[int]] = field(default_factory=list)
    """Groups of ids in `base_image`. The instances of a group share one motion."""
    pasted_instances: list[PastedInstance] = field(default_factory=list)

    @property
    def all_moving_groups(self) -> list[list[int]]:
        return self.moving_groups + [
            [_get_pasted_id(index)]
            for index, instance in enumerate(self.pasted_instances)
            if instance.is_moving
        ]

    def render_image(self) -> LabelledImage:
        image = self.base_image
        for index, instance in enumerate(self.pasted_instances):
            image = _paste_instance(image, instance, _get_pasted_id(index))
        return image

    def advance_time(self, rng: Generator) -> Scene:
        """Return a copy in which each moving pasted instance is displaced and deformed."""

        def move_instance(instance: PastedInstance) -> PastedInstance:
            box = instance.box.shift_edges(
                *rng.normal(0, 0.4, 2) * (instance.box.width, instance.box.height / 3)
            )
            return replace(instance, cutout=simulate_later_frame(rng, instance.cutout), box=box)

        return replace(
            self,
            pasted_instances=[
                move_instance(instance) if instance.is_moving else instance
                for instance in self.pasted_instances
            ],
        )


def extract_cutout(image: LabelledImage, instance_id: int) -> LabelledImage:
    """Return `image` cropped to `instance_id`, which becomes its only subject, with id 1."""
    mask = image.instance_ids == instance_id
    instance = replace(image.get_instance(instance_id), role="subject")
    single_instance_image = LabelledImage(image.pixels, mask.view(np.uint8), {1: instance})
    return single_instance_image.crop_to_box(BoxXYXY.from_mask(mask) or image.bounds)


def sample_paste_box(
    rng: Generator, cutout: LabelledImage, area: float, centre_region: BoxXYXY
) -> BoxXYXY:
    """Return a box of `area` with the aspect ratio of `cutout`, centred within `centre_region`."""
    height, width = cutout.instance_ids.shape
    scale = np.sqrt(area / (height * width))
    width, height = max(4, round(width * scale)), max(4, round(height * scale))
    x = round(rng.uniform(centre_region.left, centre_region.right) - width / 2)
    y = round(rng.uniform(centre_region.top, centre_region.bottom) - height / 2)
    return BoxXYXY(x, y, x + width, y + height)


def _get_pasted_id(index: int) -> int:
    return VOID_ID - 1 - index  # Count downwards, to avoid the ids of the base image.


def _paste_instance(
    image: LabelledImage, instance: PastedInstance, instance_id: int
) -> LabelledImage:
    """Return `image` with `instance` blended in and labelled `instance_id`, if it is in frame."""
    box = instance.box
    cutout = instance.cutout
    target_box = box.clamp_edges(image.bounds)
    size = (box.width, box.height)
    source_box = target_box.shift_edges(-box.left, -box.top)
    if source_box.clamp_edges(BoxXYXY(0, 0, *size)) != source_box:
        return image
    alpha = source_box.crop_image(
        cv2.GaussianBlur(resize_image(cutout.subject_mask.astype(np.float32), size), (3, 3), 0.7)
    )
    pixels = image.pixels.copy()
    instance_ids = image.instance_ids.copy()
    if not instance.is_in_front:
        alpha = alpha * ~image.crop_to_box(target_box).subject_mask
    foreground = source_box.crop_image(resize_image(cutout.pixels, size))
    target_box.crop_image(pixels)[:] = cv2.blendLinear(
        foreground, target_box.crop_image(pixels), alpha, 1 - alpha
    )
    target_box.crop_image(instance_ids)[alpha > 0.5] = instance_id
    instance_info = replace(cutout.get_instance(1), role=instance.role)
    return LabelledImage(pixels, instance_ids, {**image.instances, instance_id: instance_info})
