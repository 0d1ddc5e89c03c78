"""The training module of an instance model: the selection, instance and mask tracking losses."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.looks.view import PATCH
from uvos_stream.models.instance_head import Appearance, compute_instance_logits
from uvos_stream.models.layers import make_coordinate_grid
from uvos_stream.models.network import Network
from uvos_stream.models.tracking_head import MaskTrackingHead
from uvos_stream.structures.view import compute_kernel_centres
from uvos_stream.train import losses
from uvos_stream.train.batches import Batch, dequantise_features
from uvos_stream.train.instance_batch import collate_instance_clips
from uvos_stream.train.module import CENTRE_WEIGHT_FROZEN
from uvos_stream.train.recipe import Recipe
from uvos_stream.train.sample_cache import Sample


class InstanceSegmentationModule(nn.Module):
    collate_clips = staticmethod(collate_instance_clips)

    def __init__(self, network: Network, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe

    def forward(self, batch: Batch, progress: float) -> tuple[Tensor, Tensor]:
        """Return the loss (N,) and the IoU (N,) of the N views in `batch`.

        A view's IoU is the mean over its tracking prompts, or its selection IoU if it has none.
        With `recipe.choice_only`, the results cover only the detection views.
        """
        groups = [
            group | {"features": dequantise_features(group["features"])} for group in batch.groups
        ]
        loss, selection_iou = self._compute_selection_loss(groups, batch.edges)
        if self.recipe.choice_only:
            is_detection_view = torch.cat([group["wide"] for group in groups])
            return loss[is_detection_view], selection_iou[is_detection_view]
        assert self.network.finder
        assert self.network.follower
        appearances = [self.network.finder(group["features"]) for group in groups]
        with torch.autocast(loss.device.type, enabled=False):
            loss = loss + torch.cat(
                list(map(_compute_instance_loss, appearances, groups, strict=True))
            )
        max_patch_count = max(appearance.keys.shape[1] for appearance in appearances)
        keys = torch.cat(
            [
                F.pad(appearance.keys, (0, 0, 0, max_patch_count - appearance.keys.shape[1]))
                for appearance in appearances
            ]
        )
        iou_sums = torch.zeros_like(selection_iou)
        prompt_counts = torch.zeros_like(selection_iou)
        group_offset = 0
        for appearance, group, prompts in zip(appearances, groups, batch.prompts, strict=True):
            if prompts:
                prompt_losses, prompt_ious = _compute_tracking_loss(
                    self.network.follower, appearance, group["valid_fraction"], keys, prompts
                )
                view_indices = prompts["row"] + group_offset
                loss = loss.index_add(0, view_indices, prompt_losses)
                iou_sums.index_add_(0, view_indices, prompt_ious)
                prompt_counts.index_add_(0, view_indices, torch.ones_like(prompt_ious))
            group_offset += len(appearance.keys)
        return loss, torch.where(
            prompt_counts > 0, iou_sums / prompt_counts.clamp(min=1), selection_iou
        )

    def _compute_selection_loss(self, groups: list[Sample], edges: Tensor) -> tuple[Tensor, Tensor]:
        """Return the selection head's loss (N,) and IoU (N,) for the N views in `groups`.

        `edges` is their (N, N) adjacency matrix. The head runs only on detection views, so a crop
        view has a loss of 0 and an IoU of 1.
        """
        head = self.network.head
        is_detection_view = torch.cat([group["wide"] for group in groups])
        detection_groups = [
            {name: tensor[rows] for name, tensor in group.items()}
            for group in groups
            if len(rows := group["wide"].nonzero()[:, 0])
        ]
        encodings = [
            head.encode_features(group["features"], group["motion"]) for group in detection_groups
        ]
        memories = torch.cat([encoding.memory for encoding in encodings])
        group_sizes = [len(encoding.memory) for encoding in encodings]
        contexts = head.compute_context(
            memories, edges[is_detection_view][:, is_detection_view]
        ).split(group_sizes)
        group_losses = []
        group_ious = []
        for group, encoding, context in zip(detection_groups, encodings, contexts, strict=True):
            logits, _ = head.decode_mask(
                encoding.state, context, group["pixels"], group["norm_xyxy"]
            )
            with torch.autocast(logits.device.type, enabled=False):
                logits, target, weights = (
                    tensor.flatten(1, 2)
                    for tensor in (logits, group["selection"], group["selection_weight"])
                )
                loss = 2 * losses.compute_mask_loss(logits, target, weights)
                iou_loss = 1 - losses.compute_soft_iou(logits.sigmoid(), target, weights)
                loss = loss + 0.5 * self.recipe.overlap_weight * iou_loss
                if encoding.centres:
                    centre_loss = losses.compute_centre_loss(encoding.centres, group["boxes"])
                    loss = loss + CENTRE_WEIGHT_FROZEN * centre_loss
                if encoding.boundary is not None:
                    union_mask = group["seed_masks"].amax(1)
                    loss = loss + 0.2 * losses.compute_boundary_loss(encoding.boundary, union_mask)
                group_losses.append(loss)
                group_ious.append(losses.compute_soft_iou((logits > 0).float(), target, weights))
        zeros = torch.zeros_like(is_detection_view, dtype=torch.float32)
        detection_indices = (is_detection_view.nonzero()[:, 0],)
        return (
            zeros.index_put(detection_indices, torch.cat(group_losses)),
            (zeros + 1).index_put(detection_indices, torch.cat(group_ious)),
        )


def _compute_shape_loss(logits: Tensor, target: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cross-entropy plus soft IoU loss (B,) of `logits`, and their binary IoU (B,).

    All inputs have shape (B, H, W). `target` is the fraction of each cell that the instance covers.
    """
    is_present = target.amax((1, 2)) > 0
    probability = logits.sigmoid() * weights
    intersection = torch.minimum(probability, target)
    union = torch.maximum(probability, target)
    iou_loss = 1 - (intersection.sum((1, 2)) + 0.1) / (union.sum((1, 2)) + 0.1)
    loss = 2 * losses.compute_mask_loss(logits, target, weights) + is_present * iou_loss
    with torch.no_grad():
        iou = losses.compute_soft_iou((logits > 0).float(), (target > 0.5).float(), weights)
    return loss, iou


