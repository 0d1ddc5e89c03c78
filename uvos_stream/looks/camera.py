"""How a shot's camera is held, which decides who its subjects are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

FIXED_SHIFT, MOUNTED_SHIFT = 0.6, 0.15
"""Between wide looks, a steady hand moves less than the first, and a tripod than the second."""
STEADY_LOOKS = 4
"""Whether a camera stands still is judged over the looks within so many."""
POINTED = 0.25
"""One that moves at this share of all the looks has someone behind it, even while it rests."""


@dataclass(frozen=True, slots=True)
class Camera:
    fixed: bool
    """Whether it stands still at most of the looks nearby, so that a pause does not count."""
    mounted: bool
    """Whether it stands too still, for too long, for anyone to be pointing it at something."""

    @classmethod
    def of(cls, near: Sequence[float], shot: Sequence[float]) -> Self:
        """From its shifts between the looks nearby, and between all of the shot's that are known.

        >>> Camera.of([0, 0, 0], [0, 0, 0, 4, 5])
        Camera(fixed=True, mounted=False)
        """
        fixed, steady = (
            2 * sum(shift < most for shift in near) > len(near)
            for most in (FIXED_SHIFT, MOUNTED_SHIFT)
        )
        pointed = sum(shift >= FIXED_SHIFT for shift in shot) > POINTED * len(shot)
        return cls(fixed, steady and not pointed)
