"""Frame sampling by timestamp."""

import numpy as np

from uvos_stream.video.index import IMAGE_SEQUENCE_FPS, Int64Array, VideoIndex

_TIME_EPSILON_S = 1e-9


def select_frames(
    index: VideoIndex,
    fps: float | None = None,
    start: float | None = None,
    end: float | None = None,
) -> Int64Array:
    """Return the (N,) indices of the frames whose time in seconds is in [`start`, `end`).

    If `fps` is set, select only the first frame at or after each multiple of 1 / `fps`.

    >>> from uvos_stream.video.index import index_video
    >>> from uvos_stream.video.inputs import find_source
    >>> index = index_video(find_source("clip.mp4"))  # 20 frames per second
    >>> select_frames(index, fps=2, start=1, end=3)
    array([20, 30, 40, 50])
    """
    times_s = index.times_s + _TIME_EPSILON_S
    is_selected = (times_s >= (start or 0)) & (times_s < (np.inf if end is None else end))
    if fps:
        is_selected &= np.diff(np.floor(times_s * min(fps, 1 / _TIME_EPSILON_S)), prepend=-1) > 0
    return np.flatnonzero(is_selected)


def estimate_frame_rate(index: VideoIndex, sampled_frames: Int64Array) -> float:
    """Return the rate of `sampled_frames` in frames per second, ignoring pauses and bursts."""
    intervals = np.diff(index.times_s[sampled_frames])
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return IMAGE_SEQUENCE_FPS
    # Average the inliers, because the median retains the rounding error of a coarse time base.
    median = np.quantile(intervals, 0.5, method="lower")
    inliers = intervals[(intervals >= median / 2.5) & (intervals <= median * 2.5)]
    return float(f"{1 / inliers.mean():.5g}")
