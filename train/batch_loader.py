"""Loading of each training step's batch onto the device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import distributed as dist

from uvos_stream.train.batches import Batch, SeededClip
from uvos_stream.train.dataset import TrainDataset
from uvos_stream.train.recipe import Recipe

CollateFn = Callable[[list[SeededClip], Recipe], Batch]


@dataclass
class BatchLoader:
    """A deterministic mapping from a step index to this rank's batch."""

    dataset: TrainDataset
    collate_fn: CollateFn
    recipe: Recipe
    device: torch.device

    def __getitem__(self, step: int) -> Batch:
        """Return the batch of this rank's slice of the clips of `step`."""
        clips = [
            SeededClip(
                cache.get_shuffled_clip(draw_index),
                np.random.default_rng([self.recipe.seed, step, clip_index]),
            )
            for clip_index, (cache, draw_index) in list(
                enumerate(self.dataset.list_step_clips(step))
            )[get_rank_slice()]
        ]
        return self.collate_clips(*clips)

    def collate_clips(self, *clips: SeededClip) -> Batch:
        """Return `clips` as one batch on `self.device`."""
        return self.collate_fn([*clips], self.recipe).to_device(self.device)


def get_rank_slice() -> slice:
    """Return the slice that selects this rank's items of a list. Its step is the world size."""
    is_distributed = dist.is_initialized()
    return (
        slice(dist.get_rank(), None, dist.get_world_size()) if is_distributed else slice(0, None, 1)
    )
