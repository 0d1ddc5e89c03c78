"""Segmentation of one tracked instance in a view, from appearance only.

The instance is specified by a prior mask of its expected location, and by two reference views with
known masks. Each reference is paired with the current view, as MANet pairs a frame with its
reference frame.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.instance_head import Appearance, compute_instance_logits
from uvos_stream.models.layers import EdgeRefiner, make_conv, to_maps, to_tokens

INVERSE_TEMPERATURE = 24.0
"""The scale of the cosine similarity between keys."""


def match_keys(keys: Tensor, reference_keys: Tensor, patch_coverage: Tensor) -> Tensor:
    """Match `keys` (B, hw, K) against `reference_keys` (B, n, K), and return features (B, hw, 3).

    The channels are the soft fraction of a patch's matches that are foreground, and the soft
    maximum similarities to the foreground and to the background.

    `patch_coverage` (B, n, 2) is the foreground and background fraction of each reference patch.
    Both are 0 for padding, so references of any size can be batched and a reference can be absent.
    """
    with torch.autocast(keys.device.type, enabled=False):
        # (B, hw, n)
        affinity = (INVERSE_TEMPERATURE * keys.float()) @ reference_keys.float().transpose(1, 2)
        log_mass = (affinity.exp() @ patch_coverage.float() + 1).log()  # (B, hw, 2)
    return torch.cat([((log_mass[..., :1] - log_mass[..., 1:]) / 2).sigmoid(), log_mass / 8 - 2], 2)


def _compute_consensus_mask(appearance: Appearance, weights: Tensor) -> Tensor:
    """Return the mask of the mean kernel of the patches, weighted by `weights` (B, 1, h, w).

    The mask is in [-1, 1], and is pixel-unshuffled from (B, 1, 2h, 2w) to (B, 4, h, w).
    """
    weights = to_tokens(weights.float()).square() * (appearance.scores[..., 1:2].sigmoid() + 0.05)
    kernel = (weights * appearance.kernels).sum(1, keepdim=True) / (
        weights.sum(1, keepdim=True) + 1e-3
    )
    return F.pixel_unshuffle((compute_instance_logits(kernel, appearance.embedding) / 4).tanh(), 2)


def _compute_weighted_mean(maps: Tensor, weights: Tensor) -> Tensor:
    """Return the spatial mean (B, C, 1, 1) of `maps` (B, C, h, w) under `weights` (B, 1, h, w)."""
    weights = weights.float()
    return (maps * weights).sum((2, 3), keepdim=True) / (weights.sum((2, 3), keepdim=True) + 0.1)


def _make_residual_branch(width: int, dilation: int) -> nn.Module:
    dilated_conv = nn.Conv2d(width, 64, 3, padding=dilation, dilation=dilation)
    return nn.Sequential(dilated_conv, nn.GELU(), make_conv(64, width, 1))


class MaskTrackingHead(nn.Module):
    """A two-stage mask decoder for one instance. Submodule names are keys in model files."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width * 3 // 4
        self.cues = make_conv(23, width)
        self.first_block = _make_residual_branch(width, 1)
        self.first = make_conv(width, 1, 1)
        self.query = make_conv(width, width, 1)
        self.key = make_conv(width, width, 1)
        self.second_cues = make_conv(5, width)
        self.blocks = nn.ModuleList(_make_residual_branch(width, dilation) for dilation in (2, 1))
        self.out = make_conv(width, 4)
        self.scores = nn.Sequential(nn.Linear(2 * width + 3, 64), nn.GELU(), nn.Linear(64, 2))
        self.detail = EdgeRefiner(width)

    def forward(
        self, appearance: Appearance, prior: Tensor, references: Sequence[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Segment the instance that `prior` and `references` specify.

        Args:
            appearance: The output of `InstanceHead` for the current view.
            prior: (B, 2, 2h, 2w), the expected masks of this instance and of all other instances.
            references: Two pairs of keys (B, n, K) and patch coverage (B, n, 2).

        Returns:
            The hidden features (B, C, h, w) for `refine_mask`, the mask logits (B, 1, 2h, 2w), and
            the logits of IoU and presence (B, 2).
        """
        # Stage 1: a coarse mask from the prior and the reference matches.
        x = appearance.features  # (B, C, h, w)
        matches = [to_maps(match_keys(appearance.keys, *reference), x) for reference in references]
        patch_prior = F.avg_pool2d(prior[:, :1], 2)  # (B, 1, h, w)
        joint_match = matches[0][:, :1] * matches[1][:, :1]  # (B, 1, h, w)
        max_prior = patch_prior.amax((2, 3), keepdim=True).expand_as(patch_prior)
        cues = [
            F.pixel_unshuffle(2 * prior, 2),
            max_prior,
            _compute_consensus_mask(appearance, patch_prior),
            _compute_consensus_mask(appearance, joint_match),
        ]
        x = x + self.cues(torch.cat([*cues, *matches], 1))  # 8 + 1 + 4 + 4 + 3 + 3 input channels
        x = x + self.first_block(x)
        coarse_logits = self.first(x)  # (B, 1, h, w)
        coarse_mask = coarse_logits.sigmoid()

        # Stage 2: compare each patch with the instance's mean feature in the current view.
        x = x + self.query(_compute_weighted_mean(x, coarse_mask)).tanh() * self.key(x)
        x = x + self.second_cues(
            torch.cat([coarse_mask.float(), _compute_consensus_mask(appearance, coarse_mask)], 1)
        )
        for block in self.blocks:
            x = x + block(x)
        hidden = F.gelu(x)
        # (B, 1, 2h, 2w)
        logits = F.pixel_shuffle(self.out(hidden).float() + coarse_logits.float(), 2)

        # IoU and presence, from pooled features and statistics of the mask.
        mask = F.avg_pool2d(logits.detach().sigmoid(), 2)  # (B, 1, h, w)
        uncertainty = 1 - _compute_weighted_mean(
            F.avg_pool2d(logits.detach().abs() / 4, 2).tanh(), mask
        )
        score_inputs = [
            _compute_weighted_mean(hidden, mask),
            hidden.amax((2, 3), keepdim=True).float(),
            4 * uncertainty,
            (mask.sum((2, 3), keepdim=True) + 0.1).log() / 2,
            logits.detach().amax((2, 3), keepdim=True) / 4,
        ]
        return hidden, logits, self.scores(torch.cat(score_inputs, 1).flatten(1)).float()

    def refine_mask(self, hidden: Tensor, logits: Tensor, pixels: Tensor) -> Tensor:
        """Return mask logits (B, H, W) at the resolution of `pixels` (B, H, W, 3).

        `hidden` and `logits` are outputs of `forward`. The refiner is fully convolutional, so the
        inputs may be cropped to any region of the view.
        """
        return self.detail(hidden, logits, pixels)[:, 0]
