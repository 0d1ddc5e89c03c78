"""Host memory estimates for worker slots. docs/benchmarks.md compares them with measured RSS."""

import math
from dataclasses import dataclass, replace
from typing import Self

from uvos_stream.errors import UvosError
from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.settings import JobSettings
from uvos_stream.looks.schedule import LookSchedule
from uvos_stream.looks.view import PATCH
from uvos_stream.models.file import ModelFile
from uvos_stream.settings import DecodeSettings
from uvos_stream.structures import FrameInfo
from uvos_stream.video.image import compute_scaled_size
from uvos_stream.video.index import VideoIndex

MB = 10**6

_CPU_MODEL_BYTES = 220 * MB  # an idle model actor, with ONNX Runtime and the graphs
_GPU_MODEL_BYTES = 2000 * MB  # with torch and CUDA's libraries; not measured on a GPU
_TEXT_PROMPT_BYTES = 220 * MB  # SigLIP's image graph
_HINT_BYTES = 750 * MB  # SAM's graphs and activations
_DECODE_AND_CRF_BYTES = 250 * MB  # an idle decode actor and an idle CRF actor
_READER_CACHE_BYTES = 100 * MB
_MIN_READER_CACHE_FRAMES = 8
_THUMBNAIL_BYTES = 140_000  # per frame, for optical flow and the change test
_ENCODING_BYTES_PER_PATCH = 8_000
_ACTIVATION_BYTES_PER_PATCH = 100_000
_ATTENTION_BYTES_PER_PATCH_PAIR = 72
_CROP_BYTES_PER_PATCH = 7 * PATCH**2  # RGB pixels and float32 logits
_BYTES_PER_SOURCE_PIXEL = 36  # the codec's reference frames, and the CRF's full-size masks
_CRF_BYTES_PER_PIXEL = {"none": 50, "fast": 50, "dense": 450}
_CHUNKS_IN_FLIGHT = 6  # in the decoder, the object store and the model actor
_ESTIMATES_IN_FLIGHT = 64  # three batches in the object store, and one that is being serialized
_MIN_GROWTH_FACTOR = 1.25
_SUGGESTED_SIDES = (1080, 720, 540, 360, 240)


class FrameSizeError(UvosError):
    """A frame has more pixels than its span's memory was reserved for."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__(height, width)
        self.height = height
        self.width = width


@dataclass(frozen=True)
class VideoShape:
    """The properties of a video that determine a worker slot's memory use."""

    height: int
    width: int
    frame_rate: float
    frame_count: int
    """The number of sampled frames. `frame_rate` also refers to sampled frames."""
    pixel_aspect: float = 1
    is_every_frame_a_shot: bool = False
    has_hints: bool = False

    @classmethod
    def from_index(cls, index: VideoIndex, frame_rate: float, frame_count: int) -> Self:
        size = index.height, index.width
        return cls(*size, frame_rate, frame_count, index.pixel_aspect, index.has_unrelated_frames)

    @classmethod
    def from_video(cls, video: IndexedVideo) -> Self:
        shape = cls.from_index(video.index, video.frame_rate, len(video.sampled_frames))
        return replace(shape, has_hints=bool(video.hints))

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    def grow_to_size(self, height: int, width: int) -> Self:
        """Return a copy of this shape that fits frames of at least `height` by `width` pixels.

        The pixel count grows geometrically, so that a video whose frames keep growing is restarted
        only a few times.
        """
        scale = math.sqrt(max(1, _MIN_GROWTH_FACTOR * self.pixel_count / (height * width)))
        return replace(self, height=math.ceil(scale * height), width=math.ceil(scale * width))


