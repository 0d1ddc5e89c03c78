"""The MANet selection head (DOI 10.1109/LSP.2020.3045641)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.encoders import get_channel_counts
from uvos_stream.models.head import Head, HeadEncoding
from uvos_stream.models.layers import Neck, Readout, make_conv, make_coordinate_grid, pool_to_grid


class Manet(Head):
    """A head that suppresses the features in which a frame differs from its reference frame."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.grid_size = architecture.nodes
        self.shallow_in_channels = get_channel_counts(architecture.encoder)[0]
        shallow_width = (
            architecture.width // 2 if architecture.has_frozen_encoder else self.shallow_in_channels
        )
        self.widths = {"deep": architecture.width, "shallow": shallow_width}
        self.neck = Neck(architecture)
        self.shallow = (
            nn.Linear(self.shallow_in_channels, shallow_width)
            if architecture.has_frozen_encoder
            else nn.Identity()
        )
        depths = [depth for depth in self.widths if architecture.manet.depths in (depth, "both")]
        self.gates = nn.ModuleDict({depth: make_conv(self.widths[depth], 1, 1) for depth in depths})
        self.readout = Readout(
            architecture, sum(self.widths[depth] for depth in depths) + architecture.width
        )

    def encode_features(
        self, features: Tensor, motion: Tensor, boxes: Tensor | None = None
    ) -> HeadEncoding:
        deep_features = self.neck(features, motion)  # (B, deep, h, w)
        # (B, shallow, h, w)
        shallow_features = self.shallow(features[..., : self.shallow_in_channels]).permute(
            0, 3, 1, 2
        )
        state = torch.cat([deep_features, shallow_features.to(deep_features.dtype)], 1)
        return HeadEncoding(state, pool_to_grid(state, self.grid_size))

    def compute_context(self, memories: Tensor, edges: Tensor) -> Tensor:
        """Return the memory of each view's reference, which is its only neighbour in `edges`."""
        return memories[edges.argmax(1)]

    def decode_mask(
        self, state: Tensor, context: Tensor, pixels: Tensor, norm_xyxy: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Sample the reference inside the view's box, so that a crop is compared with that region.
        top_left = norm_xyxy[:, :2, None, None]
        bottom_right = norm_xyxy[:, 2:, None, None]
        # Clamping to the outer cell centres equals border padding, which MPS lacks in torch 2.9.
        half_cell = make_coordinate_grid(context)[..., :1, :1]
        points = (
            (top_left + make_coordinate_grid(state) * (bottom_right - top_left))
            .maximum(half_cell)
            .minimum(1 - half_cell)
        )
        grid = (2 * points - 1).permute(0, 2, 3, 1)  # (B, h, w, 2)
        reference = F.grid_sample(context.float(), grid, align_corners=False)  # (B, C, h, w)

        refined_state = state - (state - reference.to(state.dtype)).abs()  # eq. 1, 2
        features_by_depth = dict(
            zip(self.widths, refined_state.split(list(self.widths.values()), 1), strict=True)
        )
        gated_features = [
            features_by_depth[depth] * gate(features_by_depth[depth]).sigmoid()  # eq. 3, 4
            for depth, gate in self.gates.items()
        ]
        fused_features = torch.cat([*gated_features, state[:, : self.widths["deep"]]], 1)  # eq. 5
        return self.readout(fused_features, pixels)
