"""The metadata of an opened video."""

from dataclasses import dataclass

from uvos_stream.hints import Hint
from uvos_stream.video.fingerprint import Fingerprint
from uvos_stream.video.index import Int64Array, VideoIndex
from uvos_stream.video.source import Source


@dataclass(frozen=True)
class IndexedVideo:
    """The metadata that a worker needs to decode any span of a video."""

    source: Source
    index: VideoIndex
    sampled_frames: Int64Array
    """The frame number at each position, with shape (N,)."""
    frame_rate: float
    """Sampled frames per second."""
    blocks: list[range]
    lead_in: int
    """The number of frames that a span reads before its first block."""
    cuts: list[int] | None
    hints: tuple[Hint, ...] = ()
    fingerprint: Fingerprint | None = None
    """None if the video's rows are not written to a table."""

    @property
    def hint_positions(self) -> dict[int, int]:
        """The position of each hinted frame, by frame number."""
        frames = {hint.frame for hint in self.hints if hint.frame is not None}
        return {frame: int(self.sampled_frames.searchsorted(frame)) for frame in frames}

    @property
    def duration_s(self) -> float:
        """The duration of the entire video, including the duration of its last frame."""
        times_s = self.index.times_s
        return float(times_s[-1] * len(times_s) / max(1, len(times_s) - 1))
