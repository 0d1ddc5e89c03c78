"""An image with an instance id for each pixel, and the attributes of each instance."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from uvos_stream.errors import InputError
from uvos_stream.labels.mask_file import VOID_ID, read_ids
from uvos_stream.structures import BoxXYXY, IdMap, Mask, Size, resize_image

CvImage = NDArray[Any]
"""A uint8 array. OpenCV's type stubs do not preserve the dtype."""

UNKNOWN_LABEL = -1
SALIENCE_BY_ROLE = {
    "subject": (1, 1),
    "bystander": (0, 0),
    "parked": (0, 0),
    "scenery": (0, 0),
    "unsure": (UNKNOWN_LABEL, UNKNOWN_LABEL),
    "rival": (0, 1),
    "upstaged": (UNKNOWN_LABEL, 1),
}
"""The subject label of each role, for a moving camera and for a fixed camera.

A `rival` is a static distractor that is as prominent as the moving subject. An `upstaged` instance
was the subject before a moving instance was pasted in. Only the sampler assigns these two roles.
"""


@dataclass(frozen=True)
class InstanceInfo:
    """The attributes of one labelled instance."""

    role: str = "subject"
    animate_label: int = UNKNOWN_LABEL
    """1 for a person or an animal, 0 for any other object, or `UNKNOWN_LABEL`."""
    is_merged: bool = False
    """True for the foreground of a binary mask, which may contain several objects."""
    is_coarse: bool = False
    """True if the boundary is too inaccurate to supervise the edge refiner."""


@dataclass(frozen=True)
class LabelledImage:
    """RGB `pixels` (H, W, 3) with their ground-truth `instance_ids` (H, W)."""

    pixels: CvImage
    instance_ids: IdMap
    instances: Mapping[int, InstanceInfo] = field(default_factory=dict)
    """The attributes by instance id. An id with no entry is a subject."""

    @property
    def bounds(self) -> BoxXYXY:
        return BoxXYXY.from_image(self.pixels)

    @property
    def subject_mask(self) -> Mask:
        """The (H, W) union of the instances whose role is `subject`."""
        return self.build_mask(self.list_ids("subject"))

    def build_mask(self, ids: list[int]) -> Mask:
        """Return the (H, W) mask of the pixels whose instance id is in `ids`."""
        lookup_table = np.zeros(256, bool)
        lookup_table[ids] = True
        return np.asarray(cv2.LUT(self.instance_ids, lookup_table.view(np.uint8))).view(bool)

    def get_instance(self, instance_id: int) -> InstanceInfo:
        return self.instances.get(instance_id, InstanceInfo())

    def list_ids(self, *roles: str) -> list[int]:
        """Return the ids of the visible instances, filtered by `roles` if any are given."""
        visible_ids = (
            np.flatnonzero(np.bincount(self.instance_ids[::2, ::2].ravel())[1:VOID_ID]) + 1
        )
        return [
            instance_id
            for instance_id in visible_ids.tolist()
            if not roles or self.get_instance(instance_id).role in roles
        ]

    def assign_role(self, ids: list[int], role: str) -> LabelledImage:
        """Return a copy in which the instances `ids` have `role`."""
        updated_instances = {
            instance_id: replace(self.get_instance(instance_id), role=role) for instance_id in ids
        }
        return replace(self, instances={**self.instances, **updated_instances})

    def merge_subjects(self) -> LabelledImage:
        """Return a copy with id 1 for subjects, void for ambiguous instances, and 0 elsewhere."""
        void_mask = self.build_mask([VOID_ID, *self.list_ids("unsure", "upstaged")])
        return LabelledImage(self.pixels, np.where(void_mask, np.uint8(VOID_ID), self.subject_mask))

    def crop_to_box(self, box: BoxXYXY) -> LabelledImage:
        return LabelledImage(
            box.crop_image(self.pixels), box.crop_image(self.instance_ids), self.instances
        )

    def resize_to(self, size: Size) -> LabelledImage:
        """Return a copy of `size` (W, H), in which each pixel has the id with the most coverage."""
        instance_ids, max_coverage = np.zeros((2, size[1], size[0]), np.uint8)
        for instance_id in np.flatnonzero(np.bincount(self.instance_ids.ravel())).tolist():
            coverage = resize_image((self.instance_ids == instance_id) * np.uint8(255), size)
            np.putmask(instance_ids, coverage > max_coverage, instance_id)
            np.maximum(max_coverage, coverage, out=max_coverage)
        return LabelledImage(resize_image(self.pixels, size), instance_ids, self.instances)


def read_instance_info(mask_path: Path) -> dict[int, InstanceInfo]:
    """Return the attributes of each instance in the PNG file `mask_path`, keyed by id.

    The text chunks `roles`, `animate` and `rough` list them in id order, starting from id 1.
    """
    with Image.open(mask_path) as image:
        roles = [role for role in image.info.get("roles", "").split(",") if role]
        animate_flags, coarse_flags = (
            dict(enumerate(image.info.get(name, "").split(","), 1)) for name in ("animate", "rough")
        )
        if (
            image.mode != "P"
            and not roles
            and not np.isin(read_ids(mask_path), range(2, VOID_ID)).any()
        ):
            return {1: InstanceInfo(is_merged=True)}
    if unknown_roles := set(roles) - SALIENCE_BY_ROLE.keys():
        raise InputError(
            f"The mask {mask_path} has an unknown role: {', '.join(sorted(unknown_roles))}. "
            "Use subject, bystander, parked, scenery or unsure."
        )
    flag_values = {"0": 0, "1": 1}
    return {
        instance_id: InstanceInfo(
            role,
            flag_values.get(animate_flags.get(instance_id, ""), UNKNOWN_LABEL),
            is_coarse=coarse_flags.get(instance_id) == "1",
        )
        for instance_id, role in enumerate(roles, 1)
    }
