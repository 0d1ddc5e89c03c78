"""The schema of a recipe, which holds every setting of a training run."""

from typing import Literal

from pydantic import Field

from uvos_stream.config import Section
from uvos_stream.models.architecture import Architecture

MAX_GROUPS = 10_000_000
MAX_BATCH_CLIPS = 100_000


class DataSource(Section):
    path: str = Field(".", description="A dataset directory, relative to `data.root`.")
    split: str | None = Field(
        None, description="A split file in DAVIS's `ImageSets/`, such as `train`."
    )
    repeat: int = Field(1, ge=1, le=100, description="The sampling weight of each of its items.")


class DataSettings(Section):
    """Dataset settings. A `group` is a clip: a few views of one augmented still image or video."""

    root: str = Field("data", description="The directory that `--data` sets.")
    sets: tuple[DataSource, ...] = (DataSource(),)
    held_videos: tuple[str, ...] = Field((), description="The videos held out for validation.")
    held_stills: float = Field(0, ge=0, lt=1, description="The fraction of still images held out.")
    held_frames: float = Field(
        0, ge=0, lt=1, description="The final fraction of each video's masks held out."
    )
    still_groups: int | None = Field(
        None,
        ge=1,
        le=MAX_GROUPS,
        description="The number of still image clips to cache and reuse. None disables the cache.",
    )
    video_groups: int | None = Field(
        None, ge=1, le=MAX_GROUPS, description="The number of video clips to cache and reuse."
    )
    sampling: Literal["spaced", "segments", "pairs"] = Field(
        "spaced",
        description="How a clip's frames are sampled: at a stride of 1 to 11; one from each "
        "segment of the video, as in RGBL; or a reference and one frame, as in MANet.",
    )
    window: int = Field(
        4, ge=1, le=15, description="The maximum number of detection views in a clip: T'."
    )
    patches: int = Field(375, ge=16, le=4096, description="The size of a view, in patches.")
    empty: float = Field(0.12, ge=0, le=1, description="The fraction of clips with no subject.")
    paste: bool = Field(True, description="Whether to paste in distractors and small subjects.")
    rotation: float = Field(8, ge=0, le=180, description="The maximum rotation, in degrees.")


class BatchSettings(Section):
    """The global batch size, in clips, which does not depend on the number of workers."""

    stills: int = Field(8, ge=0, le=MAX_BATCH_CLIPS)
    videos: int = Field(1, ge=0, le=MAX_BATCH_CLIPS)
    rough: int = Field(
        0,
        ge=0,
        le=MAX_BATCH_CLIPS,
        description="Additional still image clips that are noisy, dark, compressed or close-ups.",
    )
    twins_after: int | None = Field(
        None, ge=0, description="From this step, a third of the clips have lookalike distractors."
    )
    stills_every: int | None = Field(
        None,
        ge=2,
        description="Use only still images at this step interval, and only videos otherwise.",
    )
    stills_first: int = Field(
        0, ge=0, description="Use only still images for this many steps, then only videos."
    )


class OptimiserSettings(Section):
    name: Literal["muon", "adamw", "sgd"] = "adamw"
    rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    warmup: int = Field(0, ge=0, description="The number of linear warm-up steps.")
    power: float = Field(
        1.0, ge=0, description="The power of the learning rate's polynomial decay to zero."
    )
    clip: float | None = Field(1.0, gt=0, description="The maximum gradient norm.")


class Recipe(Section):
    task: Literal["segment", "carry"] = Field(
        "segment", description="`segment` trains a model, and `carry` the mask propagator."
    )
    start: str | None = Field(
        None, description="The initial weights and architecture: `rgbl`, `manet` or a model file."
    )
    borrow: str | None = Field(
        None, description="A model whose matching layers initialise those of `model`."
    )
    choice_only: bool = Field(
        False, description="Train only the selection head, not the instance or mask tracking head."
    )
    model: Architecture = Architecture()
    data: DataSettings = DataSettings()
    batch: BatchSettings = BatchSettings()
    optimiser: OptimiserSettings = OptimiserSettings()
    steps: int = Field(1000, ge=1)
    overlap_weight: float = Field(
        1, ge=0, description="The weight of a soft IoU loss, which the papers do not use."
    )
    true_regions: float = Field(
        0.3,
        ge=0,
        le=1,
        description="The fraction of steps in which RGBL uses jittered ground-truth boxes.",
    )
    checkpoint_every: int = Field(250, ge=1, description="Steps between checkpoints.")
    seed: int = Field(0, ge=0)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    mixed_precision: bool = Field(
        True, description="Use bfloat16 if the device supports it natively."
    )
