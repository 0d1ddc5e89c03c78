"""A job's unit of work, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from uvos_stream.looks.guide import Guide
from uvos_stream.looks.seam import Seam, Survey


@dataclass(frozen=True, slots=True)
class Span:
    """Positions [start, stop) of a video: consecutive blocks, for one decoder and one tracker."""

    start: int
    stop: int
    overlap_masks: Seam | None
    """None until the previous block's keyframe pass is complete."""
    prompted_tracks: Guide | None = None
    thread_count: int = 1
    """The number of inference threads."""
    max_pixel_count: int | None = None
    """The full-resolution frame size that memory is reserved for. Larger frames abort the span."""


@dataclass(frozen=True, slots=True)
class SpanRows:
    """A batch of a span's rows that ends at position `stop`. Subjects have track keys, not ids."""

    keyframe_passes: list[Survey]
    """The keyframe passes of the blocks that contain `rows`."""
    stop: int
    rows: pa.RecordBatch
    damage: str | None = None

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        passes_by_block = {
            keyframe_pass.block: keyframe_pass
            for part in parts
            for keyframe_pass in part.keyframe_passes
        }
        rows = pa.concat_batches([part.rows for part in parts])
        return cls(list(passes_by_block.values()), parts[-1].stop, rows, parts[-1].damage)
