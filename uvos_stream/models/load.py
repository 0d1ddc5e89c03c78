"""Device selection, and downloading, compiling and loading models for that device."""

import platform
import shutil
from collections.abc import Callable
from functools import cache

from uvos_stream.errors import UsageError
from uvos_stream.models.architecture import Architecture
from uvos_stream.models.file import ModelFile
from uvos_stream.models.hub import SAM, fetch_encoder_weights
from uvos_stream.models.onnx_cache import compile_graphs
from uvos_stream.models.runtime import Runtime
from uvos_stream.models.sam_predictor import compile_sam
from uvos_stream.models.text_matcher import TextPromptMatcher, prepare_text_prompts
from uvos_stream.settings import Settings
from uvos_stream.structures import FloatArray, Pixels


def resolve_device(device: str) -> str:
    """Return `device`, with `auto` resolved to `cuda`, `mps` or `cpu` for this machine.

    Except on macOS, torch is imported only if the NVIDIA driver is installed.
    """
    if device != "auto":
        return device
    if platform.system() == "Darwin":
        import torch

        return "mps" if torch.mps.is_available() else "cpu"
    return "cpu" if get_gpu_error() else "cuda"


def has_gpu() -> bool:
    """Return True if the NVIDIA driver is installed, whether or not torch can use it."""
    return bool(shutil.which("nvidia-smi"))


@cache
def get_gpu_error(device: str = "cuda") -> str | None:
    """Run a test kernel on `device`, and return the reason that it failed, or None on success."""
    if device == "cuda" and not has_gpu():
        return "nvidia-smi is not on PATH"
    import torch

    try:
        matrix = torch.ones(8, 8, dtype=torch.float16, device=device)
        (matrix @ matrix).sum().item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None


def load_runtime(model: ModelFile, settings: Settings, threads: int = 1) -> Runtime:
    """Load `model` on `settings.device`: ONNX Runtime with int8 on a CPU, or torch with float16."""
    if settings.find:
        require_instance_model(model, "--find")
    runtime = _create_runtime(model, resolve_device(settings.device), threads)
    runtime.text_matcher = TextPromptMatcher(settings.find, threads) if settings.find else None
    return runtime


def _create_runtime(model: ModelFile, device: str, thread_count: int) -> Runtime:
    if device == "cpu":
        from uvos_stream.models.cpu import CpuRuntime

        return CpuRuntime(model, thread_count)
    import torch

    from uvos_stream.models.gpu import TorchRuntime

    if not getattr(torch, device).is_available():
        raise UsageError(f"device={device}, but torch finds no such device on {platform.node()}.")
    return TorchRuntime(model, device, thread_count)


def require_instance_model(model: ModelFile, feature: str) -> None:
    """Raise a `UsageError` that names `feature` unless `model` segments individual instances."""
    if not model.architecture.things:
        raise UsageError(
            f"{feature} requires an instance segmentation model, but {model.name} predicts a "
            "single foreground mask. Use rgbl or manet, or a model that was fine-tuned from them "
            "with this version."
        )


def prepare_model(model: ModelFile, settings: Settings) -> None:
    """Download and compile the uncached files that a local worker needs to run `model`."""
    if settings.find:
        require_instance_model(model, "--find")
        prepare_text_prompts(settings.find)
    if resolve_device(settings.device) == "cpu":
        compile_graphs(model)
    elif model.architecture.has_frozen_encoder:
        fetch_encoder_weights(model.architecture.encoder)


def prepare_sam(settings: Settings) -> None:
    """Download SAM for click and box hints, and compile it if `settings.device` is a CPU."""
    if resolve_device(settings.device) == "cpu":
        compile_sam()
    else:
        SAM.fetch_snapshot()


def load_encoder(
    architecture: Architecture, device: str, threads: int
) -> Callable[[Pixels], FloatArray]:
    """Return the frozen encoder as a function from uint8 pixels (H, W, 3) to features (h, w, C).

    It runs at the same precision as inference on `device`. Training caches its outputs.
    """
    if device == "cpu":
        from uvos_stream.models.cpu import load_onnx_encoder

        return load_onnx_encoder(architecture, threads)
    from uvos_stream.models.gpu import load_torch_encoder

    return load_torch_encoder(architecture, device)
