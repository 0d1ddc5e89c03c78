"""Tests of MANet's equations 1 to 5, on two cells with one value for each feature depth."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from uvos_stream.models.architecture import Architecture
from uvos_stream.models.layers import make_coordinate_grid
from uvos_stream.models.manet import Manet

DEEP_CHANNELS = 32
SHALLOW_CHANNELS = 128
PIXELS = torch.zeros(1, 8, 16, 3, dtype=torch.uint8)


def make_feature_maps(deep_values, shallow_values):
    """Return maps (1, C, 1, cells) that repeat each cell's values across the channels."""
    return torch.tensor(
        [deep_values] * DEEP_CHANNELS + [shallow_values] * SHALLOW_CHANNELS, dtype=torch.float32
    )[None, :, None]


STATE = make_feature_maps([3, 3], [2, 5])
REFERENCE = make_feature_maps([3, 1], [4, 2])
EXPECTED_REFINED_STATE = make_feature_maps([3, 1], [0, 2])
"""The distance D is 0 and 2 in the deep features, and 2 and 3 in the shallow features."""


@pytest.fixture
def head():
    head = Manet(Architecture(name="manet", encoder="resnet18", width=DEEP_CHANNELS, detail=False))
    return head.requires_grad_(False)


def run_decoder(head, reference=REFERENCE, box=(0, 0, 1, 1)):
    head.decode_mask(STATE, reference, PIXELS, torch.tensor([box], dtype=torch.float32))


def test_eq_1_and_2_refinement_subtracts_distance_to_reference(head, input_recorder):
    deep_inputs = input_recorder(head.gates["deep"])
    shallow_inputs = input_recorder(head.gates["shallow"])
    run_decoder(head)
    assert_close(torch.cat([*deep_inputs, *shallow_inputs], 1), EXPECTED_REFINED_STATE)


def test_crop_is_compared_with_matching_reference_region(head, input_recorder):
    deep_inputs = input_recorder(head.gates["deep"])
    shallow_inputs = input_recorder(head.gates["shallow"])
    run_decoder(head, make_feature_maps([9, 9, 3, 1], [9, 9, 4, 2]), box=(0.5, 0, 1, 1))
    assert_close(torch.cat([*deep_inputs, *shallow_inputs], 1), EXPECTED_REFINED_STATE)


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0.7, 0, 1, 0.2), (-0.2, 0.5, 0.4, 1.3)])
def test_reference_sampling_emulates_border_padding_for_mps(head, input_recorder, monkeypatch, box):
    generator = torch.Generator().manual_seed(0)
    state = torch.zeros(1, 160, 9, 14)
    reference = torch.rand(1, 160, 3, 5, generator=generator)
    top_left, bottom_right = torch.tensor(box, dtype=torch.float32).reshape(2, 2)
    cell_centres = make_coordinate_grid(state).permute(0, 2, 3, 1)
    grid = 2 * (top_left + cell_centres * (bottom_right - top_left)) - 1
    expected = F.grid_sample(reference, grid, padding_mode="border", align_corners=False)
    deep_inputs = input_recorder(head.gates["deep"])
    original_grid_sampler = torch.grid_sampler

    def sample_without_border_padding(maps, grid, mode, padding_mode, align_corners):
        assert padding_mode != 1, "MPS: Unsupported Border padding mode"
        return original_grid_sampler(maps, grid, mode, padding_mode, align_corners)

    monkeypatch.setattr(torch, "grid_sampler", sample_without_border_padding)
    head.decode_mask(state, reference, PIXELS, torch.cat([top_left, bottom_right])[None])
    assert_close(deep_inputs[0], -expected[:, :DEEP_CHANNELS])


@pytest.fixture
def readout_input(head, input_recorder):
    """The readout's input, with the gates sigmoid((v - 1) log 3) and sigmoid(-v log 2)."""
    for depth, slope, offset in (("deep", math.log(3), -1), ("shallow", -math.log(2), 0)):
        head.gates[depth].weight.fill_(slope / head.widths[depth])
        head.gates[depth].bias.fill_(slope * offset)
    inputs = input_recorder(head.readout)
    run_decoder(head)
    return inputs[0]


def test_eq_3_and_4_gates_scale_depths_independently(readout_input):
    # The deep gate is 9/10 at 3 and 1/2 at 1. The shallow gate is 1/5 at 2.
    assert_close(
        readout_input[:, : DEEP_CHANNELS + SHALLOW_CHANNELS],
        make_feature_maps([2.7, 0.5], [0, 0.4]),
    )


def test_eq_5_fusion_appends_original_deep_features(readout_input):
    assert_close(readout_input[:, DEEP_CHANNELS + SHALLOW_CHANNELS :], STATE[:, :DEEP_CHANNELS])


def test_compute_context_returns_reference_memory(head):
    edges = torch.tensor([[0.0, 0, 1], [1, 0, 0], [1, 0, 0]])
    assert head.compute_context(torch.tensor([10, 11, 12]), edges).tolist() == [12, 10, 10]
