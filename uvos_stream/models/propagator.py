"""The small network that predicts masks for the frames between two keyframes."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.layers import make_conv, resize_like

MAX_LOGIT = 8.0
"""The bound on input logits, so that one confident keyframe cannot dominate the other inputs."""


class MaskPropagator(nn.Module):
    """A U-Net that corrects the blend of two keyframe masks warped to a frame by optical flow."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(16, 16, 2, 2)
        self.at_half = make_conv(16, 16)
        widths = (16, 32, 48, 64)
        width_pairs = list(pairwise(widths))
        self.down = nn.ModuleList(
            nn.Sequential(
                make_conv(in_width, out_width, 3, 2),
                nn.ReLU(),
                make_conv(out_width, out_width),
                nn.ReLU(),
            )
            for in_width, out_width in width_pairs
        )
        self.narrow = nn.ModuleList(
            make_conv(out_width, in_width, 1) for in_width, out_width in width_pairs
        )
        self.up = nn.ModuleList(make_conv(width, width) for width, _ in width_pairs)
        self.out = make_conv(16, 8, 1)
        nn.init.zeros_(self.out.weight)

    def forward(
        self, pixels: Tensor, warped_pixels: Tensor, logits: Tensor, fraction: Tensor
    ) -> Tensor:
        """Return the mask logits (B, H, W) of a frame between two keyframes.

        Args:
            pixels: The frame, uint8 (B, H, W, 3).
            warped_pixels: The previous and next keyframes warped to the frame, (B, 2, H, W, 3).
            logits: Their warped mask logits, (B, 2, H, W).
            fraction: The frame's position from the previous keyframe (0) to the next (1), (B,).
        """
        image = pixels.permute(0, 3, 1, 2).float()  # (B, 3, H, W)
        # (B, 6, H, W)
        warp_errors = (warped_pixels.permute(0, 1, 4, 2, 3).float() - image[:, None]).flatten(
            1, 2
        ) / 32
        logits = logits.clamp(-MAX_LOGIT, MAX_LOGIT)
        fraction = fraction[:, None, None, None].expand_as(logits[:, :1])
        blend = logits[:, :1] + fraction * (logits[:, 1:] - logits[:, :1])  # (B, 1, H, W)
        inputs = [
            image / 64 - 2,
            warp_errors,
            logits / 4,
            (logits / 2).tanh(),
            blend / 4,
            fraction - 0.5,
        ]
        x = torch.cat([*inputs, (fraction - 0.5).abs()], 1)  # (B, 16, H, W)
        levels = [F.relu(self.at_half(F.relu(self.stem(x))))]  # (B, 16, H / 2, W / 2)
        for layer in self.down:
            levels.append(layer(levels[-1]))
        x = levels.pop()  # (B, 64, H / 16, W / 16)
        for projection, up_conv in zip(reversed(self.narrow), reversed(self.up), strict=True):
            skip = levels.pop()
            x = F.relu(up_conv(resize_like(projection(x), skip) + skip))
        # A per-pixel offset of the blend weight, and a residual logit: each (B, H, W).
        weight_offset, residual = F.pixel_shuffle(self.out(x), 2).float().unbind(1)
        return blend[:, 0] + weight_offset * (logits[:, 1] - logits[:, 0]) + 4 * residual
