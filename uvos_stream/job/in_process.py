"""Sequential execution of a job's stages in the current process."""

import logging
from collections.abc import Callable, Iterator

import cv2

from uvos_stream.job.crf_stage import refine_estimates
from uvos_stream.job.decode_stage import DecodeStage
from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.joiner import BlockJoiner, JoinedRows, JoinState
from uvos_stream.job.model_stage import ModelStage
from uvos_stream.job.settings import JobSettings
from uvos_stream.job.span import Span, SpanRows
from uvos_stream.looks.guide import Guide
from uvos_stream.looks.linker import describe_left_out
from uvos_stream.looks.seam import Seam
from uvos_stream.models.file import ModelFile
from uvos_stream.models.load import load_runtime, prepare_model
from uvos_stream.structures import Frame

log = logging.getLogger(__name__)


class InProcessPipeline:
    """The decode, model and CRF stages for one video.

    `on_hint_progress` is called with each position that hint tracking reaches.
    """

    def __init__(
        self,
        video: IndexedVideo,
        model: ModelFile,
        settings: JobSettings,
        thread_count: int | None = None,
        on_hint_progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        prepare_model(model, settings)
        self._video = video
        self._settings = settings
        self._on_hint_progress = on_hint_progress
        self._decode_stage = DecodeStage(video, model, settings)
        runtime = load_runtime(model, settings, thread_count or cv2.getNumberOfCPUs())
        self._model_stage = ModelStage(runtime, model, settings)

    @property
    def damage(self) -> str | None:
        """A description of the decoding damage that has been detected so far, or None."""
        return self._decode_stage.reader.damage

    def iter_joined_rows(self) -> Iterator[JoinedRows]:
        video = self._video
        frame_count = len(self._video.sampled_frames)
        if not frame_count:
            return
        joiner = BlockJoiner(video.sampled_frames, video.blocks, {0: JoinState()}, video.hints)
        span = Span(0, frame_count, Seam(), self._track_hints() if video.hints else None)
        tracker = self._model_stage.create_span_tracker(
            video, span, self._decode_stage.iter_chunks(0, frame_count)
        )
        for stop, estimates in tracker.iter_estimates():
            rows = refine_estimates(estimates, video.source.video, self._settings.crf)
            yield from joiner.add_rows(SpanRows([tracker.keyframe_pass], stop, rows))
        if joiner.has_omitted_subjects:
            log.warning("%s", describe_left_out(video.source.video, self._settings.subjects))

    def _track_hints(self) -> Guide:
        def read_frames(positions: range) -> list[Frame]:
            self._on_hint_progress(positions.start)
            return self._decode_stage.read_prompt_frames(positions)

        prompted_tracks = self._model_stage.track_hints(self._video, read_frames)
        for warning in prompted_tracks.missed:
            log.warning("%s: %s.", self._video.source.video, warning)
        return prompted_tracks
