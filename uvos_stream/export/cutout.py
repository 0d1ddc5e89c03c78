"""The `cutout` format: the subjects with a soft alpha matte, as a video or as PNG frames."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from uvos_stream.errors import UsageError
from uvos_stream.export.background import (
    BackgroundRenderer,
    open_background,
    parse_colour,
    validate_background,
)
from uvos_stream.export.datasets import get_png_path
from uvos_stream.export.destination import write_atomically
from uvos_stream.export.matte import AlphaMatter
from uvos_stream.export.options import CODECS, MAX_EDGE_PIXELS, CutoutOptions
from uvos_stream.export.planes import ColourSpace, blend_planes, compose_frame, get_planes
from uvos_stream.export.selection import Selection
from uvos_stream.export.video_writer import H264, PRORES, VP9, VideoFormat, write_video
from uvos_stream.masks.row import MaskRow
from uvos_stream.structures import Pixels

VIDEO_FORMATS = {"prores": PRORES, "webm": VP9, "h264": H264}
_CV_DEPTH_BY_ITEMSIZE = {1: cv2.CV_8U, 2: cv2.CV_16U}
_BLEED_KERNEL = np.ones((9, 9), np.uint8)


def validate_options(options: CutoutOptions) -> None:
    """Raise `UsageError` if a field of `options` is invalid, or conflicts with another."""
    if options.codec not in CODECS:
        raise UsageError(f"Unknown codec {options.codec}. Choose one of: {', '.join(CODECS)}.")
    if not (0 <= options.feather <= MAX_EDGE_PIXELS and abs(options.grow) <= MAX_EDGE_PIXELS):
        raise UsageError(
            f"--feather must be from 0 to {MAX_EDGE_PIXELS} pixels, and --grow from "
            f"-{MAX_EDGE_PIXELS} to {MAX_EDGE_PIXELS}. Got --feather {options.feather} and "
            f"--grow {options.grow}."
        )
    if options.codec == "h264" and options.background is None:
        raise UsageError("--codec h264 has no transparency. Pass --background, or another --codec.")
    validate_background(options.background)


def write_cutout_frames(
    selection: Selection, output_directory: Path, options: CutoutOptions
) -> None:
    """Write an RGBA PNG for each frame of `selection` below `output_directory`."""
    with (
        selection.open_source_frames() as source,
        open_background(options.background, cv2.split, source.index.pixel_aspect) as renderer,
    ):
        compositor = _Compositor(options, _get_fill_colour(options), renderer, bit_depth=8)
        # Only the ratio of the two densities matters: it stores the pixel aspect ratio.
        dpi = 72, 72 * source.index.pixel_aspect
        for row in selection.iter_rows():
            pixels, alpha = source.read_rgb_and_alpha(row)
            planes = list(np.empty((4, *pixels.shape[:2]), np.uint8))
            compositor.composite_frame(cv2.split(pixels), alpha, row, planes)
            image = Image.fromarray(cv2.merge(planes))
            with write_atomically(
                get_png_path(output_directory, selection, row.frame)
            ) as temporary_path:
                image.save(temporary_path, "PNG", compress_level=1, dpi=dpi)


def write_cutout_video(selection: Selection, output_path: Path, options: CutoutOptions) -> None:
    """Write the cutout of `selection` to `output_path`, as a video in `options.codec`."""
    video_format: VideoFormat = VIDEO_FORMATS[options.codec]
    bit_depth, depth_suffix = (10, "10le") if video_format is PRORES else (8, "")
    yuv_format = f"yuv444p{depth_suffix}"
    yuva_format = f"yuva444p{depth_suffix}"
    with selection.open_source_frames() as source, ExitStack() as stack:
        colour_space = ColourSpace(source.read_raw_frame(selection.read_first_row()))
        pixel_aspect = source.index.pixel_aspect
        convert_rgb = partial(colour_space.convert_rgb_image, pixel_format=yuv_format)
        renderer = stack.enter_context(
            open_background(options.background, convert_rgb, pixel_aspect)
        )
        compositor = _Compositor(
            options,
            colour_space.convert_colour(_get_fill_colour(options), yuv_format),
            renderer,
            bit_depth,
        )
        reformatter = VideoReformatter()
        size = video_format.get_frame_size(selection)

        def iter_frames() -> Iterator[av.VideoFrame]:
            for row in selection.iter_rows():
                frame = av.VideoFrame(row.width, row.height, yuva_format)
                planes, alpha = colour_space.to_upright_planes(source.read_layers(row), yuv_format)
                compositor.composite_frame(planes, alpha, row, get_planes(frame))
                if (row.height, row.width) != size:
                    frame = compose_frame(
                        get_planes(frame), size, yuva_format, compositor.fill_values
                    )
                yield reformatter.reformat(frame, format=video_format.pixel_format, threads=1)

        write_video(
            output_path, video_format, source, colour_space, selection.frames, size, iter_frames()
        )


class _Compositor:
    """Composites the subjects of consecutive frames over a background, in any colour space."""

    def __init__(
        self,
        options: CutoutOptions,
        fill_colour: Sequence[int],
        render_background: BackgroundRenderer | None,
        bit_depth: int,
    ) -> None:
        self._render_background = render_background
        self._start_s = math.inf
        self._matter = AlphaMatter(feather=options.feather, grow=options.grow, bit_depth=bit_depth)
        self._max_value = 2**bit_depth - 1
        self._has_background = options.background is not None
        self.fill_values = (*fill_colour, self._max_value * self._has_background)
        """The value of each of the four output planes where there is no subject."""

    def composite_frame(
        self,
        planes: Sequence[NDArray],
        source_alpha: Pixels | None,
        row: MaskRow,
        output_planes: list[NDArray],
    ) -> None:
        """Composite the subjects of `row` from the three `planes` into the four `output_planes`.

        All planes have shape (height, width), and the fourth is alpha. The opacity of the subjects
        never exceeds `source_alpha`.
        """
        if source_alpha is not None:
            planes = blend_planes(planes, (source_alpha > 0) * np.uint8(255), self.fill_values)
        background_planes: Sequence[NDArray | int] = self.fill_values
        if self._render_background:
            self._start_s = min(self._start_s, row.time_s)
            background_planes = [
                *self._render_background(planes, row, row.time_s - self._start_s),
                self.fill_values[3],
            ]
        for plane, background in zip(output_planes, background_planes, strict=True):
            plane[:] = background
        box, colours, alpha = self._matter.extract_foreground(
            planes, row.mask(), is_new_shot=row.cut
        )
        if not alpha.size:
            return
        if source_alpha is not None:
            alpha = np.minimum(alpha, source_alpha[box] / np.float32(255))
            # Unmixing spreads the subject's colours. Translucent source pixels do not need it.
            colours = np.where(source_alpha[box] < 255, [plane[box] for plane in planes], colours)
        if not self._has_background:
            cv2.multiply(
                alpha,
                self._max_value,
                output_planes[3][box],
                dtype=_CV_DEPTH_BY_ITEMSIZE[output_planes[3].itemsize],
            )
            # Transparent pixels keep the fill colour, so the file does not contain the source's
            # background. `_BLEED_KERNEL` keeps a border of source pixels, without which
            # compression and scaling would mix the fill colour into the subject's edge.
            copy_mask = cv2.dilate((output_planes[3][box] > 0).view(np.uint8), _BLEED_KERNEL)
            for plane, foreground in zip(output_planes, colours, strict=False):
                cv2.copyTo(foreground, copy_mask, plane[box])
            return
        for plane, foreground in zip(output_planes, colours, strict=False):
            background = plane[box].astype(np.float32)
            plane[box] = (foreground - background) * alpha + background + 0.5


def _get_fill_colour(options: CutoutOptions) -> tuple[int, ...]:
    """Return `options.background` as RGB if it is a colour, and black otherwise."""
    return parse_colour(options.background) or (0, 0, 0)
