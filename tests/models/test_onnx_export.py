import numpy as np
import pytest
import torch

from tests.trackers import load_cockatoo_frames
from uvos_stream.looks.prediction import reference_to
from uvos_stream.looks.view import take_view
from uvos_stream.models.cpu import CpuRuntime
from uvos_stream.models.file import find_model
from uvos_stream.models.network import load_network
from uvos_stream.models.window import build_window_edges
from uvos_stream.settings import WindowSettings
from uvos_stream.structures import BoxXYXY

TOLERANCE = 2e-3


def create_view(frame_index, box=None, size=(224, 140)):
    pixels = load_cockatoo_frames()[frame_index]
    motion_cue = np.random.default_rng(frame_index).integers(0, 150, (56, 98, 2), np.uint8)
    return take_view(pixels, motion_cue, box or BoxXYXY.from_image(pixels), size)


@pytest.mark.parametrize("view_index", [3, -1], ids=["keyframe in window", "crop"])
@pytest.mark.parametrize("model_name", ["rgbl", "manet"])
@torch.no_grad()
def test_selection_head_graphs_match_torch_on_full_window(model_name, view_index):
    """Run both on the int8 encoder's features, so that they differ only by rounding."""
    model = find_model(model_name)
    window_size = WindowSettings().frames
    runtime = CpuRuntime(model, 1)
    head = load_network(model).head
    views = [create_view(14 * index) for index in range(window_size)]
    views.append(create_view(45, BoxXYXY(40, 0, 260, 180), (182, 182)))

    def encode_with_torch_head(view):
        (features,) = runtime.graphs["encoder"](pixels=view.pixels[None])
        return head.encode_features(torch.tensor(features), torch.tensor(view.motion[None]))

    encodings = list(map(encode_with_torch_head, views))
    memories = torch.cat([encoding.memory for encoding in encodings])
    edges = torch.tensor(build_window_edges(len(views), window_size))
    context = head.compute_context(memories, edges)[view_index]
    pixels = torch.tensor(views[view_index].pixels[None])
    box = torch.tensor(views[view_index].norm_xyxy[None])
    expected_logits, expected_presence_logit = head.decode_mask(
        encodings[view_index].state, context[None], pixels, box
    )

    encoded_views = list(map(runtime.encode_view, views))
    logits, presence = runtime.decode_mask(encoded_views[view_index], encoded_views[:window_size])
    np.testing.assert_allclose(logits, expected_logits[0], atol=TOLERANCE)
    assert presence == pytest.approx(expected_presence_logit.sigmoid().item(), abs=1e-4)
    logits_without_window, _ = runtime.decode_mask(
        encoded_views[view_index], [encoded_views[view_index]]
    )
    assert np.abs(logits_without_window - logits).max() > 10 * TOLERANCE


@torch.no_grad()
def test_instance_and_tracking_graphs_match_torch_on_two_view_sizes():
    model = find_model("rgbl")
    runtime = CpuRuntime(model, 1)
    network = load_network(model)
    views = create_view(0), create_view(8, BoxXYXY(40, 0, 260, 180), (182, 182))
    keyframe, crop = map(runtime.encode_view, views)
    (features,) = runtime.graphs["encoder"](pixels=crop.view.pixels[None])
    appearance = network.finder(torch.tensor(features))
    for actual, expected in zip(crop.appearance, appearance, strict=True):
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)

    prior = np.zeros((2, 26, 26), np.float32)
    reference_logits = np.full((20, 32), -6, np.float32)
    prior[0, 8:, 6:20] = 1
    reference_logits[6:, 10:22] = 6
    reference = reference_to(keyframe, reference_logits)
    prediction = runtime.track_mask(crop, prior, [reference] * 2)
    reference_tensors = (
        torch.tensor(keyframe.appearance[1]),
        torch.tensor(reference.patch_coverage[None]),
    )
    hidden, logits, scores = network.follower(
        appearance, torch.tensor(prior[None]), [reference_tensors] * 2
    )
    np.testing.assert_allclose(prediction.logits, logits[0, 0], atol=5 * TOLERANCE)
    assert (prediction.quality, prediction.presence) == pytest.approx(scores[0].sigmoid(), abs=1e-3)
    expected_refined_logits = network.follower.refine_mask(
        hidden, logits, torch.tensor(crop.view.pixels[None])
    )
    refined_logits = runtime.refine_mask(crop, prediction, BoxXYXY(0, 0, 13, 13))
    np.testing.assert_allclose(refined_logits, expected_refined_logits[0], atol=5 * TOLERANCE)
