"""Layers that the heads share, including the neck before a paper's modules and the readout after.

Submodule names are keys in model files.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.encoders import get_channel_counts


def make_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Conv2d:
    """Return a 2D convolution whose padding preserves the spatial size when `stride` is 1."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)


def resize_like(maps: Tensor, reference: Tensor) -> Tensor:
    """Resize `maps` (B, C, h, w) bilinearly to the spatial size of `reference`."""
    return F.interpolate(maps, reference.shape[2:], mode="bilinear")


def to_tokens(maps: Tensor) -> Tensor:
    """Reshape `maps` (B, C, h, w) to tokens (B, hw, C)."""
    return maps.flatten(2).transpose(1, 2)


def to_maps(tokens: Tensor, reference: Tensor) -> Tensor:
    """Reshape `tokens` (B, hw, C) to (B, C, h, w), with the spatial size of `reference`."""
    return tokens.reshape(reference.shape[0], reference.shape[2], reference.shape[3], -1).permute(
        0, 3, 1, 2
    )


def pool_to_grid(maps: Tensor, grid_size: int) -> Tensor:
    """Pool `maps` (B, C, h, w) to (B, C, `grid_size`, `grid_size`).

    Unlike adaptive pooling, this can be exported to ONNX with dynamic input sizes.
    """
    return F.avg_pool2d(F.interpolate(maps, (2 * grid_size, 2 * grid_size), mode="bilinear"), 2)


def make_coordinate_grid(maps: Tensor) -> Tensor:
    """Return the x and y (B, 2, h, w) of each cell centre of `maps`, normalised to [0, 1]."""
    ones = torch.ones_like(maps[:, :1], dtype=torch.float32)
    return torch.cat([(ones.cumsum(dim) - 0.5) / ones.sum(dim, keepdim=True) for dim in (3, 2)], 1)


def compute_motion_features(motion: Tensor) -> Tensor:
    """Convert the uint8 motion cue `motion` (B, h, w, 2) to features (B, 4, h, w).

    Two channels are the log speeds, and two are the speeds relative to the view's maximum.
    """
    log_speed = motion.permute(0, 3, 1, 2).float() / 70
    speed = log_speed.exp() - 1
    max_speed = F.avg_pool2d(speed[:, :1], 4).amax((2, 3), keepdim=True)
    return torch.cat([log_speed / 2, (speed / (max_speed + 0.5)).clamp(max=2)], 1)


