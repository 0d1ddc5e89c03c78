"""RGBL's foreground localisation (eq. 1 and 2): the centre and size of each object."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.layers import make_conv, make_coordinate_grid, resize_like, to_tokens

PYRAMID_LEVELS = 4
BOX_MARGIN = 0.2
"""The padding on each side of a box, as a fraction of its size."""
MAX_PEAKS = 8
MIN_PEAK_LOGIT = -2.0


@dataclass
class CentrePrediction:
    """The output of `Localiser`."""

    heatmaps: list[Tensor]
    """Centre logits (B, 1, h, w) of each pass, coarse then fine."""
    sizes: Tensor
    """(B, 2, h, w): the width and height of an object centred at a cell, relative to the view."""
    pyramid: list[Tensor]
    """The top-down feature maps of the first pass, which are the input of `BoundaryBranch`."""

    def decode_boxes(self, *, multi_instance: bool) -> Tensor:
        """Return boxes (B, K, 4) as centre x, centre y, width and height, relative to the view.

        K is `MAX_PEAKS` if `multi_instance` is set, and 1 otherwise. A peak at or below
        `MIN_PEAK_LOGIT` is replaced by the highest peak.
        """
        heatmap = self.heatmaps[-1].detach().float()
        # Non-maximum suppression in a 3x3 neighbourhood.
        peaks = heatmap - 100 * (heatmap < F.max_pool2d(heatmap, 3, 1, 1))
        peak_logits, indices = peaks.flatten(1).topk(MAX_PEAKS if multi_instance else 1)  # (B, K)
        indices = torch.where(peak_logits > MIN_PEAK_LOGIT, indices, indices[:, :1])
        # (B, hw, 4)
        boxes = to_tokens(
            torch.cat([make_coordinate_grid(heatmap), self.sizes.detach().float()], 1)
        )
        return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def compute_region_mask(boxes: Tensor, feature_maps: Tensor) -> Tensor:
    """Return the region mask (B, 1, h, w) of eq. 2, on the grid of `feature_maps` (B, C, h, w).

    A cell is 1 if any of `boxes` (B, K, 4), padded by `BOX_MARGIN` and one cell, covers its centre.
    """
    cell_centres = make_coordinate_grid(feature_maps)[:, None]  # (B, 1, 2, h, w)
    boxes = boxes[..., None, None]  # (B, K, 4, 1, 1)
    half_sizes = boxes[:, :, 2:] * (0.5 + BOX_MARGIN) + 2 * cell_centres[..., :1, :1]
    is_inside = ((cell_centres - boxes[:, :, :2]).abs() <= half_sizes).to(feature_maps.dtype)
    return (is_inside[:, :, 0] * is_inside[:, :, 1]).amax(1, keepdim=True)


class Hourglass(nn.Module):
    """One downsampling and upsampling pass, followed by a centre and size predictor."""

    def __init__(self, in_channels: int, width: int, scale_factor: int) -> None:
        super().__init__()
        self.scale_factor = scale_factor
        self.down = nn.ModuleList(
            [
                make_conv(in_channels, width, 1),
                *(make_conv(width, width, 3, 2) for _ in range(PYRAMID_LEVELS - 1)),
            ]
        )
        self.up = nn.ModuleList(make_conv(width, width) for _ in range(PYRAMID_LEVELS - 1))
        self.hidden = make_conv(width, width)
        self.out = make_conv(width, 3, 1)
        assert self.out.bias is not None
        nn.init.constant_(self.out.bias[:1], -4.0)  # A low prior, because few cells are centres.

    def forward(
        self, x: Tensor, laterals: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Return the down maps, the up maps, and the centre and size logits, for `x` (B, C, h, w).

        `laterals` has one map for each level from the previous pass, and is empty in the first.
        Level n is (B, width, h / 2^n, w / 2^n). The logits are (B, 3, h, w), upsampled by
        `scale_factor`.
        """
        down_maps = []
        for level, layer in enumerate(self.down):
            x = F.relu(layer(x) + laterals[level] if laterals else layer(x))  # eq. 1
            down_maps.append(x)
        up_maps = [x]
        for layer, skip in zip(self.up, down_maps[-2::-1], strict=True):
            up_maps.insert(0, F.relu(layer(resize_like(up_maps[0], skip)) + skip))
        finest_map = up_maps[0]
        if self.scale_factor > 1:
            finest_map = F.interpolate(finest_map, scale_factor=self.scale_factor, mode="bilinear")
        return down_maps, up_maps, self.out(F.relu(self.hidden(finest_map)))


class Localiser(nn.Module):
    """Stacked hourglass passes that predict centre heatmaps from coarse to fine."""

    def __init__(self, in_channels: int, width: int, *, pass_count: int, scale_factor: int) -> None:
        super().__init__()
        self.passes = nn.ModuleList(
            Hourglass(in_channels, width, scale_factor) for _ in range(pass_count)
        )
        # Lateral convolutions, which fuse one pass's down and up maps for the next pass.
        self.across = nn.ModuleList(
            make_conv(2 * width, width, 1) for _ in range(PYRAMID_LEVELS * (pass_count - 1))
        )

    def forward(self, features: Tensor) -> CentrePrediction:
        """Predict object centres and sizes from `features` (B, C, h, w)."""
        outputs = [self.passes[0](features, [])]
        for _, hourglass in pairwise(self.passes):
            down_maps, up_maps, _ = outputs[-1]
            levels = zip(self.across, down_maps, up_maps, strict=True)
            laterals = [conv(torch.cat([down, up], 1)) for conv, down, up in levels]  # eq. 1
            outputs.append(hourglass(features, laterals))
        heatmaps = [logits[:, :1] for _, _, logits in outputs]
        return CentrePrediction(heatmaps, outputs[-1][2][:, 1:].sigmoid(), outputs[0][0])
