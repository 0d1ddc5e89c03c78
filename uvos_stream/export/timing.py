"""The frame timestamps and the start timecode of an exported video."""

import re
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from uvos_stream.video.index import Int64Array, VideoIndex

_STANDARD_FRAME_RATES = [
    Fraction(nominal_rate * 1000, denominator)
    for nominal_rate in (24, 25, 30, 48, 50, 60, 100, 120)
    for denominator in (1000, 1001)
]
_MAX_TICKS = 2**31 - 1
"""MP4 and MOV store a frame's duration and its composition time offset in 32 bits."""
_MAX_REORDERED_FRAMES = 16


@dataclass(frozen=True)
class Timing:
    """The presentation timestamps of the N frames of an exported video."""

    ticks: Int64Array
    """The start of each frame, from 0, then the end of the last: (N + 1,) units of `time_base`."""
    time_base: Fraction
    reaches_source_end: bool
    """Whether the last frame ends where the source ends."""

    @classmethod
    def from_index(cls, index: VideoIndex, frames: Int64Array) -> Timing:
        """Return the timing of the ascending (N,) `frames` of the video that `index` describes."""
        time_base = _choose_time_base(index, frames)
        source_ticks = np.rint(index.times_s / float(time_base)).astype(np.int64)
        last_duration = (
            np.median(np.diff(source_ticks[-9:])) if len(source_ticks) > 1 else 1 / (24 * time_base)
        )
        source_ticks = np.append(source_ticks, source_ticks[-1] + round(last_duration))
        # The last frame covers as many source frames as the preceding ones do.
        stride = int(np.ceil(np.median(np.diff(frames[-9:])))) if len(frames) > 1 else 1
        end_frame = min(frames[-1] + stride, len(index))
        ticks = source_ticks[np.append(frames, end_frame)] - source_ticks[frames[0]]
        # Encoders reject duplicate timestamps, so `ticks` is made strictly increasing.
        offsets = np.arange(len(ticks))
        return cls(
            np.maximum.accumulate(ticks - offsets) + offsets, time_base, end_frame == len(index)
        )

    @property
    def frame_rate(self) -> Fraction:
        """The nominal frame rate: the reciprocal of the median frame duration."""
        median_duration_s = int(np.median(np.diff(self.ticks))) * self.time_base
        return (1 / median_duration_s).limit_denominator(1001) or Fraction(1)


def _choose_time_base(index: VideoIndex, frames: Int64Array) -> Fraction:
    """Return the source's time base, or a coarser one if the gaps in `frames` would overflow it."""
    time_base = 1 / rate if (rate := _infer_constant_frame_rate(index)) else index.time_base
    times_s = np.append(index.times_s[frames], index.times_s[-1])
    delayed_times_s = times_s[np.maximum(np.arange(len(times_s)) - _MAX_REORDERED_FRAMES, 0)]
    max_delay_s = (times_s - delayed_times_s).max()
    candidates = (time_base, Fraction(1, 90_000))
    valid_time_bases = (
        candidate for candidate in candidates if max_delay_s < _MAX_TICKS * candidate
    )
    # 1/10,000 is the coarsest time base that FFmpeg writes.
    return next(valid_time_bases, Fraction(1, 10_000))


def _infer_constant_frame_rate(index: VideoIndex) -> Fraction | None:
    """Return the constant frame rate of `index` if rounding made its frame durations uneven.

    A coarse time base, such as Matroska's 1 ms, causes such rounding. Return None otherwise.
    """
    if len(np.unique(np.diff(index.pts))) != 2 or index.time_base > Fraction(1, 500):
        return None
    frame_indices = np.arange(len(index))
    tick_s = float(index.time_base)
    rates = [*_STANDARD_FRAME_RATES, Fraction(round(frame_indices[-1] / index.times_s[-1]) or 1)]
    errors_s = {rate: np.abs(index.times_s - frame_indices / float(rate)).max() for rate in rates}
    best_rate = min(errors_s, key=errors_s.__getitem__)
    return best_rate if errors_s[best_rate] <= tick_s else None


def advance_timecode(timecode: str, frame_count: int, frame_rate: float) -> str | None:
    """Return the SMPTE `timecode` advanced by `frame_count` frames. `;` denotes drop-frame.

    Return None if `timecode` is malformed or `frame_rate` is below 1.

    >>> advance_timecode("10:20:30:12", 30, 24), advance_timecode("00:00:59;29", 1, 29.97)
    ('10:20:31:18', '00:01:00;02')
    """
    if not (match := re.fullmatch(r"(\d+):(\d+):(\d+)([:;])(\d+)", timecode)) or frame_rate < 1:
        return None
    hours, minutes, seconds, frame = map(int, match.group(1, 2, 3, 5))
    nominal_rate = round(frame_rate)
    minutes = 60 * hours + minutes
    # Drop-frame timecode skips `drop_count` frame numbers in each minute except every tenth.
    drop_count = nominal_rate // 15 * (match[4] == ";")
    total_frames = (
        (60 * minutes + seconds) * nominal_rate
        + frame
        - drop_count * (minutes - minutes // 10)
        + frame_count
    )
    ten_minute_count, remainder = divmod(total_frames, 600 * nominal_rate - 9 * drop_count)
    total_frames += drop_count * (
        9 * ten_minute_count + max(remainder - drop_count, 0) // (60 * nominal_rate - drop_count)
    )
    seconds, frame = divmod(total_frames, nominal_rate)
    return (
        f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{match[4]}{frame:02}"
    )
