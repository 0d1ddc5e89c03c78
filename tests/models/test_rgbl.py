"""Tests of RGBL's equations 1 to 6, on inputs that are small enough to calculate manually."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.centre import CentrePrediction, Localiser, compute_region_mask
from uvos_stream.models.graphs import GlobalGraph, LocalGraph
from uvos_stream.models.rgbl import Rgbl

SCALED_LOG_3 = math.sqrt(2) * math.log(3)
"""After division by √d, this logit has softmax odds of 3 to 1 against a logit of 0."""


@pytest.fixture(autouse=True)
def _seeded_no_grad_context():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_eq_1_fine_pass_adds_down_and_up_maps_of_coarse_pass():
    localiser = Localiser(1, 1, pass_count=2, scale_factor=1)
    for layer in (layer for layer in localiser.modules() if isinstance(layer, nn.Conv2d)):
        centre_index = layer.kernel_size[0] // 2
        layer.weight.zero_()[..., centre_index, centre_index] = 1
        layer.bias.zero_()
    for layer in localiser.across:
        layer.weight[0, 1] = 0.5
    # With identity convolutions, the coarse pass has D = 1, 1, 1, 1 and U = 4, 3, 2, 1.
    # D + U / 2 adds 3, 2.5, 2 and 1.5, so the fine D is 4, 6.5, 8.5, 10, whose sum is its top U.
    coarse_heatmap, fine_heatmap = localiser(torch.ones(1, 1, 8, 8)).heatmaps
    assert_close(coarse_heatmap, torch.full((1, 1, 8, 8), 4.0))
    assert_close(fine_heatmap, torch.full((1, 1, 8, 8), 29.0))


def test_eq_2_region_is_box_at_fine_heatmap_peak():
    coarse_heatmap, fine_heatmap = torch.zeros(2, 1, 1, 10, 10)
    coarse_heatmap[0, 0, 8, 8] = fine_heatmap[0, 0, 2, 4] = 5
    sizes = torch.full((1, 2, 10, 10), 0.9)
    sizes[0, :, 2, 4] = torch.tensor([0.2, 0.1])
    box = CentrePrediction([coarse_heatmap, fine_heatmap], sizes, []).decode_boxes(
        multi_instance=False
    )
    assert_close(box, torch.tensor([[[0.45, 0.25, 0.2, 0.1]]]))
    # With a 20% margin and one extra cell, the half-width is 2.4 cells and the half-height 1.7.
    expected = torch.zeros(1, 1, 10, 10)
    expected[..., 1:4, 2:7] = 1
    assert_close(compute_region_mask(box, fine_heatmap), expected)


def test_eq_2_multi_instance_region_is_union_of_peak_boxes():
    heatmap = torch.full((1, 1, 10, 10), -9.0)
    heatmap[0, 0, 1, 1] = 3
    heatmap[0, 0, 1, 2] = 2  # Ignored: it is not a local maximum.
    heatmap[0, 0, 8, 8] = 0
    heatmap[0, 0, 1, 8] = -5  # Ignored: it is below `MIN_PEAK_LOGIT`.
    boxes = CentrePrediction([heatmap], torch.full((1, 2, 10, 10), 0.01), []).decode_boxes(
        multi_instance=True
    )
    expected = torch.zeros(1, 1, 10, 10)
    expected[..., :3, :3] = expected[..., 7:, 7:] = 1
    assert_close(compute_region_mask(boxes, heatmap), expected)


def encode_random_features(head, boxes=None):
    features = torch.randn(3, 10, 10, 1152, generator=torch.Generator().manual_seed(1))
    return head.encode_features(features, torch.zeros(3, 70, 70, 2, dtype=torch.uint8), boxes)


def test_eq_2_graph_inputs_are_masked_by_region(input_recorder):
    head = Rgbl(Architecture(width=32))
    local_graph_inputs = input_recorder(head.local_graph)
    node_inputs = input_recorder(head.node)
    boxes = torch.tensor([[[0.45, 0.25, 0.2, 0.1]]] * 3)
    view_features = encode_random_features(head, boxes).state[:, :32]
    expected = torch.zeros_like(view_features)
    expected[..., 1:4, 2:7] = view_features[..., 1:4, 2:7]
    assert_close(local_graph_inputs[0], expected)
    assert_close(node_inputs[0], expected)


def create_local_graph(values, layer_count=1):
    """Return a graph for two one-hot pixels, in which each query matches only its own key."""
    graph = LocalGraph(4, layer_count)
    qkv_weight = torch.cat(
        [SCALED_LOG_3 * torch.eye(2), torch.eye(2), torch.diag(torch.tensor(values))]
    )
    graph.qkv.weight.copy_(F.pad(qkv_weight, (0, 2)))
    graph.qkv.bias.zero_()
    # W1 and W2 give the node (3, 2) a logit of log 3 with itself and 0 with (2, 4). W3 is I.
    w2 = torch.tensor([[0.5, -0.25], [0, 0]])
    graph.layers[0].weight.copy_(torch.cat([SCALED_LOG_3 * w2, w2, torch.eye(2)]))
    graph.out.weight.copy_(F.pad(torch.eye(2), (0, 0, 2, 0)))
    graph.out.bias.zero_()
    return graph


def run_local_graph(graph):
    """Run `graph` on a boundary pixel, an interior pixel and a pixel outside the region."""
    regional_features = torch.eye(4, 3) * torch.tensor([1.0, 1, 0])
    region_mask, boundary_weights = torch.tensor([[1.0, 1, 0], [1, 0, 0]]).view(2, 1, 1, 1, 3)
    return graph(regional_features.view(1, 4, 1, 3), region_mask, boundary_weights)[0, :, 0].T


def test_eq_3_attention_is_uniform_except_at_boundary_pixels(input_recorder):
    graph = create_local_graph([1.0, 1.0])  # With these values, the nodes are the rows of P.
    nodes = input_recorder(graph.layers[0])
    run_local_graph(graph)
    assert_close(nodes[0][0, :2], torch.tensor([[0.75, 0.25], [0.5, 0.5]]))


def test_eq_4_nodes_are_attention_weighted_means_of_values(input_recorder):
    graph = create_local_graph([4.0, 8.0])
    nodes = input_recorder(graph.layers[0])
    run_local_graph(graph)
    assert_close(nodes[0][0, :2], torch.tensor([[3.0, 2], [2, 4]]))


def test_eq_5_graph_convolution_subtracts_neighbour_mean(input_recorder):
    graph = create_local_graph([4.0, 8.0], layer_count=2)
    convolved_nodes = input_recorder(graph.layers[1])
    run_local_graph(graph)
    # E is (3/4, 1/4) and (1/2, 1/2), so (I - E) F is (1/4, -1/2) and (-1/2, 1) before the ReLU.
    assert_close(convolved_nodes[0][0, :2], torch.tensor([[0.25, 0], [0, 1]]))


def test_eq_6_nodes_are_reprojected_and_added_to_pixels():
    # Pᵀ weights the two nodes by 3/4 and 1/2 for the first pixel, and 1/4 and 1/2 for the second.
    expected_sum = torch.tensor([[1, 0, 3 / 16, 0.5], [0, 1, 1 / 16, 0.5], [0, 0, 0, 0]])
    assert_close(run_local_graph(create_local_graph([4.0, 8.0])), F.layer_norm(expected_sum, (4,)))


def test_global_graph_matches_agnn_message_passing():
    graph = GlobalGraph(4, round_count=3)
    nodes = torch.randn(3, 4, 2, 2)
    edges = torch.tensor([[1.0, 1, 0], [0, 1, 0], [1, 1, 1]])

    def compute_attention(query, key, value):
        return (query @ key.T / math.sqrt(4)).softmax(1) @ value

    def apply_gate(message):
        return message * graph.gate(message.mean(0)).sigmoid()

    def update_state(state, senders):
        messages = [
            apply_gate(compute_attention(graph.bilinear(state), sender, sender))
            for sender in senders
        ]
        messages.append(apply_gate(state + compute_attention(*graph.loop(state).chunk(3, 1))))
        message = torch.stack(messages).mean(0)
        update, reset = graph.gru_gates(torch.cat([message, state], 1)).sigmoid().chunk(2, 1)
        candidate = graph.gru_state(torch.cat([message, reset * state], 1)).tanh()
        return (1 - update) * state + update * candidate

    states = nodes.flatten(2).transpose(1, 2)
    for _ in range(3):
        states = torch.stack(
            [update_state(states[index], states[edges[index] > 0]) for index in range(3)]
        )
    assert_close(graph(nodes, edges), states.transpose(1, 2).view(3, 4, 2, 2))


@pytest.mark.parametrize("module_name", ["boundary", "local_graph", "global_graph"])
def test_submodule_weights_affect_mask_logits(module_name):
    head = Rgbl(Architecture(width=32))
    pixels = torch.zeros(3, 140, 140, 3, dtype=torch.uint8)
    nn.init.normal_(head.local_graph.out.weight)  # It is initialised to zero.

    def compute_logits():
        encoding = encode_random_features(head, torch.full((3, 1, 4), 0.5))
        context = head.compute_context(encoding.memory, torch.ones(3, 3))
        return head.decode_mask(encoding.state, context, pixels, torch.zeros(3, 4))[0]

    initial_logits = compute_logits()
    assert torch.equal(compute_logits(), initial_logits)
    for weight in getattr(head, module_name).parameters():
        weight.add_(torch.randn_like(weight))
    assert (compute_logits() - initial_logits).abs().max() > 1e-3
