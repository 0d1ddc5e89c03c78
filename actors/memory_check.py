"""Rejects a job before it starts if one worker does not fit in the largest node's memory."""

from collections.abc import Iterable
from itertools import islice

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.job.memory_estimate import MemoryEstimator, VideoShape
from uvos_stream.video.index import index_video
from uvos_stream.video.sampling import estimate_frame_rate, select_frames
from uvos_stream.video.source import Source

_MAX_VIDEO_SHAPE = VideoShape(8192, 8192, frame_rate=240, frame_count=10_000)
_MAX_INDEXED_INPUTS = 16


def check_worker_fits(
    estimator: MemoryEstimator, sources: Iterable[Source], limit_bytes: int, location: str
) -> None:
    """Raise a `UsageError` if a worker fits in `limit_bytes` for none of the first `sources`.

    No input is read if even the largest video would fit. The job also checks each video when it
    opens it, and a video that is too large fails without affecting the others.
    """

    def can_fit_worker(shape: VideoShape) -> bool:
        return estimator.estimate_worker_bytes(estimator.estimate_span_bytes(shape)) <= limit_bytes

    if can_fit_worker(_MAX_VIDEO_SHAPE):
        return
    settings = estimator.settings
    oversized_shapes: dict[str, VideoShape] = {}
    for source in islice(sources, _MAX_INDEXED_INPUTS):
        if source.error_message:
            continue
        try:
            index = index_video(source.pin_size())
        except UvosError:  # The job reports the error when it opens the video.
            continue
        sampled_frames = select_frames(index, settings.fps, settings.start, settings.end)
        shape = VideoShape.from_index(
            index, estimate_frame_rate(index, sampled_frames), len(sampled_frames)
        )
        if can_fit_worker(shape):
            return
        oversized_shapes[source.video] = shape
    if oversized_shapes:
        video = max(
            oversized_shapes,
            key=lambda video: estimator.estimate_span_bytes(oversized_shapes[video]),
        )
        cause = estimator.describe_shortage(oversized_shapes[video], limit_bytes, location)
        raise UsageError(f"Cannot segment {video}: {cause}.")
    if estimator.estimate_worker_bytes() > limit_bytes:
        cause = estimator.describe_shortage(None, limit_bytes, location)
        raise UsageError(f"Cannot start: {cause}.")
