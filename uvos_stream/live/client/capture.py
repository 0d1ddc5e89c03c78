"""Frame sources of the client: a video file, a webcam or an RTSP camera, decoded to RGB."""

import logging
import re
import time
from collections.abc import Generator
from dataclasses import dataclass

import cv2
import numpy as np

from uvos_stream.backoff import iter_backoff_delays
from uvos_stream.errors import InputError
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.cameras.rtsp import RtspSession
from uvos_stream.live.limits import MAX_SIDE, LimitSettings
from uvos_stream.settings import DecodeSettings
from uvos_stream.structures import Pixels
from uvos_stream.video.alpha import restore_alpha_channel
from uvos_stream.video.index import VideoIndex, index_video
from uvos_stream.video.inputs import find_source
from uvos_stream.video.reader import VideoReader
from uvos_stream.video.sampling import select_frames
from uvos_stream.video.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class CapturedFrame:
    pixels: Pixels
    """A uint8 array of shape (height, width, 3), or (height, width, 4) with transparency."""
    time_s: float | None
    frame_number: int | None = None
    """The frame's number in a file. None for a camera, whose frames the server numbers."""


@dataclass(frozen=True)
class Capture:
    name: str
    """The default stream name."""
    is_live: bool
    """Whether the source produces frames at its own rate, regardless of the consumer."""
    frames: Generator[CapturedFrame]


def open_capture(source: str) -> Capture:
    """Open `source` as a webcam (`0`, `/dev/video0`), an `rtsp://` URL, or otherwise a video.

    >>> from uvos_stream.live.client.capture import open_capture
    >>> next(open_capture("clip.mp4").frames).pixels.shape
    (720, 1280, 3)
    """
    if webcam_match := re.fullmatch(r"(?:/dev/video)?([0-9]{1,3})", source):
        return Capture("webcam", True, _iter_webcam_frames(int(webcam_match[1])))
    if source.lower().startswith("rtsp://"):
        address = RtspAddress.from_url(source)
        return Capture(_to_stream_name(address.host), True, _iter_camera_frames(address))
    video = find_source(source).pin_size()
    index = index_video(video)
    if index.has_unrelated_frames:
        raise video.build_error(
            "it contains still images, not the frames of one video. Use uvos segment"
        )
    return Capture(_to_stream_name(video.stem), False, _iter_video_frames(video, index))


def _to_stream_name(text: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", text)[:64] or "stream"


def _iter_webcam_frames(device_index: int) -> Generator[CapturedFrame]:
    device = cv2.VideoCapture(device_index)
    try:
        while (bgr := device.read()[1]) is not None:
            yield CapturedFrame(np.ascontiguousarray(bgr[..., ::-1], np.uint8), time.monotonic())
    finally:
        device.release()
    raise InputError(
        f"Cannot read webcam {device_index}. Check that it is connected, that no other program is "
        "using it, and that this process has permission to access it."
    )


def _iter_camera_frames(address: RtspAddress) -> Generator[CapturedFrame]:
    delays = None
    while True:
        session = RtspSession(address, LimitSettings(), MAX_SIDE)
        try:
            for frame in session.iter_frames():
                yield CapturedFrame(session.convert_frame(frame).pixels, frame.time)
                delays = iter_backoff_delays()
        except InputError as error:
            if delays is None:  # No frame was ever read, so `address` is probably incorrect.
                raise
            log.warning("%s Reconnecting.", error)
            time.sleep(next(delays))


def _iter_video_frames(video: Source, index: VideoIndex) -> Generator[CapturedFrame]:
    with VideoReader(video, index, select_frames(index), DecodeSettings(side=MAX_SIDE)) as reader:
        for frame in reader.iter_frames():
            yield CapturedFrame(restore_alpha_channel(frame), frame.info.time_s, frame.info.frame)
        if reader.damage:
            raise InputError(reader.damage)
