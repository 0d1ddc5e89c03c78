"""Writes a redacted video, or a redacted image if the source is a still image."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

from uvos_stream.export.destination import write_atomically
from uvos_stream.export.mask_image import to_binary_image
from uvos_stream.export.planes import ColourSpace, get_planes
from uvos_stream.export.redact.checks import check_rows_are_complete, check_rows_are_current
from uvos_stream.export.redact.regions import HiddenRegions
from uvos_stream.export.redact.styles import FrameRedaction, FrameRedactor
from uvos_stream.export.redact.targets import RedactionTarget
from uvos_stream.export.selection import FrameIndices, Selection, get_setting
from uvos_stream.export.video_writer import H264, iter_display_frames, write_video
from uvos_stream.masks.layout import compute_video_key
from uvos_stream.masks.source_frames import SourceFrameReader
from uvos_stream.structures import Mask
from uvos_stream.video.source import IMAGE_SUFFIXES, get_suffix

MAX_EXEMPT_GAP_S = 0.5
"""Between rows that are further apart, no pixel is treated as part of an exempt subject."""
_OPAQUE_BLACK = (0, 0, 0, 255)


def get_file_suffix(selection: Selection) -> str:
    """Return the source's suffix if `selection` is a still image, and ".mp4" otherwise."""
    record = selection.table.records.get(compute_video_key(selection.video))
    if (
        record
        and record.plan
        and record.plan.frame_count == 1
        and get_suffix(record.uri) in IMAGE_SUFFIXES
    ):
        return get_suffix(record.uri)
    return H264.suffix


def write_redacted_file(
    selection: Selection, path: Path, *, targets: Mapping[str, RedactionTarget], style: str
) -> None:
    """Write the selected frames, and those that `--fps` skipped between them, to `path`."""
    exempt_ids = targets[selection.video].exempt_ids
    with selection.table.open_source_frames(selection.video) as source:
        regions = HiddenRegions(selection.size, get_setting(selection.table, "roi"))
        row_frames = []
        max_subject_count = 0
        # All rows are read, because a mask outside `selection` can extend a region inside it.
        for row in selection.table.rows(selection.video):
            regions.add_row(
                row.select_subjects(set(row.subject_ids) - exempt_ids),
                source.index.times_s[row.frame],
            )
            row_frames.append(row.frame)
            max_subject_count = max(max_subject_count, len(row.subjects))
        check_rows_are_complete(selection, len(row_frames), max_subject_count)
        frames = _fill_skipped_frames(selection.frames, np.array(row_frames))
        is_video = path.suffix == H264.suffix
        size = H264.get_frame_size(selection) if is_video else selection.size
        exempt_masks = _iter_exempt_masks(selection, source, frames, exempt_ids, size)
        frame_regions = regions.iter_regions(source.index.times_s[frames])

        def iter_redactions() -> Iterator[FrameRedaction]:
            for (region, subject_size), exempt_mask in zip(
                frame_regions, exempt_masks, strict=True
            ):
                yield FrameRedaction(region, subject_size, exempt_mask)
            # This runs before the temporary file is renamed to `path`.
            check_rows_are_current(selection)

        if is_video:
            _write_video(selection, source, frames, iter_redactions(), style, path)
        else:
            [redaction] = iter_redactions()
            _write_image(selection, source, redaction, style, path)


def _fill_skipped_frames(selected_frames: FrameIndices, row_frames: FrameIndices) -> FrameIndices:
    """Return `selected_frames` with each frame that has no row and lies between two of them."""
    frames = np.arange(selected_frames[0], selected_frames[-1] + 1)
    is_selected = np.isin(row_frames, selected_frames)
    previous_rows = row_frames.searchsorted(frames, "right") - 1
    return frames[is_selected[previous_rows] & is_selected[row_frames.searchsorted(frames)]]


def _write_video(
    selection: Selection,
    source: SourceFrameReader,
    frames: FrameIndices,
    redactions: Iterator[FrameRedaction],
    style: str,
    path: Path,
) -> None:
    size = H264.get_frame_size(selection)
    colour_space = ColourSpace(source.read_layers_at(int(frames[0]))[0])
    redactor = FrameRedactor(style, colour_space.convert_colour((0, 0, 0), H264.pixel_format))

    def iter_frames() -> Iterator[av.VideoFrame]:
        source_frames = iter_display_frames(source, colour_space, frames, size, selection.on_frame)
        for frame, redaction in zip(source_frames, redactions, strict=True):
            redactor.apply_redaction(get_planes(frame), redaction)
            yield frame

    write_video(path, H264, source, colour_space, frames, size, iter_frames())


def _write_image(
    selection: Selection,
    source: SourceFrameReader,
    redaction: FrameRedaction,
    style: str,
    path: Path,
) -> None:
    """Write the redacted still image of `selection` to `path`.

    It is encoded from the pixels alone, so it has no EXIF tags or embedded thumbnail.
    """
    rgb, alpha = source.read_rgb_and_alpha(selection.read_first_row())
    image_format = Image.registered_extensions()[path.suffix]
    planes = list(cv2.split(rgb))
    if alpha is not None:
        planes = [plane * (alpha > 0) for plane in planes]
        planes += [] if image_format == "JPEG" else [alpha.copy()]
    FrameRedactor(style, _OPAQUE_BLACK[: len(planes)]).apply_redaction(planes, redaction)
    with write_atomically(path) as temporary_path:
        Image.fromarray(cv2.merge(planes)).save(temporary_path, image_format, quality=95)


def _iter_exempt_masks(
    selection: Selection,
    source: SourceFrameReader,
    frames: FrameIndices,
    exempt_ids: set[int],
    size: tuple[int, int],
) -> Iterator[Mask | None]:
    """Yield the mask of `exempt_ids` at `size` (height, width), or None, for each of `frames`.

    For a frame with no row, the mask is the intersection of those of the two adjacent rows.
    """
    if not exempt_ids:
        yield from (None for _ in frames)
        return

    def iter_row_masks() -> Iterator[tuple[int, Mask]]:
        for row in selection.disable_progress().iter_rows():
            mask = np.zeros(size, bool)
            if (row.height, row.width) == selection.size:
                image = to_binary_image(row.select_subjects(exempt_ids).mask())
                mask[: row.height, : row.width] = image.view(bool)
            yield row.frame, mask

    times_s = source.index.times_s
    row_masks = iter_row_masks()
    previous_frame, previous_mask = next(row_masks)
    yield previous_mask
    for frame, mask in row_masks:
        skipped_count = frames.searchsorted(frame) - frames.searchsorted(previous_frame) - 1
        if skipped_count:
            is_short_gap = times_s[frame] - times_s[previous_frame] <= MAX_EXEMPT_GAP_S
            yield from [previous_mask & mask if is_short_gap else None] * skipped_count
        yield mask
        previous_frame = frame
        previous_mask = mask
