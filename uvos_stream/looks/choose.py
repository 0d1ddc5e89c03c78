"""Choose: how likely each thing of one wide look is to be a subject."""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from uvos_stream.looks.prediction import sigmoid
from uvos_stream.looks.wide_look import WideLook
from uvos_stream.structures import (
    BoxXYXY,
    FloatArray,
    Mask,
    PatchPredictions,
    dilate_mask,
    resize_image,
)

MOVING_CUE = 75
"""A cue of this much is about half of one of its pixels from frame to frame."""
CREEPING_CUE, DISTANT = 28, 0.01
"""What is far off moves slowly. For a thing under this share of a fixed camera's frame, so little
is enough, where it is well above the rest of the picture."""
MIN_PROMINENT = 0.004
"""As a share of the frame. What is smaller must move, or be a person or an animal."""
NOTICED = 0.5
"""Those that the head rates far below this are onlookers. Before a mounted camera they must also
be in a crowd or far off: it rates the people who sit in a room as low, once someone walks by."""
CROWD_WIDTH, FAR_OFF = 0.55, 0.005
"""As shares of the frame's width, and of its area."""
CLEAR = 0.8
"""The finder is surer than this that what is in plain view is a thing."""
SMALL, UNDERRATED = 0.015, 1.35
"""The head underrates what moves and is small, such as a distant dog, or held, such as a racket."""
ONLOOKER, PEER = 0.2, 0.55
"""Before a moving camera: how a thing weighs beside the leading one, if it is either."""


class Chooser:
    """All its maps and masks have two cells to a patch."""

    def __init__(self, look: WideLook, patches: PatchPredictions, *, by_words: bool) -> None:
        self.fixed, self.mounted, self.by_words = look.camera.fixed, look.camera.mounted, by_words
        self.by_patch = sigmoid(look.logits[int(self.fixed)])
        size = (2 * self.by_patch.shape[1], 2 * self.by_patch.shape[0])
        thing, _, animate, nameable = sigmoid(patches.scores).T.reshape(4, *self.by_patch.shape)
        if by_words:
            self.by_patch = np.maximum(self.by_patch, nameable)
        self.salience, self.animate = resize_image(self.by_patch, size), resize_image(animate, size)
        self.thing = resize_image(np.maximum(thing, self.by_patch), size)
        self.speed = resize_image(look.cue[..., 0], size)
        self.moving = self.speed > MOVING_CUE

    def likelihoods(self, masks: Sequence[Mask]) -> list[float]:
        if self.by_words:  # Any thing may be one, until it is named.
            return [1.0] * len(masks)
        alone = [self._likelihood(mask) for mask in masks]
        if self.fixed or len(masks) < 2:
            return alone
        # A camera that moves follows something. What is far smaller, or at the edge, is behind it.
        weights = np.array(
            [_weight(mask) * likely for mask, likely in zip(masks, alone, strict=True)]
        )
        shares = ((weights / max(weights.max(), 1e-6) - ONLOOKER) / (PEER - ONLOOKER)).clip(0, 1)
        leading = np.any(
            [mask for mask, share in zip(masks, shares, strict=True) if share == 1] or masks, 0
        )
        held = dilate_mask(leading)
        likelihoods = []
        for mask, likely, share in zip(masks, alone, shares, strict=True):
            moves, touches = self.moving[mask].mean() > 0.7, (mask & held).any()
            gain = (
                UNDERRATED
                if moves and touches and share < 1 and not self._is_small_walker(mask)
                else 1
            )
            likelihoods.append(min(likely * (gain if moves or touches else float(share)), 1))
        return likelihoods

    def walks(self, mask: Mask) -> bool:
        """Whether a thing is a person or an animal that moves against the scene."""
        return bool(self.animate[mask].mean() > 0.5 and self.moving[mask].mean() > 0.5)

    def _likelihood(self, mask: Mask) -> float:
        """A fixed camera's subjects are also all the people, animals and things that move."""
        moving = self._creeping if self.fixed and mask.mean() < DISTANT else self.moving
        moves = min(2 * float(moving[mask].mean()), 1)
        animate = float(self.animate[mask].mean())
        prominent = min(float(mask.mean()) / MIN_PROMINENT, 1) * (
            0.6 if self._is_unclear(mask) else 1
        )
        salience = _upper_mean(self.salience[mask])
        salience = min(salience * (UNDERRATED if self._is_small_walker(mask) else 1), 1)
        passes = max(animate, moves) * min(1.3 * _upper_mean(self.thing[mask]), 1)
        if not self.mounted or self._looks_on(mask, moves):
            passes *= min(salience / NOTICED, 1)
        return max(salience * max(prominent, moves, animate), passes * self.fixed)

    def _is_small_walker(self, mask: Mask) -> bool:
        return bool(mask.mean() < SMALL) and self.walks(mask)

    def _is_unclear(self, mask: Mask) -> bool:
        """At the picture's side, a door may pass for a thing, and a coat for someone's back."""
        return _cut_off(mask) and _upper_mean(self.thing[mask]) < CLEAR

    def _looks_on(self, mask: Mask, moves: float) -> bool:
        """Whether something else leads, and a thing is in a crowd, far off or barely in view."""
        far_off = mask.mean() < FAR_OFF and moves < 0.5
        behind = far_off or self._is_unclear(mask) or self._crowd[mask].mean() > 0.5
        return bool(behind and self.salience.max() > NOTICED)

    @cached_property
    def _crowd(self) -> Mask:
        """People whom the head passes over, side by side across most of the picture."""
        people = (self.animate > 0.5) & (self.thing > 0.4)
        count, rows = cv2.connectedComponents(dilate_mask(people).view(np.uint8))
        idle = people & (self.salience < NOTICED)
        widths = np.array([(idle & (rows == n)).any(0).mean() for n in range(count)])
        return idle & (widths > CROWD_WIDTH)[rows.astype(int)]

    @cached_property
    def _creeping(self) -> Mask:
        return self.speed > np.clip(3 * np.percentile(self.speed, 90), CREEPING_CUE, MOVING_CUE)


def _weight(mask: Mask) -> float:
    """Its size, less for being off the middle, and less again for being cut off at the side."""
    box, width = BoxXYXY.from_mask(mask) or BoxXYXY.from_image(mask), mask.shape[1]
    off = abs(box.left + box.right - width) / width
    return float(mask.sum() ** 0.5 * min(1.7 - 1.4 * off, 1) * (0.7 if _cut_off(mask) else 1))


def _cut_off(mask: Mask) -> bool:
    return bool(mask[:, 0].any() != mask[:, -1].any())


def _upper_mean(values: FloatArray) -> float:
    """Without the lowest third, which in a small thing is mostly its blurred edge."""
    return float(np.sort(values)[len(values) // 3 :].mean())
