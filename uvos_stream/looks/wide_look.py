"""A wide look, with all that linking needs to know of its frame."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from uvos_stream.looks.camera import Camera
from uvos_stream.looks.motion import Cue
from uvos_stream.looks.prediction import Prediction, reference_to
from uvos_stream.looks.roi_frame import RoiFrame
from uvos_stream.structures import EncodedView, FloatArray

Displacement = Callable[[], FloatArray]
"""How far each pixel of one wide look has gone by another. It is worked out only if needed."""


@dataclass(frozen=True, eq=False)
class WideLook:
    frame: RoiFrame
    encoded: EncodedView
    cue: Cue
    logits: FloatArray
    presence: float
    """With `logits`, what the head makes of it in its window."""
    camera: Camera

    @property
    def position(self) -> int:
        return self.frame.info.position

    @property
    def time_s(self) -> float:
        return self.frame.info.time_s

    def logits_of(self, seen: Prediction) -> FloatArray:
        """Those of a close look, at two cells to a patch. The smallest thing keeps a cell."""
        shares = seen.over(self.frame.bounds, (2 * self.logits.shape[2], 2 * self.logits.shape[1]))
        return (12 * (shares / max(float(shares.max()), 1e-3) - 0.5)).astype(np.float32)

    def prediction(self, logits: FloatArray, quality: float) -> Prediction:
        """A thing in it, from its logits at two cells to a patch."""
        view, logits = self.encoded.view, logits.astype(np.float32)
        reference = reference_to(self.encoded, logits)
        return Prediction(view.box, view.pixels, logits, quality, reference)
