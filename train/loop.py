"""The training loop, which runs in a single process or in each rank of a torch process group."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from uvos_stream.errors import UvosError
from uvos_stream.looks.view import PATCH, view_size
from uvos_stream.models import file
from uvos_stream.models.load import load_encoder, load_runtime
from uvos_stream.models.network import Network, load_network
from uvos_stream.models.propagator import MaskPropagator
from uvos_stream.settings import Settings
from uvos_stream.structures import BoxXYXY
from uvos_stream.train.batch_loader import BatchLoader, get_rank_slice
from uvos_stream.train.batches import Batch, SeededClip
from uvos_stream.train.checkpoint import RunDirectory
from uvos_stream.train.dataset import TrainDataset
from uvos_stream.train.instance_module import InstanceSegmentationModule
from uvos_stream.train.job import TrainJob
from uvos_stream.train.mask_splitter import MaskSplitter
from uvos_stream.train.module import PropagationModule, SegmentationModule
from uvos_stream.train.optimiser import Optimiser
from uvos_stream.train.recipe import Recipe

ReportFn = Callable[[int, dict[str, float]], None]
TrainModule = SegmentationModule | InstanceSegmentationModule | PropagationModule
REPORT_INTERVAL_STEPS = 10
INITIAL_REPORT_STEPS = 1
"""The number of steps that are always reported after a start or a resume, to show progress."""
MIN_CPU_BFLOAT16_WIDTH = 9
"""The minimum view width, in patches, for bfloat16 on a CPU.

