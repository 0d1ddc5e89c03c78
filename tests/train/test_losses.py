from math import exp, log

import pytest
import torch

from uvos_stream.models.centre import CentrePrediction
from uvos_stream.train import losses


def test_centre_target_has_single_peak_and_is_zero_for_empty_mask():
    mask = torch.zeros(2, 80, 120)
    mask[0, 20:70, 10:90] = 1
    boxes = losses.compute_mask_boxes(mask)
    assert boxes[0].tolist() == pytest.approx([50 / 120, 45 / 80, 80 / 120, 50 / 80])
    target = losses.compute_centre_targets(boxes, torch.zeros(2, 1, 20, 30))
    assert (target[0, 0] == 1).nonzero().tolist() == [[11, 12]]
    assert 1 < (target[0] > 0).sum() < 200
    assert not target[1].any()


@pytest.mark.parametrize("loss_fn", [losses.compute_mask_loss, losses.compute_weighted_mask_loss])
@pytest.mark.parametrize("target_value", [0.0, 1.0])
def test_mask_loss_has_gradient_for_uniform_masks_except_at_void_pixels(loss_fn, target_value):
    logits = torch.zeros(1, 4, 4, requires_grad=True)
    valid_mask = torch.ones(1, 4, 4)
    valid_mask[0, 0] = 0
    loss_fn(logits, torch.full((1, 4, 4), target_value), valid_mask).sum().backward()
    assert not logits.grad[0, 0].any()
    assert (logits.grad[0, 1:].sign() == 1 - 2 * target_value).all()


BOX = torch.tensor([[0.45, 0.45, 0.5, 0.5]])


def to_logits(*probabilities):
    return torch.tensor(probabilities).logit()


def test_centre_target_matches_centernet_gaussian():
    # A box of 5 by 5 cells has a radius of 1 at an overlap of 0.7, so sigma is 1/2.
    target = losses.compute_centre_targets(BOX, torch.zeros(1, 1, 10, 10))
    expected = torch.zeros(10, 10)
    expected[3:6, 3:6] = torch.tensor([[-4.0, -2, -4], [-2, 0, -2], [-4, -2, -4]]).exp()
    torch.testing.assert_close(target[0, 0], expected)


def test_rgbl_eq_7_averages_focal_loss_over_heatmaps():
    heatmaps = [torch.full((1, 1, 10, 10), probability).logit() for probability in (0.5, 0.1)]
    centres = CentrePrediction(heatmaps, torch.full((1, 2, 10, 10), 0.5), [])
    # Of the non-centre cells, 4 have a target of e^-2, 4 of e^-4, and 91 of 0.
    negative_weight = 4 * (1 - exp(-2)) ** 4 + 4 * (1 - exp(-4)) ** 4 + 91
    coarse_term = 0.5**2 * log(0.5) + negative_weight * 0.5**2 * log(0.5)
    fine_term = 0.9**2 * log(0.1) + negative_weight * 0.1**2 * log(0.9)
    assert losses.compute_centre_loss(centres, BOX[None]).item() == pytest.approx(
        -(coarse_term + fine_term) / 2, rel=1e-5
    )


def test_rgbl_eq_8_is_cross_entropy_of_boundary_cells():
    # The three cells, of two pixels each, are foreground, boundary and background.
    mask = torch.tensor([[[1.0, 1, 1, 0, 0, 0]]])
    loss = losses.compute_boundary_loss(to_logits(0.2, 0.6, 0.1).view(1, 1, 1, 3), mask)
    assert loss.item() == pytest.approx(-(log(0.8) + log(0.6) + log(0.9)) / 3, rel=1e-5)


LOGITS = to_logits(0.8, 0.4, 0.1, 0.5).view(1, 1, 4)
MASK = torch.tensor([[[1.0, 0, 0, 0]]])


def test_rgbl_eq_9_is_cross_entropy_of_mask():
    loss = losses.MASK_LOSSES["rgbl"](LOGITS, MASK, torch.ones_like(MASK))
    assert loss.item() == pytest.approx(-(log(0.8) + log(0.6) + log(0.9) + log(0.5)) / 4, rel=1e-5)


def test_manet_eq_6_is_class_balanced_cross_entropy_plus_l1():
    cross_entropy = -(0.75 * log(0.8) + 0.25 * (log(0.6) + log(0.9) + log(0.5))) / 4
    l1_loss = (0.2 + 0.4 + 0.1 + 0.5) / 4
    loss = losses.MASK_LOSSES["manet"](LOGITS, MASK, torch.ones_like(MASK))
    assert loss.item() == pytest.approx(0.8 * cross_entropy + l1_loss, rel=1e-5)


def test_weighted_soft_iou_is_between_0_and_1():
    generator = torch.Generator().manual_seed(0)
    prediction, mask, weights = torch.rand(3, 50, 6, 6, generator=generator)
    iou = losses.compute_soft_iou(prediction, mask.round(), 9 * weights)
    assert 0 < iou.min() <= iou.max() <= 1