def _compute_instance_loss(appearance: Appearance, group: Sample) -> Tensor:
    """Return the loss (B,) of the instance head's output `appearance` for the views of `group`."""
    seeds = group["seeds"][..., None]
    masks = group["seed_masks"]
    kernels = appearance.kernels.gather(1, seeds.expand(-1, -1, appearance.kernels.shape[2]))
    weights = group["valid_fraction"][:, None].expand_as(masks)
    loss_inputs = (compute_instance_logits(kernels, appearance.embedding), masks, weights)
    shape_loss, iou = (
        result.view(len(masks), -1)
        for result in _compute_shape_loss(*(tensor.flatten(0, 1) for tensor in loss_inputs))
    )
    iou_logits = appearance.scores[..., 1:2].gather(1, seeds)[..., 0]
    score_loss = F.binary_cross_entropy_with_logits(iou_logits, iou, reduction="none")
    coordinates = make_coordinate_grid(masks).flatten(2).transpose(1, 2)[:, None] - 0.5
    density = (masks / masks.sum((2, 3), keepdim=True).clamp(min=1e-3)).flatten(2)[..., None]
    centroid = (density * coordinates).sum(2)
    radius = (density * (coordinates - centroid[:, :, None]).square()).sum((2, 3)).sqrt() + 0.05
    predicted_centres = compute_kernel_centres(appearance.kernels).gather(
        1, seeds.expand(-1, -1, 2)
    )
    centre_error = (predicted_centres - centroid).abs().sum(2) / radius
    # Multi-instance images are rare, and only they supervise instance separation: weight them 2x.
    multi_instance_weight = 1 + (
        (masks.amax(1, keepdim=True) - masks).sum((2, 3)) > masks.sum((2, 3)) / 4
    )
    objectness_logits, _, animate_logits, nameable_logits = (
        scores.view_as(group["objectness"]) for scores in appearance.scores.unbind(2)
    )
    return (
        (multi_instance_weight * (shape_loss + 0.6 * centre_error) + 0.3 * score_loss).mean(1)
        * (masks.amax((1, 2, 3)) > 0)
        + losses.compute_mask_loss(
            objectness_logits, group["objectness"], group["objectness_weight"]
        )
        + 0.2
        * losses.compute_mask_loss(animate_logits, group["is_animate"], group["animate_weight"])
        + 0.5
        * losses.compute_mask_loss(nameable_logits, group["nameable"], group["nameable_weight"])
    )