Torch's CPU bfloat16 convolution with stride 2 returns incorrect weight gradients for an input that
is one column wide, which the heads reach from a width of 4. The limit is twice that width, as a
margin for CPUs with other kernels.
"""


class DivergedError(UvosError):
    """The loss or its gradient is not finite."""


def run_training(job: TrainJob, device: torch.device, report: ReportFn = lambda *_: None) -> None:
    """Train `job` on `device` from its last checkpoint, and write the model file.

    Rank 0 calls `report(completed_steps, metrics)` every `REPORT_INTERVAL_STEPS` steps and at each
    checkpoint.
    """
    recipe = job.recipe
    run_directory = RunDirectory(job.output_uri)
    is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
    module, loader = prepare_training(job, device)
    optimiser = Optimiser(module.network, recipe.optimiser)
    resumed_step = run_directory.restore_checkpoint(module.network, optimiser)
    checkpoint_step = resumed_step
    wrapped_module = wrap_distributed(module)
    recent_metrics = []
    with (
        TemporaryDirectory() as log_directory,
        SummaryWriter(log_directory, purge_step=checkpoint_step + 1) as summary_writer,
    ):
        for step in range(checkpoint_step + 1, recipe.steps + 1):
            recent_metrics.append(
                compute_gradients(wrapped_module, loader[step - 1], recipe, step - 1)
            )
            gradient_norm = optimiser.apply_gradients(step - 1, recipe.steps)
            if not np.isfinite([*recent_metrics[-1], gradient_norm]).all():
                checkpoint_note = (
                    f"The checkpoint of step {checkpoint_step} is kept in {job.output_uri}. "
                    if checkpoint_step
                    else ""
                )
                raise DivergedError(
                    f"The loss is not finite at step {step}. "
                    f"{checkpoint_note}Try a lower optimiser.rate."
                )
            should_checkpoint = step % recipe.checkpoint_every == 0 or step == recipe.steps
            if (
                not should_checkpoint
                and step % REPORT_INTERVAL_STEPS
                and step > resumed_step + INITIAL_REPORT_STEPS
            ):
                continue
            metrics = dict(zip(("loss", "iou"), np.mean(recent_metrics, 0).tolist(), strict=True))
            recent_metrics.clear()
            if should_checkpoint:
                metrics |= run_validation(module, loader, recipe)
                checkpoint_step = step
            if is_rank_zero:
                for name, value in metrics.items():
                    summary_writer.add_scalar(name, value, step)
                if should_checkpoint:
                    run_directory.save_checkpoint(module.network, optimiser, step)
                    summary_writer.flush()
                    run_directory.save_tensorboard_events(Path(log_directory))
                report(step, metrics)
    if is_rank_zero:
        run_directory.save_model(
            module.network,
            file.build_model_metadata(recipe.model) if recipe.task == "segment" else {},
        )


def prepare_training(job: TrainJob, device: torch.device) -> tuple[TrainModule, BatchLoader]:
    """Seed torch, and return the initialised module and the batch loader of `job` on `device`."""
    recipe = job.recipe
    architecture = job.recipe.model
    torch.manual_seed(recipe.seed)
    if recipe.task == "carry":
        module = PropagationModule(MaskPropagator())
        dataset = TrainDataset(recipe, job.splits, None)
        return module.to(device), BatchLoader(dataset, module.collate_clips, recipe, device)
    network = (
        load_network(job.start_model) if job.start_model else Network(architecture, pretrained=True)
    )
    if job.borrow_model:
        _copy_matching_weights(network, load_network(job.borrow_model))
    encode = (
        load_encoder(architecture, str(device), torch.get_num_threads())
        if architecture.has_frozen_encoder
        else None
    )
    splitter = None
    if job.start_model and architecture.things:
        runtime = load_runtime(
            job.start_model, Settings(device=device.type), torch.get_num_threads()
        )
        splitter = MaskSplitter(runtime, job.start_model.digest)
    dataset = TrainDataset(recipe, job.splits, encode, splitter)
    module_class = InstanceSegmentationModule if architecture.things else SegmentationModule
    return (
        module_class(network, recipe).to(device).train(),
        BatchLoader(dataset, module_class.collate_clips, recipe, device),
    )


def _copy_matching_weights(network: Network, source_network: Network) -> None:
    """Copy each tensor of `source_network` whose name and shape match into `network`.

    If the source has no instance or mask tracking head, their neck and edge refiner are
    initialised from the corresponding layers of its selection head.
    """
    target_state = network.state_dict()
    source_state = source_network.state_dict()
    for key, tensor in target_state.items():
        fallback_key = key.replace("finder.neck", "head.neck").replace("follower.", "head.readout.")
        source_tensor = source_state.get(
            key, source_state.get(fallback_key) if "neck" in key or "detail" in key else None
        )
        if source_tensor is not None and source_tensor.shape == tensor.shape:
            tensor.copy_(source_tensor)


def wrap_distributed(module: TrainModule) -> nn.Module:
    """Return `module`, wrapped in `DistributedDataParallel` if a process group is initialised."""
    if not dist.is_initialized():
        return module
    # Some ablations leave parameters unused.
    return DistributedDataParallel(module, find_unused_parameters=True)


def compute_gradients(
    module: nn.Module, batch: Batch, recipe: Recipe, step: int
) -> tuple[float, float]:
    """Run the forward and backward passes on `batch`, and return the mean loss and mean IoU.

    The means, and the gradients that are left in `module`, are over the views of all ranks.
    """
    with _create_autocast(module, recipe):
        loss, iou = module(batch, step / recipe.steps)
    # DDP averages over ranks, but ranks have unequal view counts, so rescale by the world size.
    total_loss, total_iou, view_count = _sum_across_ranks(loss.detach(), iou)
    (loss.sum() * get_rank_slice().step / view_count).backward()
    return total_loss / view_count, total_iou / view_count


@torch.no_grad()
def run_validation(module: TrainModule, loader: BatchLoader, recipe: Recipe) -> dict[str, float]:
    """Return the mean IoU per view of `module` on the held-out still images and videos."""
    metrics = {}
    module.eval()
    for kind, cache in loader.dataset.val_caches.items():
        if cache.size:
            with _create_autocast(module, recipe):
                clip_indices = range(cache.size)[get_rank_slice()]
                clip_ious = [
                    module(loader.collate_clips(SeededClip(cache.get_clip(clip_index))), 1.0)[1]
                    for clip_index in clip_indices
                ]
            iou = torch.cat([*clip_ious, next(module.parameters()).new_zeros(0)])
            _, total_iou, view_count = _sum_across_ranks(iou, iou)
            metrics[f"held_{kind}_iou"] = total_iou / view_count
    module.train()
    return metrics


def _sum_across_ranks(loss: Tensor, iou: Tensor) -> list[float]:
    """Return the sum of `loss` (N,), the sum of `iou` (N,) and N, each summed over all ranks."""
    sums = torch.stack([loss.sum(), iou.sum(), loss.new_tensor(len(loss))])
    if dist.is_initialized():
        dist.all_reduce(sums)
    return sums.tolist()


def _create_autocast(module: nn.Module, recipe: Recipe) -> torch.autocast:
    """Return an autocast context that enables bfloat16 only where it is fast and accurate."""
    device_type = next(module.parameters()).device.type
    if device_type == "cuda":
        # Before Ampere, as on a T4, bfloat16 is emulated and slower than float32.
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = torch.cpu._is_avx512_bf16_supported()
    is_accurate = device_type == "cuda" or _compute_min_grid_width(recipe) >= MIN_CPU_BFLOAT16_WIDTH
    is_enabled = recipe.mixed_precision and is_fast and is_accurate
    return torch.autocast(device_type, torch.bfloat16, enabled=is_enabled)


def _compute_min_grid_width(recipe: Recipe) -> int:
    """Return the width, in patches, of the narrowest view that `recipe` trains on."""
    portrait_width, _ = view_size(BoxXYXY(0, 0, 1, 2), recipe.data.patches)
    return (recipe.model.side or portrait_width) // PATCH
