"""From a hint to the mask of the thing that it means."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np

from uvos_stream.hints import Hint
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.models.sam_predictor import Point, SamPredictor
from uvos_stream.structures import BoxXYXY, Mask, compute_iou, compute_overlap_ratio, resize_image

SMALL = 0.08
"""A thing whose box is under this share of the frame's long side is outlined again in a crop."""
KEPT_CROPS = 4


class Picker:
    """For one frame, whose encodings it keeps for further clicks. Masks are of its pixels."""

    def __init__(
        self, promptable: Callable[[], SamPredictor], frame: RoiFrame, things: Sequence[Mask]
    ) -> None:
        self.frame, self._promptable, self._things = frame, promptable, things
        self._encoded: dict[BoxXYXY, Any] = {}
        self._full = BoxXYXY(0, 0, frame.info.width, frame.info.height)

    def pick(self, hint: Hint, current: Mask | None, others: Sequence[Point] = ()) -> Mask:
        """`current` is the subject's mask so far, if it has one here. The result may be empty.

        `others` are the clicks on other subjects in this frame.
        """
        frame = self.frame
        points, not_points = (
            list(map(self._placed, each)) for each in (hint.points, hint.not_points)
        )
        box = hint.xyxy and hint.xyxy.rescale_edges(self._full, frame.decoded)
        box = box and box.shift_edges(-frame.roi.left, -frame.roi.top).clamp_edges(frame.bounds)
        mask = np.zeros(frame.pixels.shape[:2], bool) if current is None else current
        if hint.mask:
            shares = resize_image(hint.mask.to_mask().astype(np.float32), frame.decoded[2:])
            mask = frame.roi.crop_image(shares) >= max(shares.max() / 2, 1e-6)
        if box or (points and not hint.mask):
            mask = self._whole(points, not_points, box, current)
            if taken := [one for one in map(self._placed, others) if _at(mask, one)]:
                not_points += taken
                mask = self._whole(points, not_points, box, current)
        for point in points:
            if not _at(mask, point):
                mask = mask | self._whole([point], not_points, None, None)
        for point in not_points:
            if _at(mask, point):
                mask = _without(mask, self._part(point, points, mask))
        return mask

    def _placed(self, point: Point) -> Point:
        decoded, roi = self.frame.decoded, self.frame.roi
        x, y = np.multiply(point, decoded[2:]) / self._full[2:] - roi[:2]
        return min(max(x, 0), roi.width - 1), min(max(y, 0), roi.height - 1)

    def _whole(
        self,
        points: Sequence[Point],
        not_points: Sequence[Point],
        box: BoxXYXY | None,
        current: Mask | None,
    ) -> Mask:
        """SAM offers a part, a thing and a group. The finder knows which is the whole thing."""
        bounds = self.frame.bounds
        things = [resize_image(one.astype(np.float32), bounds[2:]) > 0.5 for one in self._things]
        known = [
            one
            for one in things
            if not points or any(_at(one, point) for point in points)
            if not any(_at(one, point) for point in not_points)
        ]

        def worth(mask: Mask, iou: float) -> float:
            wrong = sum(not _at(mask, one) for one in points)
            wrong += sum(_at(mask, one) for one in not_points)
            fit = max((compute_iou(mask, one) for one in known), default=0)
            size = 1.5 * min(mask.mean(), 0.1) ** 0.25
            if box and (own := BoxXYXY.from_mask(mask)):
                size = 2 * own.clamp_edges(box).area / own.compute_union(box).area
            kept = 0 if current is None else compute_iou(mask, current)
            return iou + 0.5 * fit + size + 0.3 * kept - wrong

        def best(crop: BoxXYXY, like: Mask | None = None) -> Mask:
            inside = [one for one in not_points if _within(one, crop)]
            boxes = [box]
            if not box and (whole := known if like is None else [like]):
                # A click on a shirt often gives only the shirt. The thing's box gives the rest, and
                # is enough for a further click, which someone is waiting for.
                further = current is not None and len(points) > 1
                boxes = [*([] if further else boxes), BoxXYXY.from_mask(np.any(whole, 0))]
            offers = [offer for one in boxes for offer in self._offers(crop, points, inside, one)]
            return max(
                offers,
                key=lambda one: worth(*one) + (0 if like is None else compute_iou(one[0], like)),
            )[0]

        mask = best(bounds)
        extent = box or BoxXYXY.from_mask(mask)
        for x, y in points:
            point = BoxXYXY(int(x), int(y), int(x) + 1, int(y) + 1)
            extent = extent.compute_union(point) if extent else point
        if extent and max(extent.width, extent.height) < SMALL * max(bounds[2:]):
            mask = best(self._crop_around(extent), mask)
        return mask

    def _part(self, point: Point, points: Sequence[Point], mask: Mask) -> Mask:
        """The thing or the part at a point that is wrongly in `mask`."""
        offers = self._offers(self.frame.bounds, [point], points, None)
        parts = [
            (compute_overlap_ratio(mask, one) ** 0.25 + iou, n)
            for n, (one, iou) in enumerate(offers)
            if compute_overlap_ratio(mask, one) < 0.75
            and not any(_at(one, kept) for kept in points)
        ]
        return offers[max(parts)[1]][0] if parts else min((one for one, _ in offers), key=np.sum)

    def _crop_around(self, extent: BoxXYXY) -> BoxXYXY:
        """One that is encoded already, if it will do."""
        bounds = self.frame.bounds
        for crop in self._encoded:
            if crop != bounds and crop.compute_union(extent) == crop:
                return crop
        reach = max(0.75 * max(extent.width, extent.height), 48)
        return extent.expand_edges(reach, reach, reach, reach).clamp_edges(bounds)

    def _offers(
        self,
        crop: BoxXYXY,
        points: Sequence[Point],
        not_points: Sequence[Point],
        box: BoxXYXY | None,
    ) -> list[tuple[Mask, float]]:
        model, pixels = self._promptable(), self.frame.pixels
        if crop not in self._encoded:
            for old in [one for one in self._encoded if one != self.frame.bounds][:-KEPT_CROPS]:
                del self._encoded[old]
            self._encoded[crop] = model.encode_image(crop.crop_image(pixels))
        logits, ious = model.predict_masks(self._encoded[crop], crop, points, not_points, box)
        masks = np.zeros((len(logits), *pixels.shape[:2]), bool)
        for mask, layer in zip(masks, logits, strict=True):
            crop.crop_image(mask)[:] = cv2.resize(layer, (crop.width, crop.height)) > 0
        return list(zip(masks, ious.tolist(), strict=True))


def _at(mask: Mask, point: Point) -> bool:
    return bool(mask[int(point[1]), int(point[0])])


def _within(point: Point, box: BoxXYXY) -> bool:
    return box.left <= point[0] < box.right and box.top <= point[1] < box.bottom


def _without(mask: Mask, part: Mask) -> Mask:
    """Nor the thin rim that the two outlines leave between them."""
    near = cv2.dilate(part.view(np.uint8), np.ones((9, 9), np.uint8)) > 0
    rest = (mask & ~part).view(np.uint8)
    solid = cv2.morphologyEx(rest, cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
    return np.where(near, solid, rest) > 0
