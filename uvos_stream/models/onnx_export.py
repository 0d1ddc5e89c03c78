"""ONNX export of the networks, so that CPU workers do not need to import torch."""

import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from uvos_stream.errors import UsageError
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.encoders import Dinov2, get_channel_counts
from uvos_stream.models.file import ModelFile
from uvos_stream.models.hub import DINOV2, PretrainedModel
from uvos_stream.models.instance_head import Appearance, InstanceHead
from uvos_stream.models.network import load_network, load_propagator
from uvos_stream.models.onnx_cache import get_graph_paths
from uvos_stream.models.tracking_head import MaskTrackingHead
from uvos_stream.storage.disk import replace_atomically

ExampleInputs = Mapping[str, tuple[Tensor, tuple[int, ...]]]
"""An example tensor and its dynamic axes, by graph input name."""
EXAMPLE_PIXELS = torch.zeros(1, 112, 168, 3, dtype=torch.uint8)
IMAGE_INPUTS: ExampleInputs = {"pixels": (EXAMPLE_PIXELS, (1, 2))}


@torch.no_grad()
def export_model(model: ModelFile) -> None:
    """Export the graphs of `model` that are not cached. Each accepts views of any size."""
    paths = get_graph_paths(model)
    network = load_network(model)
    head = network.head
    architecture = model.architecture
    if network.trunk:
        export_graph(network.trunk, network.trunk.forward, IMAGE_INPUTS, paths["encoder"])
    elif not paths["encoder"].exists():
        export_encoder(architecture, paths["encoder"])

    def encode_features(features: Tensor, motion: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoding = head.encode_features(features, motion)
        return encoding.state, encoding.memory, encoding.centre_logits

    def decode_mask(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, presence = head.decode_mask(*inputs)
        return logits, presence.sigmoid()

    features = torch.rand(1, 8, 12, sum(get_channel_counts(architecture.encoder)))
    motion = EXAMPLE_PIXELS[:, ::2, ::2, :2]
    state, memory, _ = encode_features(features, motion)
    encode_inputs = {"features": (features, (1, 2)), "motion": (motion, (1, 2))}
    export_graph(head, encode_features, encode_inputs, paths["encode"])
    context_inputs = {
        "memories": (memory.repeat(3, 1, 1, 1), (0,)),
        "edges": (torch.ones(3, 3), (0, 1)),
    }
    export_graph(head, head.compute_context, context_inputs, paths["attend"])
    decode_inputs: ExampleInputs = {
        "state": (state, (2, 3)),
        "context": (memory, ()),
        "pixels": (EXAMPLE_PIXELS, (1, 2)),
        "norm_xyxy": (torch.rand(1, 4), ()),
    }
    export_graph(head, decode_mask, decode_inputs, paths["decode"])
    if network.finder and network.follower:
        _export_instance_graphs(network.finder, network.follower, features, paths)
    propagator = load_propagator()
    image_pair = torch.stack([EXAMPLE_PIXELS, EXAMPLE_PIXELS], 1)
    propagator_inputs: ExampleInputs = {
        "pixels": (EXAMPLE_PIXELS, (1, 2)),
        "warped": (image_pair, (2, 3)),
        "logits": (image_pair[..., 0].float(), (2, 3)),
        "fraction": (torch.rand(1), ()),
    }
    export_graph(propagator, propagator.forward, propagator_inputs, paths["propagate"])


def _export_instance_graphs(
    instance_head: InstanceHead,
    tracking_head: MaskTrackingHead,
    features: Tensor,
    paths: Mapping[str, Path],
) -> None:
    def track_mask(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        references = [(inputs[6], inputs[7]), (inputs[8], inputs[9])]
        hidden, logits, scores = tracking_head(Appearance(*inputs[:5]), inputs[5], references)
        return hidden, logits, scores.sigmoid()

    export_graph(
        instance_head, instance_head.forward, {"features": (features, (1, 2))}, paths["find"]
    )
    appearance: Appearance = instance_head(features)
    tracking_inputs = {
        name: (tensor, (2, 3) if tensor.ndim == 4 else (1,))
        for name, tensor in appearance._asdict().items()
    }
    tracking_inputs["prior"] = (torch.rand_like(appearance.embedding[:, :2]), (2, 3))
    for index in range(2):
        tracking_inputs[f"keys{index}"] = (appearance.keys.clone(), (1,))
        # The reference's patch coverage.
        tracking_inputs[f"sides{index}"] = (torch.rand_like(appearance.keys[..., :2]), (1,))
    export_graph(tracking_head, track_mask, tracking_inputs, paths["follow"])
    hidden, logits, _ = track_mask(*(example for example, _ in tracking_inputs.values()))
    refiner_inputs: ExampleInputs = {
        "hidden": (hidden, (2, 3)),
        "logits": (logits, (2, 3)),
        **IMAGE_INPUTS,
    }
    export_graph(tracking_head, tracking_head.refine_mask, refiner_inputs, paths["refine"])


def export_encoder(architecture: Architecture, path: Path) -> None:
    """Export the frozen encoder of `architecture` to `path`, quantised to int8."""
    encoder = Dinov2(architecture.encoder)
    export_graph(encoder, encoder.forward, IMAGE_INPUTS, path, DINOV2[architecture.encoder])


class _MethodWrapper(nn.Module):
    """A module whose `forward` calls `method`, which uses the parameters of `owner`."""

    def __init__(self, owner: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.owner = owner
        self.method = method

    def forward(self, *inputs: Tensor) -> Any:
        return self.method(*inputs)


def export_graph(
    module: nn.Module,
    method: Callable[..., Any],
    inputs: ExampleInputs,
    path: Path,
    quantised_model: PretrainedModel | None = None,
) -> None:
    """Trace `method` of `module` on `inputs`, and write the graph to `path` unless it exists.

    If `quantised_model` is set, the graph is quantised to int8, except for its `outlier_layers`.
    """
    if path.exists():
        return
    dynamic_axes = {
        name: {axis: f"{name}_{axis}" for axis in axes} for name, (_, axes) in inputs.items()
    }
    with replace_atomically(path) as temporary_path, warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # The tracing exporter takes about 1 s per graph. The dynamo exporter takes 10 times that.
        torch.onnx.export(
            _MethodWrapper(module, method).eval(),
            tuple(example for example, _ in inputs.values()),
            temporary_path,
            input_names=list(inputs),
            dynamic_axes=dynamic_axes,
            opset_version=20,
            dynamo=False,
        )
        if quantised_model:
            _quantise_graph(temporary_path, quantised_model)


def _quantise_graph(path: Path, pretrained: PretrainedModel) -> None:
    excluded_suffixes = tuple(f"{layer}/MatMul" for layer in pretrained.outlier_layers)
    onnx_model = onnx.load(path)
    # `quantize_dynamic` warns about a pre-processing step that has no effect on these graphs.
    logging.disable(logging.WARNING)
    try:
        # `reduce_range` gives 7-bit weights, which cannot overflow on AVX2 without VNNI, so all
        # CPUs produce the same masks.
        quantize_dynamic(
            onnx_model,
            path,
            nodes_to_exclude=[
                node.name for node in onnx_model.graph.node if node.name.endswith(excluded_suffixes)
            ],
            op_types_to_quantize=["MatMul"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,
        )
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":  # `compile_graphs` runs this with a pickled `ModelFile` on stdin.
    try:
        export_model(pickle.load(sys.stdin.buffer))
    except UsageError as error:
        print(error)
        sys.exit(2)
