"""The decode stage, which opens a video and reads its spans in chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from uvos_stream.hints import Hint
from uvos_stream.job.hint_checks import find_hint_errors
from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.settings import JobSettings
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.masks.records import ShardPlan
from uvos_stream.models.file import ModelFile
from uvos_stream.structures import Frame
from uvos_stream.video.fingerprint import compute_fingerprint, has_same_version
from uvos_stream.video.index import index_video
from uvos_stream.video.reader import VideoReader
from uvos_stream.video.sampling import select_frames
from uvos_stream.video.source import Source

_MAX_CHUNK_FRAMES = 32  # applies even if the frames are far below `workers.chunk_mb`


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive decoded frames, with the decoding damage that has been detected so far."""

    frames: list[Frame]
    is_last: bool
    damage: str | None


def open_video(
    source: Source,
    model: ModelFile,
    settings: JobSettings,
    hints: Sequence[Hint] = (),
    plan: ShardPlan | None = None,
    *,
    with_fingerprint: bool = True,
) -> IndexedVideo:
    """Index `source`, select its sampled frames, and return the resulting `IndexedVideo`.

    Computing the fingerprint (`with_fingerprint`) may read the entire file. When a stored `plan` is
    resumed, its cuts are reused, and so is its fingerprint if `source` is unmodified.
    """
    source = source.pin_size()
    index = index_video(source)
    sampled_frames = select_frames(index, settings.fps, settings.start, settings.end)
    with VideoReader(source, index, sampled_frames, settings.decode) as reader:
        schedule = LookSchedule(model, settings, reader.frame_rate)
        cuts = None
        if errors := find_hint_errors(hints, reader, settings):
            raise source.build_error(f"its stored hints are no longer valid: {'; '.join(errors)}")
        if schedule.rule.is_anchored:
            cuts = list(plan.cuts) if plan and plan.cuts is not None else reader.find_cuts()
    blocks = schedule.blocks(len(sampled_frames))
    fingerprint = None
    if plan and has_same_version(source, plan.fingerprint):
        fingerprint = plan.fingerprint
    elif with_fingerprint:
        fingerprint = compute_fingerprint(source)
    return IndexedVideo(
        source,
        index,
        sampled_frames,
        reader.frame_rate,
        blocks,
        schedule.lead_in,
        cuts,
        tuple(hints),
        fingerprint,
    )


class DecodeStage:
    """The frame decoder for one video."""

    def __init__(self, video: IndexedVideo, model: ModelFile, settings: JobSettings) -> None:
        self._video = video
        self._max_chunk_bytes = settings.workers.chunk_mb * 1e6
        self._schedule = LookSchedule(model, settings, video.frame_rate)
        self.reader = VideoReader(video.source, video.index, video.sampled_frames, settings.decode)

    def iter_chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield, in chunks, every frame that is required to track positions [`start`, `stop`)."""
        frames = list[Frame]()
        byte_count = 0
        with self.reader as reader:
            for frame in self._schedule.read(reader, start, stop, self._video.cuts):
                is_full = (
                    byte_count + frame.pixels.nbytes > self._max_chunk_bytes
                    or len(frames) == _MAX_CHUNK_FRAMES
                )
                if frames and is_full:
                    yield Chunk(frames, False, reader.damage)
                    frames = []
                    byte_count = 0
                frames.append(frame)
                byte_count += frame.pixels.nbytes
        yield Chunk(frames, True, reader.damage)

    def read_prompt_frames(self, positions: range) -> list[Frame]:
        """Decode and return the frames among `positions` on which hinted subjects are tracked."""
        return self._schedule.guide_frames(
            self.reader, positions, set(self._video.hint_positions.values())
        )
