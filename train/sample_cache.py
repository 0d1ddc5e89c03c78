"""Indexed clips as tensors. Each clip is sampled and encoded once, then cached on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from uvos_stream.storage.disk import replace_atomically
from uvos_stream.structures import FloatArray, Pixels
from uvos_stream.train.clip_sampler import ClipSampler
from uvos_stream.train.sequences import TrainSequence
from uvos_stream.train.triplet_sampler import TripletSampler

EncodeFn = Callable[[Pixels], FloatArray]
Sample = dict[str, Tensor]
"""One view's `ViewArrays` as tensors, plus its `features` if the encoder is frozen."""


@dataclass(frozen=True)
class SampleCache:
    """The clips of a list of still images or videos. Each index always yields the same clip."""

    sequences: list[TrainSequence]
    sampler: ClipSampler | TripletSampler
    size: int | None
    """The number of distinct clips. If None, it is unlimited and no clip is cached."""
    seed: tuple[int, ...]
    directory: Path
    encode: EncodeFn | None

    def get_clip(self, clip_index: int) -> list[Sample]:
        """Return clip `clip_index` from the disk cache, or generate it on a cache miss."""
        path = self.directory / f"{clip_index}.safetensors"
        if path.exists():
            samples: dict[int, Sample] = {}
            for key, tensor in load_file(path).items():
                view_index, name = key.split(".")
                samples.setdefault(int(view_index), {})[name] = tensor
            return [samples[index] for index in sorted(samples)]
        clip = self._generate_clip(clip_index)
        if self.size:
            tensors = {
                f"{index}.{name}": sample[name]
                for index, sample in enumerate(clip)
                for name in sample
            }
            with replace_atomically(path) as temporary_path:
                save_file(tensors, temporary_path)
        return clip

    def get_shuffled_clip(self, draw_index: int) -> list[Sample]:
        """Return the clip at `draw_index` in training order, which is reshuffled every epoch."""
        if not self.size:
            return self.get_clip(draw_index)
        epoch, index = divmod(draw_index, self.size)
        order = np.random.default_rng([*self.seed, 1, epoch]).permutation(self.size)
        return self.get_clip(int(order[index]))

    def _generate_clip(self, clip_index: int) -> list[Sample]:
        order = np.random.default_rng(self.seed).permutation(len(self.sequences))
        sequence = self.sequences[order[clip_index % len(order)]]
        rng = np.random.default_rng([*self.seed, 0, clip_index])
        sample_clip = (
            self.sampler.sample_still_clip if sequence.is_still else self.sampler.sample_video_clip
        )
        clip = []
        for arrays in sample_clip(rng, sequence):
            sample = {name: torch.tensor(array) for name, array in arrays.items()}
            if self.encode:  # Float8 features are as precise as the int8 encoder's output.
                features = torch.tensor(self.encode(arrays["pixels"]))
                sample["features"] = features.to(torch.float8_e4m3fn)
            clip.append(sample)
        return clip
