"""Limits on live input, validated from each frame's header before the frame is decoded."""

import struct

from pydantic import Field

from uvos_stream.config import Seconds, Section
from uvos_stream.errors import InputError
from uvos_stream.live.protocol import MAX_MESSAGE_BYTES

MAX_SIDE = 8192
_MAX_SEGMENTS = 500
_MAX_SCANS = 64
_JPEG_STANDALONE_MARKERS = {0x00, 0x01, *range(0xD0, 0xDB)}
_JPEG_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class LimitSettings(Section):
    message_bytes: int = Field(
        8 * 2**20, gt=0, le=MAX_MESSAGE_BYTES, description="Maximum size of an encoded frame."
    )
    pixels: int = Field(
        9_000_000, gt=0, description="Maximum pixel count of a frame. The default allows 4K."
    )
    streams: int = Field(64, gt=0, description="Maximum number of concurrent clients and cameras.")
    idle_s: Seconds = Field(
        60, gt=0, description="Timeout after which a client that sends no frame is disconnected."
    )
    backlog_s: Seconds = Field(
        0.2, ge=0, description="Maximum queueing time before all but the newest frame are dropped."
    )
    spare_looks: bool = Field(
        True, description="Under load, skip inference passes instead of dropping frames."
    )


def validate_image_header(data: bytes, limits: LimitSettings) -> None:
    """Raise `InputError` unless `data` has a JPEG or PNG header and is within `limits`.

    This runs on the event loop that all streams share. Pillow is not used because it also parses
    metadata, so the sender could make the call arbitrarily slow.
    """
    if len(data) > limits.message_bytes:
        raise InputError(
            f"The frame is {len(data):,} bytes, and limits.message_bytes is "
            f"{limits.message_bytes:,}. Send a smaller frame, or use JPEG."
        )
    try:
        size = _parse_png_size(data) or _parse_jpeg_size(data)
    except struct.error:
        size = None
    if not size:
        raise InputError(
            "The message is not a JPEG or PNG image. Send one complete file per message."
        )
    validate_frame_size(*size, limits)


def validate_frame_size(width: int, height: int, limits: LimitSettings) -> None:
    """Raise `InputError` if `width` and `height` exceed `limits.pixels` or `MAX_SIDE`."""
    if width * height > limits.pixels or max(width, height) > MAX_SIDE:
        raise InputError(
            f"The frame is {width}x{height} pixels. limits.pixels is {limits.pixels:,}, "
            f"and the maximum side length is {MAX_SIDE}. Send smaller frames."
        )


def _parse_png_size(data: bytes) -> tuple[int, int] | None:
    """Return the `(width, height)` in the PNG header of `data`, or None if it has none."""
    if not data.startswith(b"\x89PNG\r\n\x1a\n"):
        return None
    size = None
    offset = 8
    for _ in range(_MAX_SEGMENTS):
        length, chunk_type, width, height = struct.unpack_from(">I4sII", data, offset)
        if chunk_type == b"IDAT":
            return size
        if chunk_type == b"IHDR":  # If there are several, the decoder uses the last.
            size = width, height
        offset += 12 + length
    return None


def _parse_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the `(width, height)` in the JPEG header of `data`, or None if it has none."""
    if not data.startswith(b"\xff\xd8"):
        return None
    offset = 2
    for _ in range(_MAX_SEGMENTS):
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        if prefix != 0xFF or marker in _JPEG_STANDALONE_MARKERS:
            break
        if marker in _JPEG_FRAME_HEADERS:
            # Each scan of a progressive JPEG is a pass over the full image. Encoders write 10.
            if marker & 3 == 2 and data.count(b"\xff\xda", offset) > _MAX_SCANS:
                raise InputError(f"The JPEG has over {_MAX_SCANS} scans. Send a baseline JPEG.")
            height, width = struct.unpack_from(">HH", data, offset + 5)
            return width, height
        offset += 1 if marker == 0xFF else 2 + length  # 0xFF is a padding byte.
    return None
