"""Each head's rule for selecting the keyframes that a view attends to.

Batch jobs, live streams and training share these rules. They are separate from the heads because
CPU workers never import torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from uvos_stream.models.architecture import Architecture
from uvos_stream.settings import WindowSettings
from uvos_stream.structures import FloatArray

RandomIndexFunction = Callable[[int], int]
"""A seeded function that maps n to a random integer in [0, n)."""


def build_window_edges(view_count: int, window_size: int) -> FloatArray:
    """Return edges (`view_count`, `view_count`) from every view to the first `window_size` views.

    `edges[i, j]` is 1 if view i attends to view j.
    """
    return np.tile(np.arange(view_count) < window_size, (view_count, 1)).astype(np.float32)


def select_reference_frame(
    reference_kind: str,
    position: int,
    candidate_positions: Sequence[int],
    first_position: int,
    random_index: RandomIndexFunction,
) -> int:
    """Return the position of MANet's reference frame for the frame at `position`.

    `reference_kind` is `first`, `previous` or `random`, as in table I of the paper. The last two
    select from `candidate_positions`.
    """
    previous_position = max(
        (candidate for candidate in candidate_positions if candidate < position), default=position
    )
    random_position = candidate_positions[random_index(len(candidate_positions))]
    return {"first": first_position, "previous": previous_position, "random": random_position}[
        reference_kind
    ]


@dataclass(frozen=True)
class RgblWindow:
    """RGBL's window: all nearby detection keyframes, or anchors spaced evenly over the shot."""

    settings: WindowSettings
    is_anchored: bool
    """Whether a batch job samples the window from the whole shot instead of from nearby frames."""

    def get_anchor_positions(self, position: int, shot: range) -> list[int]:
        """Return the midpoints of `settings.frames` equal segments of `shot`."""
        frame_count = self.settings.frames
        midpoints = shot.start + (np.arange(frame_count) + 0.5) * len(shot) / frame_count
        return sorted(set(midpoints.astype(int).tolist()))

    def select_positions(
        self,
        position: int,
        nearby_positions: Sequence[int],
        first_position: int,
        random_index: RandomIndexFunction,
    ) -> list[int]:
        """Return all `nearby_positions` of detection keyframes as the window of `position`."""
        return list(nearby_positions)

    def build_clip_edges(
        self, view_count: int, keyframe_count: int, *, is_pair: bool, is_causal: bool
    ) -> FloatArray:
        """Return the edges (`view_count`, `view_count`) of a training clip.

        Every view attends to the detection keyframes, which are the first `keyframe_count` views.
        If `is_causal` is set, no view attends to a later one.
        """
        edges = build_window_edges(view_count, keyframe_count)
        return np.tril(edges) if is_causal else edges


@dataclass(frozen=True)
class ManetWindow:
    """MANet's window: a single reference frame."""

    settings: WindowSettings
    is_anchored: bool
    reference_kind: str

    def get_anchor_positions(self, position: int, shot: range) -> list[int]:
        """Return the start of `shot`, or the last multiple of `settings.renew` if that is later."""
        renew_interval = self.settings.renew
        return [
            max(shot.start, position - position % renew_interval) if renew_interval else shot.start
        ]

    def select_positions(
        self,
        position: int,
        nearby_positions: Sequence[int],
        first_position: int,
        random_index: RandomIndexFunction,
    ) -> list[int]:
        """Return the reference: the shot's `first_position`, or an earlier nearby keyframe."""
        earlier_positions = [
            candidate for candidate in nearby_positions if candidate < position
        ] or [position]
        return [
            select_reference_frame(
                self.reference_kind, position, earlier_positions, first_position, random_index
            )
        ]

    def build_clip_edges(
        self, view_count: int, keyframe_count: int, *, is_pair: bool, is_causal: bool
    ) -> FloatArray:
        """Return the edges (`view_count`, `view_count`) from each view to its reference."""
        edges = build_window_edges(view_count, 1)  # The sampler puts the reference first.
        # In a pair, each of the two views is the reference of the other.
        edges[0] = np.roll(edges[0], int(is_pair))
        return edges


def create_window_rule(
    architecture: Architecture, settings: WindowSettings
) -> RgblWindow | ManetWindow:
    if architecture.name == "manet":
        return ManetWindow(
            settings, architecture.manet.reference == "first", architecture.manet.reference
        )
    return RgblWindow(settings, settings.sampling == "video")
