"""Instance segmentation from appearance only: each patch predicts the mask of its instance."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.encoders import get_channel_counts
from uvos_stream.models.layers import (
    Neck,
    TransformerBlock,
    make_conv,
    make_coordinate_grid,
    resize_like,
    to_maps,
    to_tokens,
)

KERNEL_DIM = 32
KEY_DIM = 64


class Appearance(NamedTuple):
    """The output of `InstanceHead` for views of h by w patches. It does not depend on motion.

    The field names are input names of the mask tracking head's ONNX graph.
    """

    features: Tensor
    """(B, C, h, w): the input features of `MaskTrackingHead`."""
    keys: Tensor
    """(B, hw, KEY_DIM): unit vectors for matching patches across views."""
    kernels: Tensor
    """(B, hw, D): dynamic kernels. A kernel's product with `embedding` is its mask logits."""
    embedding: Tensor
    """(B, D, 2h, 2w): the mask embedding."""
    scores: Tensor
    """(B, hw, 4): logits of objectness, of the mask's IoU, of being animate, and of objectness
    including furniture, which a text prompt can select."""


def compute_instance_logits(kernels: Tensor, embedding: Tensor) -> Tensor:
    """Return mask logits (B, N, 2h, 2w) from `kernels` (B, N, D) and `embedding` (B, D, 2h, 2w).

    The product is computed in float32, because the expanded distance terms nearly cancel.
    """
    with torch.autocast(kernels.device.type, enabled=False):
        logits = kernels.float() @ embedding.float().flatten(2)
    return logits.reshape(logits.shape[0], -1, embedding.shape[2], embedding.shape[3])


class InstanceHead(nn.Module):
    """A dynamic-kernel instance segmentation head. Submodule names are keys in model files."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.neck = Neck(architecture.model_copy(update={"motion": False}))
        self.block = TransformerBlock(width)
        self.norm = nn.GroupNorm(1, width)
        self.keys = nn.Linear(sum(get_channel_counts(architecture.encoder)), KEY_DIM)
        self.features = make_conv(width, width * 3 // 4, 1)
        self.embedding = nn.Sequential(
            make_conv(width, width),
            nn.GELU(),
            make_conv(width, 4 * KERNEL_DIM, 1),
            nn.PixelShuffle(2),
        )
        self.patches = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, KERNEL_DIM + 9)
        )
        self.cohesion = nn.Linear(width, 1)  # The log weight of the distance between centres.
        self.nudge = make_conv(KERNEL_DIM, 2, 1)  # A per-cell offset of the predicted centre.
        nn.init.zeros_(self.nudge.weight)
        nn.init.zeros_(self.cohesion.weight)

    def forward(self, features: Tensor) -> Appearance:
        """Predict a kernel and scores for each patch of the encoder's `features` (B, h, w, C).

        The logit of cell j in the mask of patch i is

            kernel_i · embedding_j + bias_i - a_i |p_j - c_i|² - b_i |c_j - c_i|²

        where p is a position, c is a predicted instance centre, and a and b weight each axis. The
        squares are expanded so that the logit is one dot product. The mean of several kernels
        therefore gives the mean of their logits.
        """
        x = self.norm(self.block(self.neck(features)))  # (B, width, h, w)
        embedding = self.embedding(x).float()  # (B, KERNEL_DIM, 2h, 2w)
        patch_outputs = self.patches(to_tokens(x)).float()  # (B, hw, KERNEL_DIM + 9)
        kernel, offset, log_precision, bias, scores = patch_outputs.split(
            [KERNEL_DIM, 2, 2, 1, 4], 2
        )
        a = (2 * log_precision + 2).clamp(max=7).exp()  # (B, hw, 2)
        b = (self.cohesion(to_tokens(x)).float() + log_precision + 3).clamp(max=7).exp()
        c_i = to_tokens(make_coordinate_grid(x) - 0.5) + offset / 4  # (B, hw, 2)
        p_j = make_coordinate_grid(embedding) - 0.5  # (B, 2, 2h, 2w), and so is c_j
        c_j = resize_like(to_maps(c_i, x), embedding) + self.nudge(embedding).float() / 32
        constant_term = 2 * bias - ((a + b) * c_i * c_i).sum(2, keepdim=True)  # (B, hw, 1)
        geometry_terms = [p_j * p_j, p_j, c_j * c_j, c_j, torch.ones_like(p_j[:, :1])]
        return Appearance(
            self.features(x),
            F.normalize(self.keys(features).flatten(1, 2).float(), dim=2),
            torch.cat([kernel / 3, -a, 2 * a * c_i, -b, 2 * b * c_i, constant_term], 2),
            torch.cat([embedding, *geometry_terms], 1),
            scores,
        )
