"""The training and validation clips of a recipe, and the clips of each step."""

import hashlib
from pathlib import Path

from uvos_stream.storage.cache import get_cache_directory
from uvos_stream.train.clip_sampler import ClipSampler
from uvos_stream.train.mask_splitter import MaskSplitter
from uvos_stream.train.recipe import Recipe
from uvos_stream.train.sample_cache import EncodeFn, SampleCache
from uvos_stream.train.sequences import DataSplits, TrainSequence
from uvos_stream.train.triplet_sampler import TripletSampler

SAMPLER_VERSION = 5
"""Increment this when sampling changes, to invalidate the cached clips."""
TRAIN_SUBSET, VAL_SUBSET, LOOKALIKE_SUBSET, DEGRADED_SUBSET = range(4)
"""These values are part of the random seeds and of the cache directory names."""
MAX_VAL_STILLS = 120
VAL_CLIPS_PER_VIDEO = 6
CacheSizes = tuple[int | None, ...]


class TrainDataset:
    """The sample caches of every subset. A pair of caches is ordered (still images, videos)."""

    def __init__(
        self,
        recipe: Recipe,
        splits: DataSplits,
        encode: EncodeFn | None,
        splitter: MaskSplitter | None = None,
    ) -> None:
        self.batch_settings = recipe.batch
        data_settings = recipe.data
        cache_directory = _compute_cache_directory(
            recipe,
            splits,
            (splitter.model_digest if splitter else "")
            + (str(data_settings.held_frames) if data_settings.held_frames else ""),
        )

        def create_caches(
            split: list[TrainSequence], subset: int, sizes: CacheSizes
        ) -> list[SampleCache]:
            """Return one cache for the still images of `split`, and one for its videos."""
            sequences_by_kind = [
                [sequence for sequence in split if sequence.is_still == is_still]
                for is_still in (True, False)
            ]
            clip_sampler = ClipSampler(
                data_settings,
                recipe.model,
                sequences_by_kind[0],
                subset == LOOKALIKE_SUBSET,
                subset == DEGRADED_SUBSET,
                splitter,
            )
            sampler = clip_sampler if recipe.task == "segment" else TripletSampler(data_settings)
            seed = recipe.seed
            return [
                SampleCache(
                    sequences,
                    sampler,
                    size,
                    (seed, subset, kind_index),
                    cache_directory / f"{subset}{kind_index}",
                    encode,
                )
                for kind_index, (sequences, size) in enumerate(
                    zip(sequences_by_kind, sizes, strict=True)
                )
            ]

        train_sizes = (data_settings.still_groups, data_settings.video_groups)
        self.train_caches = create_caches(splits.train, TRAIN_SUBSET, train_sizes)
        reduced_sizes = tuple(size and -(-size // 5) for size in train_sizes)
        self.lookalike_caches = create_caches(splits.train, LOOKALIKE_SUBSET, reduced_sizes)
        self.degraded_cache, _ = create_caches(splits.train, DEGRADED_SUBSET, reduced_sizes)
        val_still_count = sum(sequence.is_still for sequence in splits.val)
        val_sizes = (
            min(val_still_count, MAX_VAL_STILLS),
            (len(splits.val) - val_still_count) * VAL_CLIPS_PER_VIDEO,
        )
        self.val_caches = dict(
            zip(("stills", "videos"), create_caches(splits.val, VAL_SUBSET, val_sizes), strict=True)
        )

    def list_step_clips(self, step: int) -> list[tuple[SampleCache, int]]:
        """Return the clips of `step`, as arguments for `SampleCache.get_shuffled_clip`.

        The result depends only on `step`, so a resumed run gets the same clips.
        """
        settings = self.batch_settings
        requested_counts = enumerate((settings.stills, settings.videos))
        clip_counts = [
            (kind_index, count)
            for kind_index, count in requested_counts
            if self.train_caches[kind_index].sequences and count
        ]
        if len(clip_counts) == 2 and settings.stills_first:
            clip_counts = clip_counts[:1] if step < settings.stills_first else clip_counts[1:]
        elif len(clip_counts) == 2 and settings.stills_every:
            clip_counts = (
                clip_counts[:1] if (step + 1) % settings.stills_every == 0 else clip_counts[1:]
            )
        use_lookalikes = settings.twins_after is not None and step >= settings.twins_after
        degraded_count = settings.rough if self.degraded_cache.sequences else 0
        return [
            (self.degraded_cache, draw_index)
            for draw_index in range(step * degraded_count, (step + 1) * degraded_count)
        ] + [
            (self.lookalike_caches[kind_index], draw_index // 3)
            if use_lookalikes and draw_index % 3 == 0
            else (self.train_caches[kind_index], draw_index)
            for kind_index, count in clip_counts
            for draw_index in range(step * count, (step + 1) * count)
        ]


def _compute_cache_directory(recipe: Recipe, splits: DataSplits, key_suffix: str) -> Path:
    """Return a directory named by a hash of the inputs that determine the content of a clip.

    The rest of `recipe` is excluded, so that runs with different heads share cached clips.
    """
    data_fields = recipe.data.model_dump(
        exclude={"root", "still_groups", "video_groups", "held_frames"}
    )
    architecture = recipe.model
    sampler_fields = (
        architecture.encoder,
        architecture.side,
        architecture.things,
        architecture.manet.reference,
        recipe.seed,
    )
    key = (
        repr((SAMPLER_VERSION, recipe.task, splits.digest, data_fields, sampler_fields))
        + key_suffix
    )
    return get_cache_directory() / "features" / hashlib.sha256(key.encode()).hexdigest()[:16]
