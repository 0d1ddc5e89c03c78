"""Detection of still and animated images from file content, regardless of the file name."""

import re

from uvos_stream.video.container_layout import RangeReader

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_BOUNDARY_PATTERN = re.compile(rb"\xff\xd9[\x00\r\n]*\xff\xd8\xff")
_JPEG_PROBE_BYTES = 16 << 20  # Larger than one frame of any MJPEG stream.
_MAX_CHUNK_COUNT = 1000  # PNG chunks or JPEG segments.


def is_still_image(read_range: RangeReader) -> bool:
    """Return True if the file that `read_range` reads is a single JPEG, PNG or WebP image."""
    header = read_range(0, 12)
    if header.startswith(_JPEG_SIGNATURE):
        return not _is_mjpeg(read_range(0, _JPEG_PROBE_BYTES))
    return (header.startswith(_PNG_SIGNATURE) or _is_webp(header)) and not is_animated(read_range)


def is_animated(read_range: RangeReader) -> bool:
    """Return True if the file that `read_range` reads is an animated PNG or WebP."""
    header = read_range(0, 21)
    if _is_webp(header):
        return header[12:16] == b"VP8X" and bool(int.from_bytes(header[20:]) & 2)
    offset = len(_PNG_SIGNATURE)
    for _ in range(_MAX_CHUNK_COUNT if header.startswith(_PNG_SIGNATURE) else 0):
        chunk_header = read_range(offset, offset + 8)
        if chunk_header[4:] in (b"acTL", b"IDAT", b""):
            return chunk_header[4:] == b"acTL"
        offset += 12 + int.from_bytes(chunk_header[:4])
    return False


def _is_webp(header: bytes) -> bool:
    return header[:4] + header[8:12] == b"RIFFWEBP"


def _is_mjpeg(data: bytes) -> bool:
    """Return True if `data` has a second JPEG that is not a preview or gain map of the first."""
    offset = 2
    for _ in range(_MAX_CHUNK_COUNT):
        segment = data[offset : offset + 8]
        if not segment.startswith(b"\xff") or segment[4:] == b"MPF\0":
            break
        # After the start-of-scan marker, the bytes FF D9 can only be the end-of-image marker.
        if segment[1:2] == b"\xda":
            return bool(_JPEG_BOUNDARY_PATTERN.match(data, data.find(b"\xff\xd9", offset)))
        offset += 2 + int.from_bytes(segment[2:4])
    return False
