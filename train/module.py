"""Training modules, which wrap a network and return a loss and an IoU for each view of a batch."""

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.labels.mask_file import VOID_ID
from uvos_stream.models.head import HeadEncoding
from uvos_stream.models.network import Network
from uvos_stream.models.propagator import MaskPropagator
from uvos_stream.structures import WarpedMasks
from uvos_stream.train import losses
from uvos_stream.train.batches import (
    Batch,
    SeededClip,
    augment_clip,
    build_batch,
    build_clip_edges,
    dequantise_features,
)
from uvos_stream.train.recipe import Recipe
from uvos_stream.train.sample_cache import Sample

CENTRE_WEIGHT_FROZEN = 0.05
"""The weight of the centre loss with a frozen encoder.

At the paper's weight of 1, the heatmaps would use most of a small head's capacity.
"""
PRESENCE_WEIGHT = 0.2


class SegmentationModule(nn.Module):
    """The training module of a model that predicts one foreground mask."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe

    @staticmethod
    def collate_clips(clips: list[SeededClip], recipe: Recipe) -> Batch:
        samples = [sample for clip in clips for sample in augment_clip(clip)]
        return build_batch(samples, [build_clip_edges(clip, recipe) for clip in clips])[0]

    def forward(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        """Return the loss (N,) and the IoU (N,) of the N views in `batch`.

        `progress` is the fraction of the training steps that is complete.
        """
        head = self.network.head
        groups = batch.groups
        use_ground_truth_boxes = self.training and progress < self.recipe.true_regions
        encodings = [
            self._encode_group(group, use_ground_truth_boxes=use_ground_truth_boxes)
            for group in groups
        ]
        memories = torch.cat([encoding.memory for encoding in encodings])
        group_sizes = [len(group["truth"]) for group in groups]
        contexts = head.compute_context(memories, batch.edges).split(group_sizes)
        results = [
            self._compute_group_loss(*inputs)
            for inputs in zip(groups, encodings, contexts, strict=True)
        ]
        return torch.cat([loss for loss, _ in results]), torch.cat([iou for _, iou in results])

    def _encode_group(self, group: Sample, *, use_ground_truth_boxes: bool) -> HeadEncoding:
        trunk = self.network.trunk
        features = trunk(group["pixels"]) if trunk else dequantise_features(group["features"])
        boxes = None
        if use_ground_truth_boxes:
            boxes = losses.compute_mask_boxes(_build_targets(group)[0])
            boxes = (boxes + group["jitter"] * boxes[:, 2:].repeat(1, 2))[:, None]
        return self.network.head.encode_features(features, group["motion"], boxes)

    def _compute_group_loss(
        self, group: Sample, encoding: HeadEncoding, context: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Decode the B views of `group`, and return their loss (B,) and IoU (B,)."""
        architecture = self.network.architecture
        logits, presence_logits = self.network.head.decode_mask(
            encoding.state, context, group["pixels"], group["norm_xyxy"]
        )
        with torch.autocast(logits.device.type, enabled=False):
            mask, valid_mask = _build_targets(group)
            is_present = mask.amax((1, 2))
            loss = losses.MASK_LOSSES[architecture.name](logits, mask, valid_mask)
            iou_loss = 1 - losses.compute_soft_iou(logits.sigmoid(), mask, valid_mask)
            loss = loss + self.recipe.overlap_weight * is_present * iou_loss
            presence_loss = F.binary_cross_entropy_with_logits(
                presence_logits, is_present, reduction="none"
            )
            loss = loss + PRESENCE_WEIGHT * presence_loss
            if encoding.centres:
                centre_weight = CENTRE_WEIGHT_FROZEN if architecture.has_frozen_encoder else 1
                boxes = losses.compute_mask_boxes(mask)[:, None]
                loss = loss + centre_weight * losses.compute_centre_loss(encoding.centres, boxes)
            if encoding.boundary is not None:
                loss = loss + losses.compute_boundary_loss(encoding.boundary, mask)
            predicted_mask = (logits > 0) & (presence_logits > 0)[:, None, None]
            return loss, losses.compute_soft_iou(predicted_mask.float(), mask, valid_mask)


class PropagationModule(nn.Module):
    """The training module of the mask propagator."""

    def __init__(self, network: MaskPropagator) -> None:
        super().__init__()
        self.network = network

    @staticmethod
    def collate_clips(clips: list[SeededClip], recipe: Recipe) -> Batch:
        samples = [_flip_sample(sample, clip.rng) for clip in clips for sample in clip.samples]
        return build_batch(samples, [torch.eye(len(samples))])[0]

    def forward(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        """Return the loss (N,) and the IoU (N,) of the N views in `batch`."""
        group_losses = []
        group_ious = []
        for group in batch.groups:
            logits = self.network(*(group[name] for name in WarpedMasks.__slots__))
            mask, valid_mask = _build_targets(group)
            iou_loss = 1 - losses.compute_soft_iou(logits.sigmoid(), mask, valid_mask)
            group_losses.append(2 * losses.compute_mask_loss(logits, mask, valid_mask) + iou_loss)
            group_ious.append(losses.compute_soft_iou((logits > 0).float(), mask, valid_mask))
        return torch.cat(group_losses), torch.cat(group_ious)


def _build_targets(group: Sample) -> tuple[Tensor, Tensor]:
    """Return the ground-truth mask and the non-void mask of `group`, both as (B, H, W) floats."""
    return (group["truth"] == 1).float(), (group["truth"] != VOID_ID).float()


def _flip_sample(sample: Sample, rng: Generator | None) -> Sample:
    """Return `sample` randomly flipped in height, width and time, or unflipped if `rng` is None.

    Vertical flips and time reversal are valid because the propagator uses no object semantics.
    """
    sample = sample | {"logits": sample["logits"].float()}
    if not rng:
        return sample
    spatial_axes = [axis for axis in (0, 1) if rng.random() < 0.5]
    time_axes = [0] if rng.random() < 0.5 else []
    pair_axes = time_axes + [1 + axis for axis in spatial_axes]
    return {
        **{key: sample[key].flip(spatial_axes) for key in ("pixels", "truth")},
        **{key: sample[key].flip(pair_axes) for key in ("warped", "logits")},
        "fraction": 1 - sample["fraction"] if time_axes else sample["fraction"],
    }
