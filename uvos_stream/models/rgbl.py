"""The RGBL selection head (Liu and Hu)."""

import torch
from torch import Tensor

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.centre import Localiser, compute_region_mask
from uvos_stream.models.graphs import BoundaryBranch, GlobalGraph, LocalGraph
from uvos_stream.models.head import Head, HeadEncoding
from uvos_stream.models.layers import Neck, Readout, make_conv, pool_to_grid, resize_like


class Rgbl(Head):
    """A head that localises the foreground, then runs a local and a global graph on that region."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.options = architecture.rgbl
        self.grid_size = architecture.nodes
        self.is_instance_model = architecture.things
        width = architecture.width
        options = architecture.rgbl
        node_width = width // 2 if architecture.has_frozen_encoder else width
        self.neck = Neck(architecture)
        self.localiser = None
        if options.centre != "none" or options.boundary != "none":
            pass_count = 1 + (options.centre == "fine")
            # With DeepLab's stride of 8, the heatmap is upsampled to stride 4.
            scale_factor = 1 if architecture.has_frozen_encoder else 2
            self.localiser = Localiser(
                width, width // 4, pass_count=pass_count, scale_factor=scale_factor
            )
        self.boundary = BoundaryBranch(width // 4) if options.boundary != "none" else None
        self.local_graph = LocalGraph(width, options.local_layers) if options.local_layers else None
        self.node = make_conv(width, node_width, 1)
        self.global_graph = GlobalGraph(node_width, options.rounds)
        self.readout = Readout(architecture, 2 * width + node_width)

    def encode_features(
        self, features: Tensor, motion: Tensor, boxes: Tensor | None = None
    ) -> HeadEncoding:
        view_features = self.neck(features, motion)  # F: (B, width, h, w)
        centres = self.localiser(view_features) if self.localiser else None  # eq. 1
        region_mask = boundary_weights = torch.ones_like(view_features[:, :1])  # (B, 1, h, w)
        if centres and self.options.centre != "none":
            region_mask = compute_region_mask(
                centres.decode_boxes(multi_instance=self.is_instance_model)
                if boxes is None
                else boxes,
                view_features,
            )
        regional_features = view_features * region_mask  # eq. 2
        boundary_logits = (
            self.boundary(centres.pyramid, region_mask) if self.boundary and centres else None
        )
        if boundary_logits is not None and self.options.boundary == "attention":
            boundary_weights = boundary_logits.sigmoid()
        local_features = (
            self.local_graph(regional_features, region_mask, boundary_weights)  # eq. 3 to 6
            if self.local_graph
            else regional_features
        )
        # The readout also gets the unmasked features, so that a wrong centre cannot erase the mask.
        state = torch.cat([view_features, local_features], 1)  # (B, 2 * width, h, w)
        return HeadEncoding(
            state,
            pool_to_grid(self.node(regional_features), self.grid_size),
            centres if self.options.centre != "none" else None,
            boundary_logits,
        )

    def compute_context(self, memories: Tensor, edges: Tensor) -> Tensor:
        return self.global_graph(memories, edges)

    def decode_mask(
        self, state: Tensor, context: Tensor, pixels: Tensor, norm_xyxy: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.readout(
            torch.cat([state, resize_like(context, state).to(state.dtype)], 1), pixels
        )
