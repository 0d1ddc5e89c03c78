"""The SAM 2.1 image model in torch. A GPU runs it directly, and a CPU runs its ONNX export."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Sam2Model
from transformers.utils import logging as transformers_logging

from uvos_stream.models.encoders import normalise_pixels
from uvos_stream.models.hub import SAM
from uvos_stream.models.onnx_export import ExampleInputs, export_graph
from uvos_stream.models.sam_predictor import (
    FEATURE_LEVEL_NAMES,
    SAM_INPUT_SIZE,
    get_sam_graph_paths,
)


class Sam(nn.Module):
    """SAM's image encoder and mask decoder. The parameter names match the ONNX input names."""

    def __init__(self) -> None:
        super().__init__()
        # The checkpoint also has the video model's weights, which would be reported as unused.
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        self.model: Any = Sam2Model.from_pretrained(SAM.fetch_snapshot())

    def encode_image(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return three feature maps, fine to coarse, for uint8 `pixels` (1, 1024, 1024, 3)."""
        return tuple(self.model.get_image_embeddings(normalise_pixels(pixels)))

    def decode_masks(
        self, points: Tensor, kinds: Tensor, fine: Tensor, middle: Tensor, coarse: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return three candidate masks as logits (3, 256, 256), and their predicted IoUs (3,).

        `points` is (n, 2), and `kinds` (n,) has their SAM labels. `fine`, `middle` and `coarse` are
        the outputs of `encode_image`.
        """
        output = self.model(
            image_embeddings=[fine, middle, coarse],
            input_points=points[None, None],
            input_labels=kinds[None, None],
        )
        return output.pred_masks[0, 0], output.iou_scores[0, 0]


@torch.no_grad()
def _export_graphs() -> None:
    sam = Sam()
    pixels = torch.zeros(1, SAM_INPUT_SIZE, SAM_INPUT_SIZE, 3, dtype=torch.uint8)
    encoder_path, decoder_path = get_sam_graph_paths()
    export_graph(sam, sam.encode_image, {"pixels": (pixels, ())}, encoder_path)
    decoder_inputs: ExampleInputs = {
        "points": (torch.ones(3, 2), (0,)),
        "kinds": (torch.tensor([2, 3, 1]), (0,)),
        **{
            name: (level, ())
            for name, level in zip(FEATURE_LEVEL_NAMES, sam.encode_image(pixels), strict=True)
        },
    }
    export_graph(sam, sam.decode_masks, decoder_inputs, decoder_path)


if __name__ == "__main__":  # `compile_sam` runs this in a subprocess.
    _export_graphs()