def _compute_tracking_loss(
    tracking_head: MaskTrackingHead,
    appearance: Appearance,
    valid_fraction: Tensor,
    keys: Tensor,
    prompts: Sample,
) -> tuple[Tensor, Tensor]:
    """Return the loss (P,) and the IoU (P,) of `tracking_head` on the P `prompts` of one group.

    `valid_fraction` (B, 2h, 2w) belongs to the group. `keys` (N, max_patch_count, KEY_DIM) covers
    the entire batch, because a reference view may be in another group.
    """
    rows = prompts["row"]
    target_mask = prompts["target_mask"]
    references = [
        (keys.index_select(0, view_indices), patch_coverage)
        for view_indices, patch_coverage in zip(
            prompts["references"].T, prompts["patch_coverage"], strict=True
        )
    ]
    prompt_appearance = Appearance(*(tensor.index_select(0, rows) for tensor in appearance))
    hidden_features, logits, scores = tracking_head(prompt_appearance, prompts["prior"], references)
    if "edge_indices" in prompts:
        edge_crops = (
            _gather_edge_crops(hidden_features, 1, prompts),
            _gather_edge_crops(logits, 2, prompts),
        )
        refined_logits = tracking_head.refine_mask(*edge_crops, prompts["edge_pixels"])
    with torch.autocast(keys.device.type, enabled=False):
        loss, iou = _compute_shape_loss(logits[:, 0], target_mask, valid_fraction[rows])
        is_present = (target_mask.amax((1, 2)) > 0).float()
        score_targets = torch.stack([iou * is_present, is_present], 1)
        score_loss = F.binary_cross_entropy_with_logits(scores, score_targets, reduction="none")
        loss = 0.7 * (loss + 0.3 * score_loss.sum(1))
        if "edge_indices" in prompts:
            edge_targets = (prompts[name].float() for name in ("edge_target", "edge_valid"))
            loss = loss.index_add(
                0, prompts["edge_indices"], _compute_shape_loss(refined_logits, *edge_targets)[0]
            )
    return loss, iou


def _gather_edge_crops(feature_maps: Tensor, scale: int, prompts: Sample) -> Tensor:
    """Return the E edge crops of `prompts` from `feature_maps` (P, C, `scale` * h, `scale` * w).

    The result has shape (E, C, crop_height, crop_width), with `scale` cells per patch side.
    """
    y, x = (
        scale * start[:, None]
        + torch.arange(scale * pixel_count // PATCH, device=feature_maps.device)
        for start, pixel_count in zip(
            prompts["edge_corner"].T, prompts["edge_target"].shape[1:], strict=True
        )
    )
    cell_indices = (
        prompts["edge_indices"][:, None, None] * feature_maps.shape[2] + y[..., None]
    ) * feature_maps.shape[3]
    cell_indices = cell_indices + x[:, None]
    cells = feature_maps.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cell_indices.flatten())
    return cells.view(*cell_indices.shape, -1).permute(0, 3, 1, 2)
