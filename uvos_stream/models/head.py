"""The selection head's three-step interface, which RGBL and MANet both implement."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from uvos_stream.models.centre import CentrePrediction


@dataclass
class HeadEncoding:
    """A selection head's per-view output, before attention across the window."""

    state: Tensor
    """(B, C, h, w): the features from which this view's mask is decoded."""
    memory: Tensor
    """(B, M, nodes, nodes): the pooled features that the views of a window attend to."""
    centres: CentrePrediction | None = None
    boundary: Tensor | None = None
    """(B, 1, h, w): boundary logits."""

    @property
    def centre_logits(self) -> Tensor:
        """Object-centre logits (B, h, w), which are constant if the head predicts no centres."""
        return self.centres.heatmaps[-1][:, 0] if self.centres else 0 * self.state[:, 0] - 8


class Head(nn.Module, ABC):
    """The base class of the selection heads, which predict the regions that are subjects."""

    @abstractmethod
    def encode_features(
        self, features: Tensor, motion: Tensor, boxes: Tensor | None = None
    ) -> HeadEncoding:
        """Encode each view from its `features` (B, h, w, C) and `motion` (B, H / 2, W / 2, 2).

        Early in training, ground-truth `boxes` (B, K, 4) replace the predicted boxes.
        """

    @abstractmethod
    def compute_context(self, memories: Tensor, edges: Tensor) -> Tensor:
        """Return each view's context, in the shape of `memories` (T, M, nodes, nodes).

        `edges` is (T, T), and `edges[i, j]` is 1 if view i attends to view j.
        """

    @abstractmethod
    def decode_mask(
        self, state: Tensor, context: Tensor, pixels: Tensor, norm_xyxy: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the mask logits and the presence logits (B,), as `Readout.forward` does.

        `state` is from `encode_features`, and `context` from `compute_context`. `pixels` is
        (B, H, W, 3), and `norm_xyxy` (B, 4) is each view's box in normalised frame coordinates.
        """
