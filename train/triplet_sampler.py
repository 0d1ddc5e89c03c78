"""Sampling of the propagator's examples: a target frame, and noisy masks of two keyframes."""

from dataclasses import asdict, dataclass
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uvos_stream.looks.motion import pixel_grid, warp
from uvos_stream.looks.propagation import warp_masks
from uvos_stream.looks.view import crop_around, view_size
from uvos_stream.structures import BoxXYXY
from uvos_stream.train.augment import RandomTransform, sample_smooth_noise
from uvos_stream.train.clip_sampler import Clip
from uvos_stream.train.labelled_image import LabelledImage
from uvos_stream.train.recipe import DataSettings
from uvos_stream.train.sequences import TrainSequence
from uvos_stream.train.synthetic_motion import iter_synthetic_warps


@dataclass(frozen=True)
class TripletSampler:
    data_settings: DataSettings

    def sample_video_clip(self, rng: Generator, video: TrainSequence) -> Clip:
        """Return one example from `video`, with an earlier and usually also a later keyframe."""
        labelled_frames = video.labelled_frames
        gap = rng.integers(2, 8)
        offset = rng.integers(1, gap)
        target_index = rng.integers(len(labelled_frames))
        keyframe_indices = (
            [target_index - offset]
            if rng.random() < 0.15
            else [target_index - offset, target_index - offset + gap]
        )
        source_images = [
            video.read_labelled_image(labelled_frames[np.clip(index, 0, len(labelled_frames) - 1)])
            for index in (target_index, *keyframe_indices)
        ]
        transform = RandomTransform(rng, source_images[0].bounds, self.data_settings.rotation)
        image, *keyframes = (
            transform.transform_image(source_image.merge_subjects())
            for source_image in source_images
        )
        return self._build_clip(rng, image, keyframes, float(offset / gap))

    def sample_still_clip(self, rng: Generator, still: TrainSequence) -> Clip:
        """Return one example whose keyframes are synthetic warps of `still`."""
        image = still.read_labelled_image(0).merge_subjects()
        speed = np.exp(rng.uniform(np.log(2), np.log(20)))
        keyframes = []
        layer_mask = image.subject_mask.astype(np.float32)
        for source_grid in iter_synthetic_warps(rng, layer_mask.shape, [layer_mask], speed):
            instance_ids = (warp(layer_mask, source_grid) > 0.5).view(np.uint8)
            keyframes.append(LabelledImage(warp(image.pixels, source_grid), instance_ids))
        return self._build_clip(rng, image, keyframes, rng.uniform(0.3, 0.7))

    def _build_clip(
        self, rng: Generator, image: LabelledImage, keyframes: list[LabelledImage], fraction: float
    ) -> Clip:
        """Return a clip of one sample: the masks of `keyframes` warped onto `image`.

        `fraction` is the relative time of `image` between the first and the last keyframe.
        """
        frame_box = image.bounds
        margin = rng.uniform(0.12, 0.3)
        crop_boxes = [
            crop_around(BoxXYXY.from_mask(keyframe.subject_mask) or frame_box, frame_box, margin)
            for keyframe in keyframes
        ]
        target_box = crop_boxes[0].interpolate_edges(crop_boxes[-1], fraction)
        size = view_size(target_box, round(self.data_settings.patches * rng.choice((0.6, 1))))
        keyframe_views = [
            keyframe.crop_to_box(crop_box).resize_to(size)
            for keyframe, crop_box in zip(keyframes, crop_boxes, strict=True)
        ]
        target_view = image.crop_to_box(target_box).resize_to(size)
        predictions = [
            (view.pixels, _sample_noisy_logits(rng, view.subject_mask)) for view in keyframe_views
        ]
        warped_masks = warp_masks(
            target_view.pixels, predictions, fraction if len(keyframe_views) == 2 else 0
        )
        return [
            asdict(warped_masks)
            | {"logits": warped_masks.logits.astype(np.float16), "truth": target_view.instance_ids}
        ]


def _sample_noisy_logits(rng: Generator, mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Return logits (H, W) that simulate a model's prediction of `mask` (H, W).

    They are blurred, slightly warped, and sometimes attenuated in a random region. They derive
    from the ground truth instead of a model, so that one propagator works with every model.
    """
    size = (mask.shape[1], mask.shape[0])
    source_grid = pixel_grid(*mask.shape) + sample_smooth_noise(rng, size, 24) * np.float32(
        rng.uniform(0.3, 1.2)
    )
    soft_mask = cv2.GaussianBlur(
        warp(mask.astype(np.float32), source_grid), (0, 0), rng.uniform(1, 3)
    )
    logits = (2 * soft_mask - 1) * rng.uniform(5, 10)
    if rng.random() < 0.4:
        logits *= 1 - np.clip(sample_smooth_noise(rng, size, 10)[..., 0] - 1, 0, 1.1) * (
            soft_mask > 0.02
        )
    return logits
