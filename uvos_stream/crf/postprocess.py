"""Conversion of a `MaskEstimate` to a `MaskRow`.

The steps are CRF refinement, upscaling to the full frame size, assignment of each pixel to one
subject, and run-length encoding.
"""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import cv2
import numpy as np

from uvos_stream.extras import require_extra
from uvos_stream.masks.row import BoxXYWH, MaskRow, Subject, compute_union_fields
from uvos_stream.settings import CrfSettings
from uvos_stream.structures import (
    BoxXYXY,
    CropLogits,
    FloatArray,
    FrameInfo,
    Mask,
    MaskEstimate,
    SubjectLogits,
    group_boxes,
    resize_image,
)
from uvos_stream.structures.rle import decode_rle, encode_rle_patch

BACKGROUND_LOGIT = -4.0
CONTEXT_PIXELS = 10
"""The margin of the CRF's input around the pixels whose logit is above `BACKGROUND_LOGIT`."""
PADDING_LOGIT = -12.0
DENSE_BUILD_INSTRUCTION = "build pydensecrf2 as described in docs/deployment.md, then "


def check_backend(settings: CrfSettings) -> None:
    if settings.backend == "dense":
        require_extra(
            "crf.backend=dense", "dense", "pydensecrf", command_prefix=DENSE_BUILD_INSTRUCTION
        )


def to_row(estimate: MaskEstimate, video: str, settings: CrfSettings) -> MaskRow:
    """Refine `estimate` and return it as a row of `video`, with track keys as the subject ids."""
    info = estimate.info
    crop = estimate.crop
    subjects = (
        sorted(_iter_refined_subjects(crop, info, settings), key=lambda subject: subject.id)
        if crop
        else []
    )
    union_fields = compute_union_fields(subjects, info.height, info.width)
    if subjects:
        union_fields["score"] *= estimate.coverage
    return MaskRow(
        video=video,
        frame=info.frame,
        pts=info.pts,
        time_s=info.time_s,
        height=info.height,
        width=info.width,
        **union_fields,
        presence=estimate.presence,
        cut=info.cut,
        subjects=tuple(subjects),
    )


def _iter_refined_subjects(
    crop: CropLogits, info: FrameInfo, settings: CrfSettings
) -> Iterator[Subject]:
    """Yield the subjects of `crop` whose refined full-size masks are not empty.

    Subjects whose boxes overlap are refined as one mask, so that no gap appears between them.
    """
    candidates = [
        candidate for subject in crop.subjects if (candidate := _resize_and_trim_logits(subject))
    ]
    groups = group_boxes([candidate.box for candidate in candidates], BoxXYXY.has_overlap)
    transparent_mask = (
        decode_rle(info.transparent_rle, info.height, info.width)
        if groups and info.transparent_rle
        else None
    )
    for members in ([candidates[index] for index in group] for group in groups):
        box = reduce(BoxXYXY.compute_union, (member.box for member in members))
        layers = np.full((len(members), box.height, box.width), PADDING_LOGIT, np.float32)
        for layer, member in zip(layers, members, strict=True):
            member.box.shift_edges(-box.left, -box.top).crop_image(layer)[:] = member.logits
        union_logits = layers[0] if len(members) == 1 else _compute_union_logits(layers)
        if settings.backend != "none":
            backend = importlib.import_module(f"uvos_stream.crf.{settings.backend}")
            union_logits = backend.refine_logits(
                box.shift_edges(-crop.box.left, -crop.box.top).crop_image(crop.pixels), union_logits
            )
        output_box = box.rescale_edges(crop.frame_box, BoxXYXY(0, 0, info.width, info.height))
        for member, mask in zip(
            members, _partition_union(union_logits, layers, output_box), strict=True
        ):
            if transparent_mask is not None:
                mask &= ~output_box.crop_image(transparent_mask)
            if mask_box := BoxXYXY.from_mask(mask):
                x, y = mask_box.shift_edges(*output_box[:2])[:2]
                rle = encode_rle_patch(mask_box.crop_image(mask), x, y, info.height, info.width)
                area = int(np.count_nonzero(mask))
                bbox = BoxXYWH(x, y, mask_box.width, mask_box.height)
                yield Subject(
                    member.key, rle, area, bbox, member.score, member.label, info.height, info.width
                )


def _resize_and_trim_logits(subject: SubjectLogits) -> SubjectLogits | None:
    """Return `subject` at the decoded frame's resolution, cropped to its possible foreground.

    Return None if no logit is above `BACKGROUND_LOGIT`.
    """
    logits = resize_image(subject.logits, (subject.box.width, subject.box.height))
    region = BoxXYXY.from_mask(logits > BACKGROUND_LOGIT)
    if not region:
        return None
    region = region.expand_edges(
        CONTEXT_PIXELS, CONTEXT_PIXELS, CONTEXT_PIXELS, CONTEXT_PIXELS
    ).clamp_edges(BoxXYXY.from_image(logits))
    return replace(
        subject, box=region.shift_edges(*subject.box[:2]), logits=region.crop_image(logits)
    )


def _compute_union_logits(layers: FloatArray) -> FloatArray:
    """Return the (H, W) logits of the union of mutually exclusive (N, H, W) logit `layers`."""
    probability = (
        (1 / (1 + np.exp(-layers.clip(PADDING_LOGIT, -PADDING_LOGIT)))).sum(0).clip(max=0.9999)
    )
    return np.log(probability / (1 - probability))


def _partition_union(
    union_logits: FloatArray, layers: FloatArray, output_box: BoxXYXY
) -> Iterator[Mask]:
    """Assign each foreground pixel of (H, W) `union_logits` to the layer with the highest logit.

    `layers` has shape (N, H, W). Return N disjoint masks, resized to the size of `output_box`.
    """
    size = (output_box.width, output_box.height)
    foreground = cv2.resize(union_logits, size) > 0
    max_logits = cv2.resize(layers[0], size) if len(layers) > 1 else None
    layer_indices = np.zeros(foreground.shape, np.uint8)
    for index, layer in enumerate(layers[1:], 1):
        assert max_logits is not None
        logits = cv2.resize(layer, size)
        np.putmask(layer_indices, logits > max_logits, index)
        np.maximum(max_logits, logits, out=max_logits)
    return (foreground & (layer_indices == index) for index in range(len(layers)))
