"""Static or moving text overlays: negative examples of captions and watermarks."""

import string
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from uvos_stream.structures import BoxXYXY, resize_image
from uvos_stream.train.labelled_image import CvImage, LabelledImage

CAPTION_CHARACTERS = list(3 * string.ascii_letters + string.digits + "@:.-" + 20 * " ")


class Caption:
    """A line of random text with a random style and a constant velocity in pixels per frame."""

    def __init__(self, rng: Generator, frame_box: BoxXYXY) -> None:
        self.size = (frame_box.width, frame_box.height)
        text = "".join(rng.choice(CAPTION_CHARACTERS, rng.choice((4, 8, 14, 40))))
        self.text = text.upper() if rng.random() < 0.5 else text
        self.font = int(rng.choice((0, 2, 3)))
        self.font_scale = frame_box.height * rng.uniform(1, 4) / 1000
        self.origin = np.multiply(self.size, (rng.uniform(-0.2, 0.85), rng.beta(0.5, 0.5)))
        self.velocity = rng.normal(0, 0.012, 2) * frame_box.width * (rng.random(2) < 0.55)
        self.text_colour = (255, 255, 255) if rng.random() < 0.6 else tuple(rng.uniform(0, 255, 3))
        self.background_colour = tuple(rng.uniform(0, 160, 3)) if rng.random() < 0.45 else None

    def overlay_image(self, image: LabelledImage) -> LabelledImage:
        """Return `image` with the caption. A caption with a background also clears the ids."""
        layer = self._render_layer(0)
        instance_ids = np.where(layer[..., 3] > 127, np.uint8(0), image.instance_ids)
        pixels = _blend_premultiplied(image.pixels, layer[..., :3], layer[..., 3:])
        return replace(
            image,
            pixels=pixels,
            instance_ids=instance_ids if self.background_colour else image.instance_ids,
        )

    def overlay_neighbours(self, grey_frames: list[CvImage]) -> list[CvImage]:
        """Return `grey_frames`, the previous and the next frame (h, w), with the caption."""
        captioned_frames = []
        for grey_frame, frame_offset in zip(grey_frames, (-1, 1), strict=False):
            layer = resize_image(
                self._render_layer(frame_offset), (grey_frame.shape[1], grey_frame.shape[0])
            )
            captioned_frames.append(
                _blend_premultiplied(
                    grey_frame, cv2.cvtColor(layer, cv2.COLOR_RGBA2GRAY), layer[..., 3]
                )
            )
        return captioned_frames

    def _render_layer(self, frame_offset: int) -> CvImage:
        """Return the caption at `frame_offset` frames, as premultiplied RGBA (H, W, 4)."""
        layer = np.zeros((self.size[1], self.size[0], 4), np.uint8)
        thickness = max(1, round(2 * self.font_scale))
        (width, height), _ = cv2.getTextSize(self.text, self.font, self.font_scale, thickness)
        x, y = (
            int(value) for value in self.origin + frame_offset * self.velocity + (0, height / 2)
        )
        if self.background_colour:
            top_left = (x - height // 2, y - 3 * height // 2)
            margin = height // 2
            cv2.rectangle(
                layer,
                top_left,
                (x + width + margin, y + margin),
                (*self.background_colour, 255),
                -1,
            )
        for colour, outline in ((self.background_colour or (0, 0, 0), 2), (self.text_colour, 0)):
            cv2.putText(
                layer,
                self.text,
                (x, y),
                self.font,
                self.font_scale,
                (*colour, 255),
                thickness + outline,
            )
        return layer


def _blend_premultiplied(background: CvImage, foreground: CvImage, alpha: CvImage) -> CvImage:
    """Composite premultiplied `foreground` over `background`, and return uint8 of their shape."""
    return (foreground + background * (1 - alpha / np.float32(255))).clip(0, 255).astype(np.uint8)
