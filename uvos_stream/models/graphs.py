"""RGBL's graph networks: the local graph over pixels, and the global graph over views."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uvos_stream.models.centre import PYRAMID_LEVELS
from uvos_stream.models.layers import make_conv, resize_like, to_maps, to_tokens


class BoundaryBranch(nn.Module):
    """A boundary predictor over the regional features of every pyramid level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(make_conv(width, width, 1) for _ in range(PYRAMID_LEVELS))
        self.out = make_conv(width, 1)

    def forward(self, pyramid: list[Tensor], region_mask: Tensor) -> Tensor:
        """Return boundary logits (B, 1, h, w) from `pyramid`, inside `region_mask` (B, 1, h, w)."""
        resized_levels = [
            resize_like(conv(level), region_mask)
            for conv, level in zip(self.scales, pyramid, strict=True)
        ]
        return self.out(F.relu(torch.stack(resized_levels).sum(0)) * region_mask)


class LocalGraph(nn.Module):
    """Boundary attention followed by graph convolution over the region's pixels (eq. 3 to 6)."""

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        node_dim = width // 2
        self.scale = node_dim**-0.5
        self.qkv = nn.Linear(width, 3 * node_dim)
        self.layers = nn.ModuleList(
            nn.Linear(node_dim, 3 * node_dim, bias=False) for _ in range(layer_count)
        )
        self.out = nn.Linear(node_dim, width)
        self.norm = nn.LayerNorm(width)
        nn.init.zeros_(self.out.weight)

    def forward(
        self, regional_features: Tensor, region_mask: Tensor, boundary_weights: Tensor
    ) -> Tensor:
        """Return the refined `regional_features` (B, C, h, w).

        `region_mask` and `boundary_weights` are (B, 1, h, w).
        """
        x = to_tokens(regional_features)  # (B, hw, C)
        token_mask = to_tokens(region_mask)  # (B, hw, 1)
        # Mask the keys outside the region, because a zero key still gets weight in a softmax.
        attention_bias = (token_mask.transpose(1, 2) - 1) * 1e4  # (B, 1, hw)
        q, k, v = self.qkv(x).chunk(3, 2)  # each (B, hw, C / 2)
        q = q * (to_tokens(boundary_weights) * self.scale)
        p = (q @ k.transpose(1, 2) + attention_bias).softmax(-1)  # eq. 3: (B, hw, hw)
        nodes = p @ v  # eq. 4: (B, hw, C / 2)
        for layer in self.layers:
            w1, w2, w3 = layer(nodes).chunk(3, 2)
            e = ((w1 * self.scale) @ w2.transpose(1, 2) + attention_bias).softmax(-1)  # adjacency
            nodes = F.relu(w3 - e @ w3)  # eq. 5
        refined_tokens = self.out(p.transpose(1, 2) @ (nodes * token_mask)) + x  # eq. 6
        return to_maps(self.norm(refined_tokens), regional_features)


class GlobalGraph(nn.Module):
    """AGNN's message passing between views. All rounds share the same weights."""

    def __init__(self, width: int, round_count: int) -> None:
        super().__init__()
        self.round_count = round_count
        self.bilinear = nn.Linear(width, width, bias=False)
        self.loop = nn.Linear(width, 3 * width)
        self.gate = nn.Linear(width, width)
        # A ConvGRU with 1x1 kernels.
        self.gru_gates = nn.Linear(2 * width, 2 * width)
        self.gru_state = nn.Linear(2 * width, width)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Return the updated `nodes` (T, C, n, n).

        `edges` is (T, T), and `edges[i, j]` is 1 if view i attends to view j.
        """
        receivers, senders = edges.nonzero().unbind(1)  # each (E,)
        node_indices = torch.arange(edges.shape[0], device=edges.device)
        incidence = (node_indices[:, None] == receivers).to(nodes.dtype)  # (T, E)
        message_counts = 1 + edges.sum(1)[:, None, None]  # including the self-loop
        h = to_tokens(nodes)  # (T, nn, C)
        for _ in range(self.round_count):
            # Inter-attention along each edge: (E, nn, C).
            edge_messages = self._apply_gate(
                _compute_attention(self.bilinear(h)[receivers], h[senders], h[senders])
            )
            # Intra-attention along each self-loop: (T, nn, C).
            loop_messages = self._apply_gate(h + _compute_attention(*self.loop(h).chunk(3, 2)))
            message = (
                loop_messages + (incidence @ edge_messages.flatten(1)).reshape(h.shape)
            ) / message_counts
            update, reset = self.gru_gates(torch.cat([message, h], 2)).sigmoid().chunk(2, 2)
            h = h + update * (self.gru_state(torch.cat([message, reset * h], 2)).tanh() - h)
        return to_maps(h, nodes)

    def _apply_gate(self, message: Tensor) -> Tensor:
        """Scale each channel of `message` (N, nn, C) by a gate computed from its spatial mean."""
        return message * self.gate(message.mean(1, keepdim=True)).sigmoid()


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return single-head scaled dot-product attention. The inputs and output are (N, tokens, C)."""
    return F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]