class TransformerBlock(nn.Module):
    """A two-head transformer block. With a frozen encoder, it replaces DeepLab's trained ASPP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.nearby = nn.Conv2d(width, width, 3, padding=1, groups=width)  # depthwise local mixing
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Apply self-attention and an MLP to `maps` (B, C, h, w), and return the same shape."""
        x = to_tokens(maps + self.nearby(maps))  # (B, hw, C)
        qkv = self.qkv(self.norms[0](x)).reshape(x.shape[0], -1, 3, 2, self.out.in_features // 2)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)  # each (B, 2, hw, C / 2)
        attention = ((q * (self.out.in_features // 2) ** -0.5) @ k.transpose(2, 3)).softmax(-1)
        x = x + self.out((attention @ v).transpose(1, 2).flatten(2))
        return to_maps(x + self.mlp(self.norms[1](x)), maps)


class Neck(nn.Module):
    """A projection of the encoder features and the motion cue to the papers' feature map F."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        shallow_channels, deep_channels = get_channel_counts(architecture.encoder)
        self.start_channel = 0 if architecture.has_frozen_encoder else shallow_channels
        self.project = nn.Linear(shallow_channels + deep_channels - self.start_channel, width)
        # The positional encoding.
        self.place = make_conv(2, width, 1) if architecture.has_frozen_encoder else None
        self.motion = None
        if architecture.motion:
            self.motion = nn.Sequential(nn.Conv2d(4, 32, 4, 4), nn.GELU(), make_conv(32, width))
        blocks = (TransformerBlock(width) for _ in range(2 * architecture.has_frozen_encoder))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, motion: Tensor | None = None) -> Tensor:
        """Return F (B, width, h, w) from `features` (B, h, w, C) and `motion` (B, H/2, W/2, 2)."""
        x = self.project(features[..., self.start_channel :]).permute(0, 3, 1, 2)
        if self.place:
            x = x + self.place(make_coordinate_grid(x) - 0.5)
        if self.motion and motion is not None:
            motion_shape = (4 * x.shape[2], 4 * x.shape[3])  # `self.motion` has stride 4.
            x = x + self.motion(
                F.interpolate(compute_motion_features(motion), motion_shape, mode="bilinear")
            )
        return to_maps(self.norm(to_tokens(self.blocks(x))), x)


class EdgeRefiner(nn.Module):
    """A decoder that corrects coarse logits from the pixels, at 1/4 and then 1/2 resolution."""

    def __init__(self, hidden_channels: int) -> None:
        super().__init__()
        self.at_half = make_conv(3, 16, 3, 2)
        self.at_quarter = make_conv(16, 32, 3, 2)
        self.texture = make_conv(32, 32)
        # The upsampler of the semantic features.
        self.meaning = nn.Sequential(make_conv(hidden_channels, 9 * 32, 1), nn.PixelShuffle(3))
        self.mix = make_conv(32, 32)
        self.spread = make_conv(32, 32)
        self.narrow = make_conv(32, 16, 1)
        self.fine = make_conv(16, 16)
        self.out = make_conv(16, 4, 1)

    def forward(self, hidden: Tensor, coarse_logits: Tensor, pixels: Tensor) -> Tensor:
        """Return `coarse_logits` upsampled to (B, 1, H, W), plus a predicted residual.

        `hidden` is (B, C, h, w), and `pixels` is uint8 (B, H, W, 3).
        """
        # (B, 16, H / 2, W / 2)
        pixel_features = F.relu(self.at_half(pixels.permute(0, 3, 1, 2).float() / 64 - 2))
        texture = self.texture(F.relu(self.at_quarter(pixel_features)))  # (B, 32, H / 4, W / 4)
        semantics = resize_like(self.meaning(hidden), texture)
        # The product term lets each patch's features select the subject's colours and textures.
        x = F.relu(self.mix(semantics + texture + semantics * texture))
        x = x + F.relu(self.spread(x))
        x = F.relu(self.fine(F.relu(resize_like(self.narrow(x), pixel_features) + pixel_features)))
        residual = F.pixel_shuffle(self.out(x), 2).float()  # (B, 1, H, W)
        return resize_like(coarse_logits.float(), residual) + 4 * residual


class Readout(nn.Module):
    """Three convolutions that predict mask logits, and a linear layer that predicts presence."""

    def __init__(self, architecture: Architecture, in_channels: int) -> None:
        super().__init__()
        hidden_channels = (
            architecture.width * 3 // 4 if architecture.has_frozen_encoder else architecture.width
        )
        self.first = make_conv(
            in_channels, hidden_channels, 1 if architecture.has_frozen_encoder else 3
        )
        self.second = make_conv(hidden_channels, hidden_channels)
        self.third = make_conv(hidden_channels, 1 + architecture.things)
        self.detail = (
            EdgeRefiner(hidden_channels)
            if architecture.detail and not architecture.things
            else None
        )
        self.is_instance_model = architecture.things
        self.presence = nn.Linear(2 * hidden_channels, 1)

    def forward(self, maps: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return mask logits (B, H, W), and the logit (B,) that the view contains any subject.

        `maps` is (B, C, h, w), and `pixels` is uint8 (B, H, W, 3). In an instance model the head
        only selects subjects, so the mask logits stay at patch resolution: (B, 2, h, w), with one
        channel for a moving camera and one for a fixed camera.
        """
        hidden = F.gelu(self.first(maps))
        hidden = hidden + F.gelu(self.second(hidden))
        logits = self.third(hidden)
        if self.detail:
            logits = self.detail(hidden, logits, pixels)[:, 0]
        elif not self.is_instance_model:
            logits = F.interpolate(logits.float(), pixels.shape[1:3], mode="bilinear")[:, 0]
        pooled_features = torch.cat([hidden.mean((2, 3)), hidden.amax((2, 3))], 1)
        return logits.float(), self.presence(pooled_features)[:, 0].float()
