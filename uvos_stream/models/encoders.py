"""Image encoders. Each maps uint8 RGB (B, H, W, 3) to features (B, h, w, shallow + deep)."""

from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.hub import DINOV2, fetch_encoder_weights

RESNET_TIMM_NAMES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet34": "resnet34.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet101": "resnet101.a1h_in1k",
}


def get_channel_counts(encoder: str) -> tuple[int, int]:
    """Return the numbers of shallow and of deep feature channels that `encoder` outputs."""
    dinov2_counts = {"dinov2-s": (384, 768), "dinov2-b": (768, 1536)}
    return dinov2_counts.get(encoder, (128 if encoder in ("resnet18", "resnet34") else 512, 256))


def normalise_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 `pixels` (B, H, W, 3) to float (B, 3, H, W) with ImageNet normalisation."""
    mean = torch.tensor([123.675, 116.28, 103.53], device=pixels.device)
    std = torch.tensor([58.395, 57.12, 57.375], device=pixels.device)
    return (pixels.permute(0, 3, 1, 2).float() - mean[:, None, None]) / std[:, None, None]


class Dinov2(nn.Module):
    """Frozen DINOv2 at stride 14. Block 6 outputs the shallow features, and 9 and 12 the deep."""

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        with torch.device("meta"):
            self.vit: Any = timm.create_model(DINOV2[name].repository.removeprefix("timm/"))
        self.vit.load_state_dict(load_file(fetch_encoder_weights(name)), assign=True)
        self.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        vit = self.vit
        patches = vit.patch_embed.proj(normalise_pixels(pixels))  # (B, D, h, w)
        grid_shape = patches.shape[2:]
        position_embedding = (
            vit.pos_embed[:, 1:].transpose(1, 2).reshape(1, -1, *vit.patch_embed.grid_size)
        )
        patches = patches + F.interpolate(position_embedding, grid_shape, mode="bilinear")
        class_token = (vit.cls_token + vit.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_token, patches.flatten(2).transpose(1, 2)], 1)  # (B, 1 + hw, D)
        block_outputs = []
        for block_number, block in enumerate(vit.blocks, 1):
            tokens = block(tokens)
            if block_number in (6, 9, 12):
                block_outputs.append(F.layer_norm(tokens[:, 1:], (vit.embed_dim,)))  # (B, hw, D)
        return torch.cat(block_outputs, 2).reshape(
            patches.shape[0], grid_shape[0], grid_shape[1], -1
        )


class DeepLabV3(nn.Module):
    """The papers' encoder, at stride 8. Conv3_x outputs the shallow features, and ASPP the deep."""

    def __init__(self, name: str, *, pretrained: bool) -> None:
        import timm

        super().__init__()
        self.trunk = timm.create_model(
            RESNET_TIMM_NAMES[name],
            pretrained=pretrained,
            features_only=True,
            output_stride=8,
            out_indices=(2, 4),
        )
        trunk_channels = 512 if name in ("resnet18", "resnet34") else 2048
        self.atrous = nn.ModuleList(
            [
                _make_aspp_block(trunk_channels, 1, 1),
                *(_make_aspp_block(trunk_channels, 3, dilation) for dilation in (12, 24, 36)),
            ]
        )
        self.pooled = _make_aspp_block(trunk_channels, 1, 1)
        self.project = _make_aspp_block(5 * 256, 1, 1)

    def train(self, mode: bool = True) -> Self:
        # Frozen batch-norm statistics keep a view's output independent of the rest of its batch.
        super().train(mode)
        self.trunk.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        conv3, conv5 = self.trunk(normalise_pixels(pixels))  # (B, C, H / 8, W / 8)
        # ASPP: four atrous branches and an image-level branch, each (B, 256, H / 8, W / 8).
        branches = [branch(conv5) for branch in self.atrous]
        branches.append(self.pooled(conv5.mean((2, 3), keepdim=True)).expand_as(branches[0]))
        return torch.cat([conv3, self.project(torch.cat(branches, 1))], 1).permute(0, 2, 3, 1)


def _make_aspp_block(in_channels: int, kernel_size: int, dilation: int) -> nn.Module:
    conv = nn.Conv2d(
        in_channels,
        256,
        kernel_size,
        padding=dilation * (kernel_size // 2),
        dilation=dilation,
        bias=False,
    )
    return nn.Sequential(conv, nn.GroupNorm(16, 256), nn.ReLU())
