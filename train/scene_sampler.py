"""Sampling of scenes from a still image: the moving instances, pasted instances and roles."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from uvos_stream.structures import BoxXYXY
from uvos_stream.train import augment
from uvos_stream.train.labelled_image import LabelledImage
from uvos_stream.train.recipe import DataSettings
from uvos_stream.train.scene import PastedInstance, Scene, extract_cutout, sample_paste_box
from uvos_stream.train.sequences import TrainSequence

CANVAS_SIZE = (672, 400)
MIN_RIVAL_AREA_RATIO = 0.5
"""A distractor whose box exceeds this fraction of the subject's box area gets the role `rival`."""


@dataclass(frozen=True)
class SceneSampler:
    """A sampler of copy-paste scenes. Pasting never relabels a subject as background."""

    data_settings: DataSettings
    stills: list[TrainSequence]

    def sample_default_scene(self, rng: Generator, image: LabelledImage) -> Scene:
        """Return an empty scene, a scene of small subjects, or `image` with optional pastes."""
        scene_draw = rng.random()
        if scene_draw < self.data_settings.empty:
            return Scene(self.sample_background(rng) or image)
        if (
            self.data_settings.paste
            and scene_draw > 0.86
            and (background := self.sample_background(rng))
        ):
            return self._sample_small_subject_scene(rng, background.resize_to(CANVAS_SIZE))
        scene = _sample_moving_scene(rng, image) if rng.random() < 0.55 else Scene(image)
        if self.data_settings.paste and 0.72 < scene_draw < 0.86:
            return self._add_moving_subjects(rng, scene)
        if self.data_settings.paste and scene.moving_groups and rng.random() < 0.35:
            scene.pasted_instances += self.sample_distractors(
                rng, scene.base_image, use_lookalikes=False
            )
        return scene

    def sample_degraded_scene(self, rng: Generator, image: LabelledImage) -> Scene:
        """Return an extreme close-up of `image`, a texture with no subject, or a default scene.

        Without the textures, the model would classify any blurred image as a close-up subject.
        """
        scene_draw = rng.random()
        if scene_draw < 0.35:
            image = augment.sample_close_up(rng, image)
            return _sample_moving_scene(rng, image) if rng.random() < 0.55 else Scene(image)
        if scene_draw < 0.5:
            background = self.sample_background(rng) if scene_draw < 0.43 else None
            return Scene(
                augment.sample_zoom_crop(rng, background)
                if background
                else augment.generate_texture(rng)
            )
        return self.sample_default_scene(rng, image)

    def sample_lookalike_scene(self, rng: Generator, image: LabelledImage) -> Scene:
        """Return a scene of instances that differ only in location and motion.

        The original instance of `image` may or may not be the one that moves.
        """
        if rng.random() < 0.3:
            return self._sample_row_scene(rng, image)
        subject_box = BoxXYXY.from_mask(image.subject_mask)
        if not subject_box or subject_box.area > 0.45 * image.bounds.area:
            canvas = (self.sample_background(rng) or image).resize_to(CANVAS_SIZE)
            cutout = self._sample_cutout(rng)
            box = sample_paste_box(
                rng, cutout, canvas.bounds.area * rng.uniform(0.03, 0.25), canvas.bounds
            )
            scene = Scene(
                canvas,
                pasted_instances=[
                    PastedInstance(cutout, box, "subject", is_in_front=True, is_moving=True)
                ],
            )
        else:
            scene = _sample_moving_scene(rng, image)
        rendered_image = scene.render_image()
        scene_draw = rng.random()
        lookalikes = self.sample_distractors(rng, rendered_image, use_lookalikes=True)
        if lookalikes and scene_draw < 0.6:
            lookalike = lookalikes[0]
            lookalikes[0] = PastedInstance(
                lookalike.cutout, lookalike.box, "subject", rng.random() < 0.5, is_moving=True
            )
            if scene_draw < 0.25 and not scene.pasted_instances:  # Only the lookalike moves.
                scene = Scene(
                    scene.base_image.assign_role(scene.base_image.list_ids("subject"), "upstaged")
                )
        scene.pasted_instances += lookalikes
        return scene

    def sample_distractors(
        self, rng: Generator, image: LabelledImage, *, use_lookalikes: bool
    ) -> list[PastedInstance]:
        """Return 1 to 3 static instances to paste behind the subjects of `image`, if it has any."""
        subject_box = BoxXYXY.from_mask(image.subject_mask)
        subject_ids = image.list_ids("subject")
        if not subject_box or not subject_ids:
            return []
        centre_region = subject_box.expand_edges(
            subject_box.width, 0, subject_box.width, -subject_box.height / 3
        )
        distractors = []
        for _ in range(rng.integers(1, 4)):
            cutout = (
                _sample_lookalike(rng, image, subject_ids)
                if use_lookalikes
                else self._sample_cutout(rng)
            )
            area_ratio = rng.uniform(0.1, 1.1) ** (1 if use_lookalikes else 2)
            box = sample_paste_box(
                rng, cutout, subject_box.area * area_ratio, centre_region.clamp_edges(image.bounds)
            )
            role = "rival" if area_ratio > MIN_RIVAL_AREA_RATIO else "parked"
            distractors.append(
                PastedInstance(cutout, box, role, is_in_front=False, is_moving=False)
            )
        return distractors

    def sample_background(self, rng: Generator) -> LabelledImage | None:
        """Return a crop of a random still image with only scenery, or None after 8 attempts."""
        for _ in range(8):
            image = self._sample_still_image(rng)
            object_mask = (image.instance_ids > 0) & ~image.build_mask(image.list_ids("scenery"))
            if box := augment.sample_empty_box(rng, object_mask, 0.25):
                return image.crop_to_box(box)
        return None

    def _sample_small_subject_scene(self, rng: Generator, canvas: LabelledImage) -> Scene:
        """Return `canvas` with 1 to 8 small subjects, as in most videos and fixed-camera footage.

        Some subjects cross the frame border, as if they were entering or leaving.
        """
        frame_box = canvas.bounds
        subject_count = int(rng.choice((1, 1, 2, 3, 5, 8)))
        area = frame_box.area * np.exp(rng.uniform(np.log(0.003), np.log(0.25 / subject_count)))
        is_moving = bool(rng.random() < 0.85 or area < 0.03 * frame_box.area)
        cutouts = [
            self._sample_cutout(rng) for _ in range(rng.integers(1, min(subject_count, 3) + 1))
        ]
        scene = Scene(canvas)
        for index in range(subject_count):
            cutout = cutouts[index % len(cutouts)]
            box = sample_paste_box(rng, cutout, area * rng.uniform(0.5, 1.5), frame_box)
            scene.pasted_instances.append(
                PastedInstance(cutout, box, "subject", is_in_front=True, is_moving=is_moving)
            )
        return scene

    def _sample_row_scene(self, rng: Generator, image: LabelledImage) -> Scene:
        """Return a scene with a row of overlapping people or animals of similar size.

        Few still images label such rows. `image` is the fallback background.
        """
        canvas = (self.sample_background(rng) or image).resize_to(CANVAS_SIZE)
        subject_count = rng.integers(2, 5)
        scene = Scene(canvas)
        frame_box = canvas.bounds
        height = frame_box.height * rng.uniform(0.25, 1.05)
        is_moving = bool(rng.random() < 0.6)
        left = rng.uniform(0, 0.3) * frame_box.width
        bottom = rng.uniform(height, 1.1 * frame_box.height)
        first_cutout = self._sample_cutout(rng, prefer_animate=True)
        for index in range(subject_count):
            is_lookalike = index and rng.random() < 0.3
            cutout = (
                _sample_lookalike(rng, first_cutout, [1])
                if is_lookalike
                else self._sample_cutout(rng, prefer_animate=True)
            )
            cutout_height, cutout_width = (cutout if index else first_cutout).instance_ids.shape
            scale = min(
                height * rng.uniform(0.8, 1.1) / cutout_height, 0.5 * frame_box.width / cutout_width
            )
            origin_box = BoxXYXY(
                0, 0, max(round(scale * cutout_width), 4), max(round(scale * cutout_height), 4)
            )
            box = origin_box.shift_edges(
                round(left), round(bottom + rng.normal(0, 0.08) * height) - origin_box.height
            )
            scene.pasted_instances.append(
                PastedInstance(
                    cutout if index else first_cutout, box, "subject", rng.random() < 0.5, is_moving
                )
            )
            left += box.width * rng.uniform(0.45, 1)
        return scene

    def _add_moving_subjects(self, rng: Generator, scene: Scene) -> Scene:
        """Paste 1 or 2 moving subjects in front of or behind those of `scene`, and return it."""
        image = scene.base_image
        subject_box = BoxXYXY.from_mask(image.subject_mask)
        subject_ids = image.list_ids("subject")
        if not subject_box or not subject_ids:
            return scene
        if not scene.moving_groups:
            scene.base_image = image.assign_role(subject_ids, "upstaged")
        centre_region = subject_box.expand_edges(
            subject_box.width / 3, 0, subject_box.width / 3, 0
        ).clamp_edges(image.bounds)
        for _ in range(rng.integers(1, 3)):
            cutout = (
                _sample_lookalike(rng, image, subject_ids)
                if rng.random() < 0.3
                else self._sample_cutout(rng)
            )
            area = min(subject_box.area, 0.35 * image.bounds.area) * rng.uniform(0.3, 1.2)
            box = sample_paste_box(rng, cutout, area, centre_region)
            scene.pasted_instances.append(
                PastedInstance(cutout, box, "subject", rng.random() < 0.6, is_moving=True)
            )
        return scene

    def _sample_still_image(self, rng: Generator) -> LabelledImage:
        return self.stills[rng.integers(len(self.stills))].read_labelled_image(0)

    def _sample_cutout(self, rng: Generator, *, prefer_animate: bool = False) -> LabelledImage:
        """Return a subject of a random still image, preferring one that is not truncated."""
        for _ in range(8):
            image = self._sample_still_image(rng)
            instance_id = int(rng.choice(image.list_ids("subject") or [1]))
            mask = image.instance_ids == instance_id
            is_eligible = not prefer_animate or image.get_instance(instance_id).animate_label == 1
            border_contact = mask[0].mean() + mask[-1].mean() / 3 + mask[:, [0, -1]].mean()
            if is_eligible and mask.any() and border_contact < 0.05:
                break
        return extract_cutout(image, instance_id)


def _sample_moving_scene(rng: Generator, image: LabelledImage) -> Scene:
    """Return a scene in which the subjects of `image` move, together or independently.

    Each `unsure` instance has a 40% probability of moving too, which makes it a subject.
    """
    image = image.assign_role(
        [instance_id for instance_id in image.list_ids("unsure") if rng.random() < 0.4], "subject"
    )
    subject_ids = image.list_ids("subject")
    return Scene(
        image,
        [[subject_id] for subject_id in subject_ids]
        if len(subject_ids) < 5 and rng.random() < 0.4
        else [subject_ids],
    )


def _sample_lookalike(rng: Generator, image: LabelledImage, ids: list[int]) -> LabelledImage:
    """Return a cutout of one of `ids` in `image`, with random affine and colour jitter."""
    jittered_image = augment.RandomTransform(
        rng, image.bounds, max_rotation_deg=10
    ).transform_image(image)
    return extract_cutout(jittered_image, int(rng.choice(ids)))