@dataclass(frozen=True)
class MemoryEstimator:
    """The memory model of one job. Any `device` other than `cpu` is treated as a GPU."""

    model: ModelFile
    settings: JobSettings
    device: str

    @property
    def model_bytes(self) -> int:
        """The memory of an idle model actor."""
        runtime_bytes = _CPU_MODEL_BYTES if self.device == "cpu" else _GPU_MODEL_BYTES
        prompt_bytes = _TEXT_PROMPT_BYTES if self.settings.find else 0
        return self._encoder_scale * runtime_bytes + prompt_bytes + 2 * len(self.model.content)

    @property
    def slot_bytes(self) -> int:
        """The memory of a worker slot's idle decode actor and CRF actor."""
        return _DECODE_AND_CRF_BYTES

    def estimate_worker_bytes(self, span_bytes: int = 0) -> int:
        """Return the memory of one slot, a dedicated model actor and a span of `span_bytes`."""
        return self.model_bytes + self.slot_bytes + span_bytes

    def estimate_span_bytes(self, shape: VideoShape) -> int:
        """Return the peak memory that a span of a video of `shape` adds to a slot's idle actors."""
        settings = self.settings
        schedule = LookSchedule(self.model, settings, shape.frame_rate)
        frame_count, encoding_count = count_buffered_frames(schedule, shape)
        width, height = compute_scaled_size(
            shape.width * shape.pixel_aspect, shape.height, settings.decode.side
        )
        frame_bytes = 3 * width * height
        video_bytes = shape.frame_count * frame_bytes
        side = self.model.architecture.side
        detection_patches = (side // PATCH) ** 2 if side else settings.looks.wide_patches
        max_patches = max(detection_patches, settings.looks.close_patches)
        crop_bytes = max_patches * _CROP_BYTES_PER_PATCH

        buffer_bytes = frame_count * (frame_bytes + _THUMBNAIL_BYTES)
        chunk_bytes = max(settings.workers.chunk_mb * MB, frame_bytes)
        transfer_bytes = min(_CHUNKS_IN_FLIGHT * chunk_bytes, 3 * video_bytes)
        transfer_bytes += min(_ESTIMATES_IN_FLIGHT, 2 * frame_count) * (frame_bytes + crop_bytes)
        cache_bytes = max(_READER_CACHE_BYTES, _MIN_READER_CACHE_FRAMES * frame_bytes)
        decoder_bytes = min(cache_bytes, video_bytes) + _BYTES_PER_SOURCE_PIXEL * shape.pixel_count
        crf_bytes = _CRF_BYTES_PER_PIXEL[settings.crf.backend] * width * height
        if self.device == "cpu":
            network_bytes = self._encoder_scale * (
                encoding_count * detection_patches * _ENCODING_BYTES_PER_PATCH
                + max_patches * _ACTIVATION_BYTES_PER_PATCH
                + max_patches**2 * _ATTENTION_BYTES_PER_PATCH_PAIR
            )
        else:  # Encodings stay on the device, but a whole block's crops are computed at once.
            network_bytes = 2 * frame_count * crop_bytes
        hint_bytes = _HINT_BYTES if shape.has_hints else 0
        stage_bytes = decoder_bytes + network_bytes + crf_bytes + hint_bytes
        return math.ceil(buffer_bytes + transfer_bytes + stage_bytes)

    def describe_shortage(self, shape: VideoShape | None, limit_bytes: int, location: str) -> str:
        """Return an error message for a worker that exceeds the `limit_bytes` of `location`.

        The message suggests a setting that fits. `shape` is None if the idle actors alone exceed
        the limit.
        """
        span_bytes = self.estimate_span_bytes(shape) if shape else 0
        required_text = format_bytes(self.estimate_worker_bytes(span_bytes))
        workload_text = "before it decodes a frame"
        if shape:
            workload_text = (
                f"for {shape.width}x{shape.height} frames at {shape.frame_rate:.3g} frames/s with "
                f"decode.side={self.settings.decode.side}"
            )
        return (
            f"one worker needs {required_text} of memory {workload_text}, and {location} has "
            f"{format_bytes(limit_bytes)} for workers. {self._build_suggestion(shape, limit_bytes)}"
        )

    def _build_suggestion(self, shape: VideoShape | None, limit_bytes: int) -> str:
        for device in dict.fromkeys((self.device, "cpu")):
            for side in (self.settings.decode.side, *_SUGGESTED_SIDES):
                settings = self.settings.model_copy(update={"decode": DecodeSettings(side=side)})
                estimator = MemoryEstimator(self.model, settings, device)
                span_bytes = estimator.estimate_span_bytes(shape) if shape else 0
                if (required_bytes := estimator.estimate_worker_bytes(span_bytes)) > limit_bytes:
                    continue
                options = ["--set device=cpu"] if device != self.device else []
                if side != self.settings.decode.side:
                    options.append(f"--set decode.side={side}")
                required_text = format_bytes(required_bytes)
                return f"Add memory, or use {' '.join(options)}, which needs {required_text}"
        return "Add memory: a lower decode.side would not be enough"

    @property
    def _encoder_scale(self) -> int:
        """The encoder's CPU memory use, as a multiple of the default encoder's."""
        return 1 if self.device != "cpu" or self.model.architecture.encoder == "dinov2-s" else 2


def count_buffered_frames(schedule: LookSchedule, shape: VideoShape) -> tuple[int, int]:
    """Return the peak counts of decoded and of encoded frames that a tracker buffers for `shape`.

    A tracker buffers one block, its entire lead-out, and the context frames of its lead-in.
    """
    total_frame_count = shape.frame_count
    frame_count = encoding_count = 0
    for block in schedule.blocks(total_frame_count)[-3:]:  # No earlier block has a longer context.
        context = schedule.context(block, total_frame_count)
        lead_in_count = sum(
            schedule.is_context(FrameInfo(0, position, 0, 0, 0, 0, shape.is_every_frame_a_shot))
            for position in range(context.start, block.start)
        )
        anchor_count = schedule.settings.window.frames if schedule.rule.is_anchored else 0
        step = 1 if shape.is_every_frame_a_shot else schedule.wide_step
        frame_count = max(frame_count, lead_in_count + context.stop - block.start + anchor_count)
        encoding_count = max(encoding_count, math.ceil(len(context) / step) + anchor_count)
    return frame_count, encoding_count


def format_bytes(byte_count: float) -> str:
    return f"{max(byte_count, 0) / 1e9:,.2f} GB"
