"""Sampling of clips. A clip is a few labelled views of one augmented still image or video."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from uvos_stream.looks.motion import motion_cue, small_grey
from uvos_stream.looks.view import crop_around, take_view, view_size
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.window import select_reference_frame
from uvos_stream.structures import BoxXYXY
from uvos_stream.train import augment
from uvos_stream.train.augment import RandomTransform
from uvos_stream.train.caption import Caption
from uvos_stream.train.labelled_image import SALIENCE_BY_ROLE, CvImage, LabelledImage
from uvos_stream.train.recipe import DataSettings
from uvos_stream.train.scene import Scene
from uvos_stream.train.scene_sampler import SceneSampler
from uvos_stream.train.sequences import NEIGHBOUR_GAPS, TrainSequence
from uvos_stream.train.synthetic_motion import synthesise_neighbours

CROPS_PER_CLIP = 3

ViewArrays = dict[str, NDArray[Any]]
"""The arrays of one view. The keys are stored in the sample cache.

- `pixels` (H, W, 3), `motion` and `norm_xyxy` (4,): the network's inputs.
- `truth` (H, W): the ground-truth id map.
- `wide`: True for a full-frame detection view, and False for a crop view.
- `salience` (256, 2), and `animate`, `scenery` and `rough` (256,): attributes by instance id.
- `filmed`: present if the clip is from a video.
- `divided`: present if instance ids are not consistent between the views of the clip.
"""
Clip = list[ViewArrays]
"""Detection views come first. They form every view's window, and the first is MANet's reference."""


@dataclass(frozen=True)
class ClipSampler:
    """A stateless sampler of clips, whose only source of randomness is the `rng` argument."""

    data_settings: DataSettings
    architecture: Architecture
    stills: list[TrainSequence]
    use_lookalikes: bool = False
    """If True, every clip has distractors that resemble the subject."""
    use_degradation: bool = False
    """If True, still images become noisy images, extreme close-ups, or textures with no subject."""
    split_mask: Callable[[LabelledImage], LabelledImage] | None = None

    def sample_still_clip(self, rng: Generator, still: TrainSequence) -> Clip:
        """Return a clip of two time steps of a synthetic scene that is built from `still`.

        One time step may have no object motion, so that the model must use the second to select
        the subject.
        """
        scene_sampler = SceneSampler(self.data_settings, self.stills)
        sample_scene = (
            scene_sampler.sample_lookalike_scene
            if self.use_lookalikes
            else scene_sampler.sample_default_scene
        )
        scene = (scene_sampler.sample_degraded_scene if self.use_degradation else sample_scene)(
            rng, self._read_image(still, 0)
        )
        transform = RandomTransform(rng, scene.base_image.bounds, self.data_settings.rotation)
        first_image = transform.transform_image(scene.render_image())
        if self.architecture.side:
            return [
                self._build_detection_view(
                    *self._simulate_capture(rng, first_image, scene.all_moving_groups)
                )
            ]
        second_image = augment.simulate_later_frame(
            rng, transform.transform_image(scene.advance_time(rng).render_image())
        )
        use_both_frames = self.use_lookalikes or rng.random() < 0.35
        static_index = rng.integers(2) if use_both_frames and rng.random() < 0.5 else None
        captures = [
            self._simulate_capture(
                rng, image, [] if index == static_index else scene.all_moving_groups
            )
            for index, image in enumerate((first_image, second_image))
        ]
        crop_views = self._sample_crop_view(
            rng, *captures[1], self._sample_crop_targets(rng, second_image)
        )
        return [
            self._build_detection_view(*capture)
            for capture in captures[: 1 + (use_both_frames or not crop_views)]
        ] + crop_views

    def sample_video_clip(self, rng: Generator, video: TrainSequence) -> Clip:
        """Return a clip of detection views and crop views of random labelled frames of `video`."""
        detection_frames, crop_frames = self._sample_frame_numbers(rng, video.labelled_frames)
        source_images = {
            frame_number: self._read_image(video, frame_number)
            for frame_number in detection_frames + crop_frames
        }
        # `split_mask` numbers the instances of each frame independently.
        is_split = video.read_labelled_image(detection_frames[0]).get_instance(1).is_merged and any(
            not source_image.instances for source_image in source_images.values()
        )
        region = source_images[detection_frames[0]].bounds
        if rng.random() < self.data_settings.empty and not self.use_lookalikes:
            occupied_mask = np.any([image.instance_ids for image in source_images.values()], 0)
            if empty_box := augment.sample_empty_box(rng, occupied_mask, 0.15):
                region = empty_box
                crop_frames = []
        transform = RandomTransform(rng, region, self.data_settings.rotation)
        gap = rng.choice(NEIGHBOUR_GAPS, p=(0.4, 0.3, 0.2, 0.07, 0.03))
        neighbour_offsets = [-gap] if rng.random() < 0.25 else [-gap, gap]
        images = {
            frame_number: transform.transform_image(image.crop_to_box(region))
            for frame_number, image in source_images.items()
        }
        distractors = []
        if self.use_lookalikes or (self.data_settings.paste and self.stills and rng.random() < 0.2):
            scene_sampler = SceneSampler(self.data_settings, self.stills)
            distractors = scene_sampler.sample_distractors(
                rng, images[detection_frames[-1]], use_lookalikes=self.use_lookalikes
            )
        target_ids = self._sample_crop_targets(rng, images[detection_frames[-1]])
        clip = []
        for index, frame_number in enumerate(detection_frames + crop_frames):
            neighbour_frames = [
                video.read_pixels(frame_number + offset)
                for offset in neighbour_offsets
                if frame_number + offset in video.frames
            ]
            grey_neighbours = [
                small_grey(transform.transform_pixels(region.crop_image(pixels)))
                for pixels in neighbour_frames
            ]
            cue = motion_cue(small_grey(images[frame_number].pixels), grey_neighbours)
            # `distractors` are pasted after `cue` is computed, so they get the background motion.
            image = Scene(images[frame_number], pasted_instances=distractors).render_image()
            is_detection_view = index < len(detection_frames)
            clip += (
                [self._build_detection_view(image, cue)]
                if is_detection_view
                else self._sample_crop_view(rng, image, cue, target_ids)
            )
        flags = ["filmed"] * self.architecture.things + ["divided"] * is_split
        return [arrays | dict.fromkeys(flags, np.array(True)) for arrays in clip]

    def _read_image(self, sequence: TrainSequence, frame_number: int) -> LabelledImage:
        return (
            self.split_mask(sequence.read_labelled_image(frame_number))
            if self.split_mask
            else sequence.read_labelled_image(frame_number)
        )

    def _simulate_capture(
        self, rng: Generator, image: LabelledImage, moving_groups: list[list[int]]
    ) -> tuple[LabelledImage, CvImage]:
        """Return `image` with random camera artefacts, and a cue in which `moving_groups` move."""
        if self.use_degradation and rng.random() < 0.8:
            image = augment.degrade_image(rng, image)
        neighbours = synthesise_neighbours(
            rng, image, moving_groups, 1.3 if self.use_lookalikes else 0.5
        )
        if self.data_settings.paste and rng.random() < 0.12:
            caption = Caption(rng, image.bounds)
            image = caption.overlay_image(image)
            neighbours = caption.overlay_neighbours(neighbours)
        cue = motion_cue(small_grey(image.pixels), neighbours)
        if self.data_settings.paste and rng.random() < 0.08:
            texture = SceneSampler(self.data_settings, self.stills).sample_background(rng)
            image = augment.add_occluders(rng, image, texture.pixels) if texture else image
        if self.data_settings.paste and rng.random() < 0.15:
            image = augment.add_motion_blur(rng, image)
        return image, cue

    def _sample_frame_numbers(
        self, rng: Generator, labelled_frames: list[int]
    ) -> tuple[list[int], list[int]]:
        """Return the numbers, from `labelled_frames`, of the detection and the crop frames."""
        frame_count = len(labelled_frames)
        start_index = int(rng.integers(frame_count))
        if self.data_settings.sampling == "pairs":
            reference_kind = self.architecture.manet.reference
            detection_indices = [
                select_reference_frame(
                    reference_kind, start_index, range(frame_count), 0, rng.integers
                ),
                start_index,
            ]
        elif self.data_settings.sampling == "segments":
            segments = np.array_split(
                np.arange(frame_count), min(self.data_settings.window, frame_count)
            )
            detection_indices = [int(rng.choice(segment)) for segment in segments]
        else:
            window_size = rng.integers(
                min(2, self.data_settings.window), self.data_settings.window + 1
            )
            detection_indices = list(
                (start_index + rng.integers(1, 12) * np.arange(window_size)) % frame_count
            )
        crop_indices = rng.integers(
            min(detection_indices),
            max(detection_indices) + 1,
            0 if self.architecture.side else CROPS_PER_CLIP,
        )
        return (
            [labelled_frames[index] for index in detection_indices],
            [labelled_frames[index] for index in crop_indices],
        )

    def _sample_crop_targets(self, rng: Generator, image: LabelledImage) -> list[int]:
        """Return the ids in `image` to crop around: all the subjects, or one random instance."""
        subject_ids = image.list_ids("subject", "upstaged")
        if not self.architecture.things or (subject_ids and rng.random() < 0.35):
            return subject_ids
        candidate_ids = image.list_ids() if rng.random() < 0.3 or not subject_ids else subject_ids
        return [int(rng.choice(candidate_ids))] if candidate_ids else []

    def _build_detection_view(self, image: LabelledImage, cue: CvImage) -> ViewArrays:
        return self._build_view(
            image, cue, image.bounds, self.data_settings.patches, is_detection_view=True
        )

    def _sample_crop_view(
        self, rng: Generator, image: LabelledImage, cue: CvImage, target_ids: list[int]
    ) -> Clip:
        """Return a list of one crop view around `target_ids`, or an empty list if it is redundant.

        The box is jittered to simulate the localisation error of a detection pass.
        """
        frame_box = image.bounds
        mask = image.build_mask(target_ids)
        if self.architecture.side or not (target_box := BoxXYXY.from_mask(mask)):
            return []
        patch_count = self.data_settings.patches
        if rng.random() < 0.04:  # Simulate a subject that has left the crop.
            target_box = augment.sample_empty_box(rng, mask, 0.03) or target_box
            return [self._build_view(image, cue, target_box, patch_count, is_detection_view=False)]
        jitter = rng.normal(0, 0.08, 4) * np.tile((target_box.width, target_box.height), 2)
        crop_box = crop_around(
            target_box.expand_edges(*jitter).clamp_edges(frame_box),
            frame_box,
            rng.uniform(0.05, 0.35),
        )
        is_redundant = crop_box.area > 0.7 * frame_box.area
        return (
            []
            if is_redundant
            else [self._build_view(image, cue, crop_box, patch_count, is_detection_view=False)]
        )

    def _build_view(
        self,
        image: LabelledImage,
        cue: CvImage,
        box: BoxXYXY,
        patch_count: int,
        *,
        is_detection_view: bool,
    ) -> ViewArrays:
        """Return the arrays of the `box` region of `image`, resized to `patch_count` patches."""
        side = self.architecture.side
        size = (side, side) if side else view_size(box, patch_count)
        view = take_view(image.pixels, cue, box, size)
        target_image = image if self.architecture.things else image.merge_subjects()
        arrays: ViewArrays = {
            "pixels": view.pixels,
            "motion": view.motion,
            "norm_xyxy": view.norm_xyxy,
            "truth": target_image.crop_to_box(box).resize_to(size).instance_ids,
            "wide": np.array(is_detection_view),
        }
        if self.architecture.things:
            instances = [image.get_instance(instance_id) for instance_id in range(256)]
            arrays["salience"] = np.array(
                [SALIENCE_BY_ROLE[instance.role] for instance in instances], np.int8
            )
            arrays["animate"] = np.array(
                [instance.animate_label for instance in instances], np.int8
            )
            arrays["scenery"] = np.array([instance.role == "scenery" for instance in instances])
            arrays["rough"] = np.array([instance.is_coarse for instance in instances])
        return arrays
