"""The loss functions of the RGBL and MANet papers.

Each returns one value per view, so the total does not depend on how a batch is partitioned.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from uvos_stream.models.centre import CentrePrediction
from uvos_stream.models.layers import make_coordinate_grid

MIN_IOU = 0.7
"""CenterNet's minimum box overlap, which determines the radius of the Gaussian target."""


def compute_mask_boxes(mask: Tensor) -> Tensor:
    """Return the boxes (B, 4) of `mask` (B, H, W) as centre x, centre y, width and height.

    The values are fractions of the view size, and are zero for an empty mask.
    """
    extents = []
    for projection in (mask.amax(1), mask.amax(2)):
        start = projection.argmax(1)
        end = projection.shape[1] - projection.flip(1).argmax(1)
        extents.append(torch.stack([(start + end) / 2, end - start], 1) / projection.shape[1])
    return torch.stack(extents, 2).flatten(1) * mask.amax((1, 2))[:, None]


def compute_centre_targets(boxes: Tensor, feature_map: Tensor) -> Tensor:
    """Return CenterNet's truncated Gaussians (B, 1, h, w) for `boxes` (B, 4).

    `feature_map` (_, _, h, w) sets the grid. Each target is exactly 1 at the cell of its centre.
    """
    grid_size = boxes.new_tensor([feature_map.shape[3], feature_map.shape[2]])
    width, height = (boxes[:, 2:] * grid_size).unbind(1)
    # This is always the smallest of CenterNet's three radii. `b` is its quadratic's coefficient.
    b = -2 * MIN_IOU * (width + height)
    radius = ((b + (b**2 - 16 * MIN_IOU * (MIN_IOU - 1) * width * height).sqrt()) / 2).floor()
    radius = radius.clamp(min=0)[:, None, None, None]
    centre = torch.minimum((boxes[:, :2] * grid_size).floor(), grid_size - 1)
    offset = (make_coordinate_grid(feature_map) * grid_size[:, None, None]).floor() - centre[
        ..., None, None
    ]
    gaussian = (-offset.square().sum(1, keepdim=True) / (2 * ((2 * radius + 1) / 6) ** 2)).exp()
    is_within_radius = offset.abs().amax(1, keepdim=True) <= radius
    return gaussian * is_within_radius * (boxes[:, 2] > 0)[:, None, None, None]


def compute_centre_loss(centres: CentrePrediction, boxes: Tensor) -> Tensor:
    """Return the loss (B,) of `centres` against the ground-truth `boxes` (B, K, 4).

    It is RGBL's eq. 7, averaged over the heatmaps, plus an L1 loss on the box sizes.
    """
    box_targets = compute_centre_targets(boxes.flatten(0, 1), centres.sizes[:1]).unflatten(
        0, boxes.shape[:2]
    )
    target = box_targets.amax(1)
    box_count = (boxes[..., 2] > 0).sum(1).clamp(min=1)
    logits = torch.stack(centres.heatmaps).float()
    probability = logits.sigmoid()
    positive_term = (1 - probability) ** 2 * F.logsigmoid(logits)
    negative_term = (1 - target) ** 4 * probability**2 * F.logsigmoid(-logits)
    focal_loss = -torch.where(target == 1, positive_term, negative_term).sum((2, 3, 4)).mean(0)
    size_error = (centres.sizes.float()[:, None] - boxes[..., 2:, None, None]).abs() * box_targets
    size_loss = (size_error.sum((2, 3, 4)) / box_targets.sum((2, 3, 4)).clamp(min=1)).sum(1)
    return (focal_loss + 4 * size_loss) / box_count


def compute_boundary_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Return RGBL's eq. 8 (B,) for the boundary `logits` (B, 1, h, w) and `mask` (B, H, W).

    A cell is on the boundary if it contains both foreground and background.
    """
    coverage = F.adaptive_avg_pool2d(mask[:, None], (logits.shape[2], logits.shape[3]))
    target = ((coverage > 0.01) & (coverage < 0.99)).float()
    cross_entropy = F.binary_cross_entropy_with_logits(logits.float(), target, reduction="none")
    return cross_entropy.mean((1, 2, 3))


def compute_mask_loss(logits: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    """Return RGBL's eq. 9 (B,): the mean cross-entropy of `logits` against `mask`.

    `logits`, `mask` and the per-pixel `weights` have shape (B, H, W).
    """
    return compute_masked_mean(
        F.binary_cross_entropy_with_logits(logits, mask, reduction="none"), weights
    )


def compute_weighted_mask_loss(logits: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    """Return MANet's eq. 6 (B,): class-balanced cross-entropy plus L1, for (B, H, W) inputs.

    `eta` is clamped away from 0 and 1, where the cross-entropy of an empty or full `mask` vanishes.
    """
    eta = compute_masked_mean(mask, weights).clamp(0.02, 0.98)[:, None, None]
    cross_entropy = F.binary_cross_entropy_with_logits(logits, mask, reduction="none")
    class_weight = (1 - eta) * mask + eta * (1 - mask)
    return compute_masked_mean(
        0.8 * class_weight * cross_entropy + (logits.sigmoid() - mask).abs(), weights
    )


MASK_LOSSES = {"rgbl": compute_mask_loss, "manet": compute_weighted_mask_loss}


def compute_soft_iou(prediction: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
    """Return the IoU (B,) of the probabilities `prediction` and `mask`, weighted by `weights`.

    All inputs have shape (B, H, W). Two empty masks have an IoU of 1.
    """
    prediction = prediction * weights
    intersection = (prediction * mask).sum((1, 2))
    return (intersection + 1) / (
        prediction.sum((1, 2)) + (mask * weights).sum((1, 2)) - intersection + 1
    )


def compute_masked_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean (B,) of `values` (B, H, W), weighted by `weights` of the same shape."""
    return (values * weights).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1)
