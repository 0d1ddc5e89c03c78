"""Video decoding of one RTSP session."""

import threading
import time
from collections.abc import Generator

import av
from av.container import InputContainer

from uvos_stream.errors import InputError
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.cameras.relay import RtspRelay
from uvos_stream.live.limits import LimitSettings, validate_frame_size
from uvos_stream.video.container import open_container, select_main_stream
from uvos_stream.video.image import DecodedImage, RgbConverter

READ_TIMEOUT_S = 10
DECODE_TIMEOUT_S = 30  # Must exceed the camera's keyframe interval.


class RtspSession:
    """One connection to an RTSP camera."""

    def __init__(self, address: RtspAddress, limits: LimitSettings, max_side: int) -> None:
        self._address = address
        self._limits = limits
        self._max_side = max_side
        self._converter: RgbConverter | None = None
        self._converter_lock = threading.Lock()
        self._relay = RtspRelay(address.host, address.port, READ_TIMEOUT_S)

    def iter_frames(self) -> Generator[av.VideoFrame]:
        """Connect to the camera, and yield decoded frames as they arrive.

        The generator always ends by raising `InputError`, whose message omits the password.
        """
        try:
            yield from self._iter_relayed_frames(self._relay.open_connection())
            cause = "the stream ended"
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror or "it does not respond"  # `str(error)` includes the password.
        except InputError as error:
            cause = str(error).rstrip(".")
        finally:
            self.close()
        raise InputError(f"Cannot read {self._address}: {self._relay.error_message or cause}.")

    def convert_frame(self, frame: av.VideoFrame) -> DecodedImage:
        """Return `frame` from `iter_frames` as RGB, limited to `max_side`. This is thread-safe."""
        with self._converter_lock:
            if not self._converter:
                raise InputError(f"The stream from {self._address} has ended.")
            return self._converter(frame)

    def close(self) -> None:
        """Close the connection, so that `iter_frames` ends. This is thread-safe."""
        self._relay.close()

    def _iter_relayed_frames(self, relay_port: int) -> Generator[av.VideoFrame]:
        options = {
            "rtsp_transport": "tcp",
            "allowed_media_types": "video",
            "analyzeduration": "500000",
        }
        url = self._address.build_relay_url(relay_port)
        with open_container(url, formats="rtsp", protocols="tcp", options=options) as container:
            video_stream = select_main_stream(container, "the stream")
            # With `max_pixels`, the decoder rejects a later oversized frame from its header. The
            # limit is doubled because the decoder includes its padding in the count.
            video_stream.cctx.options = {"max_pixels": str(2 * self._limits.pixels)}
            try:
                yield from self._iter_decoded_frames(container, video_stream)
            finally:
                # The converter reads `video_stream`, which is freed with the container.
                with self._converter_lock:
                    self._converter = None

    def _iter_decoded_frames(
        self, container: InputContainer, video_stream: av.VideoStream
    ) -> Generator[av.VideoFrame]:
        last_decode_time = time.monotonic()
        for packet in container.demux(video_stream):
            validate_frame_size(video_stream.cctx.width, video_stream.cctx.height, self._limits)
            try:
                frames = video_stream.decode(packet)
            except av.FFmpegError:  # A lost packet corrupts frames only until the next keyframe.
                frames = []
            for frame in frames:
                validate_frame_size(frame.width, frame.height, self._limits)
                self._converter = self._converter or RgbConverter(video_stream, self._max_side)
                if frame.key_frame:
                    with self._converter_lock:
                        self._converter.update_orientation(frame)
                yield frame
                last_decode_time = time.monotonic()
            if time.monotonic() - last_decode_time > DECODE_TIMEOUT_S:
                raise InputError("its frames cannot be decoded, or exceed limits.pixels")
