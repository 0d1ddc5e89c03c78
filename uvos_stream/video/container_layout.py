"""Parsing of the top-level structure of MP4, Matroska and AVI files, which FFmpeg omits."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

ByteRange = tuple[int, int]
RangeReader = Callable[[int, int], bytes]

_MP4_REQUIRED_BOXES = (b"mdat", b"moov", b"moof")


def find_media_ranges(read_range: RangeReader, file_size: int) -> tuple[ByteRange, ...]:
    """Return the byte ranges of an MP4's `mdat` boxes, which contain media data and no index."""
    boxes = _iter_mp4_boxes(read_range, file_size)
    return tuple(
        (start, min(stop, file_size)) for box_type, start, stop in boxes if box_type == b"mdat"
    )


def read_declared_size(format_name: str, read_range: RangeReader, file_size: int) -> int:
    """Return the minimum file size in bytes that the container declares, or 0 if it has none."""
    if format_name == "mov":
        boxes = _iter_mp4_boxes(read_range, file_size)
        return max(
            (stop for box_type, _, stop in boxes if box_type in _MP4_REQUIRED_BOXES), default=0
        )
    if format_name == "matroska":  # The EBML header is followed by the segment.
        return _find_ebml_element_end(read_range, _find_ebml_element_end(read_range, 0))
    end = 0
    while format_name == "avi" and (header := read_range(end, end + 8))[:4] == b"RIFF":
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # The length is unset, because the file was written to a pipe.
            break
        end += 8 + length
    return end


def read_with_skipped_ranges(
    read_range: RangeReader, skipped_ranges: tuple[ByteRange, ...], start: int, stop: int
) -> bytes:
    """Read from `start` to `stop` or to the next boundary of `skipped_ranges`, whichever is first.

    Inside a skipped range, return zeros without calling `read_range`.
    """
    next_index = bisect_right(skipped_ranges, start, key=lambda byte_range: byte_range[0])
    if next_index and start < skipped_ranges[next_index - 1][1]:
        return bytes(min(stop, skipped_ranges[next_index - 1][1]) - start)
    return read_range(
        start,
        min(stop, skipped_ranges[next_index][0]) if next_index < len(skipped_ranges) else stop,
    )


def _iter_mp4_boxes(read_range: RangeReader, file_size: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield (type, payload start, payload stop) for each top-level box."""
    offset = 0
    while offset + 8 <= file_size:
        header = read_range(offset, offset + 16)
        box_size = int.from_bytes(header[:4])
        header_size = 8
        if box_size == 1:
            box_size = int.from_bytes(header[8:])
            header_size = 16
        box_size = box_size or file_size - offset
        if box_size < header_size or offset + header_size > file_size:
            return
        yield header[4:8], offset + header_size, offset + box_size
        offset += box_size


def _find_ebml_element_end(read_range: RangeReader, offset: int) -> int:
    """Return the end offset of the element at `offset`, or 0 if its length is unknown.

    The element must have a 4-byte ID.
    """
    size_field = read_range(offset + 4, offset + 12)
    if not size_field or not size_field[0]:
        return 0
    field_width = 9 - size_field[0].bit_length()
    unknown_length = (1 << 7 * field_width) - 1
    length = int.from_bytes(size_field[:field_width]) & unknown_length
    return 0 if length == unknown_length else offset + 4 + field_width + length
