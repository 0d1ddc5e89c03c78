"""Candidate masks from click and box prompts, with the SAM 2.1 image model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from uvos_stream.models.hub import SAM
from uvos_stream.models.onnx_cache import compile_missing_graphs, get_graph_path
from uvos_stream.structures import BoxXYXY, FloatArray, Pixels, resize_image

SAM_INPUT_SIZE = 1024
"""SAM's training resolution. At 512 it is five times as fast, but its masks are clearly worse."""
FEATURE_LEVEL_NAMES = ("fine", "middle", "coarse")
Point = tuple[float, float]


@dataclass(frozen=True)
class SamPredictor:
    """A runtime-independent interface to SAM.

    `encoder` and `decoder` run `Sam.encode_image` and `Sam.decode_masks` on NumPy arrays that are
    passed by keyword.
    """

    encoder: Callable[..., Sequence[Any]]
    decoder: Callable[..., Sequence[FloatArray]]

    def encode_image(self, pixels: Pixels) -> dict[str, Any]:
        """Return the feature maps of uint8 `pixels` (H, W, 3), keyed by `FEATURE_LEVEL_NAMES`."""
        levels = self.encoder(pixels=resize_image(pixels, (SAM_INPUT_SIZE, SAM_INPUT_SIZE))[None])
        return dict(zip(FEATURE_LEVEL_NAMES, levels, strict=True))

    def predict_masks(
        self,
        image_features: dict[str, Any],
        crop_box: BoxXYXY,
        positive_points: Sequence[Point],
        negative_points: Sequence[Point],
        box: BoxXYXY | None,
    ) -> tuple[FloatArray, FloatArray]:
        """Return three candidate masks as logits (3, 256, 256), and their predicted IoUs (3,).

        `image_features` is the result of `encode_image` for `crop_box`, which the masks cover. The
        points and `box` are in the same coordinates as `crop_box`.
        """
        corners = [box[:2], box[2:]] if box else []
        normalised_points = np.subtract(
            [*corners, *positive_points, *negative_points], crop_box[:2]
        ) / (crop_box.width, crop_box.height)
        # SAM's labels: 2 and 3 for the box corners, 1 for a positive point, 0 for a negative one.
        labels = [2, 3][: len(corners)] + [1] * len(positive_points) + [0] * len(negative_points)
        logits, ious = self.decoder(
            points=(SAM_INPUT_SIZE * normalised_points).astype(np.float32),
            kinds=np.array(labels, np.int64),
            **image_features,
        )
        return logits, ious


def get_sam_graph_paths() -> tuple[Path, Path]:
    return get_graph_path("sam-encoder", SAM.sha256), get_graph_path("sam-decoder", SAM.sha256)


def compile_sam() -> tuple[Path, Path]:
    """Compile SAM's encoder and decoder graphs unless they are cached, and return their paths.

    CPU workers run these graphs so that they do not need to import torch.
    """
    paths = get_sam_graph_paths()
    compile_missing_graphs(paths, "sam", SAM.repository, pretrained=SAM)
    return paths
