"""Splitting of binary masks into instances, so that a fine-tuned model still separates them."""

from dataclasses import dataclass

import numpy as np

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.looks.find import find_things
from uvos_stream.looks.motion import motion_cue, small_grey
from uvos_stream.looks.view import crop_around, take_view, view_size
from uvos_stream.models.runtime import Runtime
from uvos_stream.structures import BoxXYXY, resize_image
from uvos_stream.train.labelled_image import LabelledImage

VIEW_PATCH_COUNT = 375
MIN_CONFIDENCE = 0.55
"""The minimum confidence that the instance head must have in an instance."""
MIN_INSIDE_FRACTION = 0.7
"""The minimum fraction of an instance that must lie inside the mask."""
MIN_MASK_FRACTION = 0.08
"""The minimum fraction of the mask that an instance must cover."""


@dataclass(frozen=True)
class MaskSplitter:
    """Assigns each pixel of a binary mask to an instance that the initial model detects.

    The outer boundary of the mask is preserved.
    """

    runtime: Runtime
    model_digest: str
    """The digest of the model that `runtime` runs."""

    def __call__(self, image: LabelledImage) -> LabelledImage:
        """Return `image` with one id per instance, or unchanged if there is nothing to split."""
        mask_box = BoxXYXY.from_mask(image.subject_mask)
        if not mask_box or not image.get_instance(1).is_merged:
            return image
        crop_box = crop_around(mask_box, image.bounds, 0.15)
        cue = motion_cue(small_grey(image.pixels), [])
        mask = crop_box.crop_image(image.subject_mask).astype(np.float32)
        encoded_view = self.runtime.encode_view(
            take_view(image.pixels, cue, crop_box, view_size(crop_box, VIEW_PATCH_COUNT))
        )
        predictions = self.runtime.get_patch_predictions(encoded_view)
        grid_height, grid_width = predictions.centre_logits.shape
        cell_coverage = resize_image(mask, (2 * grid_width, 2 * grid_height))
        instance_logits = [
            resize_image(detection.logits, (crop_box.width, crop_box.height))
            for detection in find_things(predictions, resize_image(mask, (grid_width, grid_height)))
            if detection.confidence > MIN_CONFIDENCE
            and cell_coverage[detection.logits > 0].mean() > MIN_INSIDE_FRACTION
            and cell_coverage[detection.logits > 0].sum() > MIN_MASK_FRACTION * cell_coverage.sum()
        ]
        if len(instance_logits) < 2:
            return image
        instance_ids = image.instance_ids.copy()
        assigned_ids = np.minimum(np.argmax(instance_logits, 0) + 1, VOID_ID - 1)
        np.putmask(crop_box.crop_image(instance_ids), mask > 0, assigned_ids.astype(np.uint8))
        return LabelledImage(image.pixels, instance_ids)
