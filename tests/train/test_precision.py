from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from uvos_stream.looks.view import PATCH, view_size
from uvos_stream.models.centre import Hourglass
from uvos_stream.structures import BoxXYXY
from uvos_stream.train.job import read_recipe
from uvos_stream.train.loop import _create_autocast


@pytest.mark.parametrize(("major", "expected"), [(7, False), (8, True)], ids=["T4", "A100"])
def test_gpu_autocast_requires_native_bfloat16(monkeypatch, major, expected):
    """Run torch's real check on a mock GPU of capability `major` that can emulate bfloat16."""
    mock_results = {
        "is_available": True,
        "current_device": 0,
        "get_device_properties": SimpleNamespace(major=major),
        "_check_bf16_tensor_supported": True,
    }
    for name, result in mock_results.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    module = SimpleNamespace(
        parameters=lambda: iter([SimpleNamespace(device=torch.device("cuda"))])
    )
    with _create_autocast(module, SimpleNamespace(mixed_precision=True)):
        assert torch.is_autocast_enabled("cuda") == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"data.patches": 30}, False),
        ({"data.patches": 120}, False),
        ({"data.patches": 121}, True),
        ({}, True),
        ({"model": {"side": 56}}, False),
        ({"model": {"side": 224}, "data.patches": 30}, True),
    ],
)
def test_cpu_autocast_is_disabled_for_small_views(monkeypatch, overrides, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    with _create_autocast(torch.nn.Linear(1, 1), read_recipe("finetune", overrides)):
        assert torch.is_autocast_enabled("cpu") == expected


@pytest.mark.parametrize("patch_count", [16, 30, 121, 375])
def test_autocast_gradients_match_float32_on_portrait_view(patch_count):
    """Check several batch sizes, because the incorrect gradients are nondeterministic.

    On a CPU with AVX-512 BF16 they vary between calls, as if the kernel read uninitialised memory.
    """
    torch.manual_seed(0)
    hourglass = Hourglass(32, 32, 1)
    width, height = view_size(BoxXYXY(0, 0, 90, 160), patch_count)
    recipe = read_recipe("finetune", {"data.patches": patch_count})

    def compute_gradient(features, context):
        with context:
            loss = hourglass(features, [])[-1].float().square().sum()
        return torch.autograd.grad(loss, hourglass.down[-1].weight)[0]

    for batch_size in range(1, 9):
        features = torch.randn(batch_size, height // PATCH, width // PATCH, 32).permute(0, 3, 1, 2)
        expected = compute_gradient(features, nullcontext())
        actual = compute_gradient(features, _create_autocast(hourglass, recipe))
        assert (actual - expected).norm() < 0.3 * expected.norm()
