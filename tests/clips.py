"""Synthetic test videos. Each frame encodes its frame number in its pixels."""

import os
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

import uvos_stream
from uvos_stream.settings import DecodeSettings
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_source
from uvos_stream.video.reader import VideoReader
from uvos_stream.video.sampling import select_frames

SAMPLE_CLIP = Path(uvos_stream.__file__).parent / "sample" / "cockatoo.mp4"
FRAME_NUMBER_BITS = 14


def create_background(seed, height, width):
    """Return a smooth random (height, width, 3) uint8 image whose palette depends on `seed`."""
    rng = np.random.default_rng(seed)
    coarse_image = rng.normal(rng.uniform(70, 180, 3), 35, (9, 16, 3)).clip(0, 255)
    return cv2.resize(coarse_image.astype(np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)


def create_numbered_frame(frame_number, height=64, width=112, scene_seed=0):
    """Return a (height, width, 3) uint8 frame with `frame_number` in binary along its top edge.

    The background, which `scene_seed` selects, pans by one pixel per frame.
    """
    pixels = np.roll(create_background(scene_seed, height, width), frame_number, axis=1)
    bits = (frame_number >> np.arange(FRAME_NUMBER_BITS)) & 1
    pixels[: height // 8] = 255 * bits[np.arange(width) * FRAME_NUMBER_BITS // width, None]
    return pixels


def read_frame_number(pixels):
    """Decode the frame number from `pixels`, an upright (H, W, 3) numbered frame of any size."""
    height, width = pixels.shape[:2]
    bit_values = pixels[
        height // 16,
        ((np.arange(FRAME_NUMBER_BITS) + 0.5) * width / FRAME_NUMBER_BITS).astype(int),
        1,
    ]
    return int(((bit_values > 127) << np.arange(FRAME_NUMBER_BITS)).sum())


def iter_numbered_frames(frame_count, height=64, width=112, cuts=()):
    """Yield `frame_count` numbered frames, with a new background at each index in `cuts`."""
    return (
        create_numbered_frame(frame_number, height, width, sum(frame_number >= cut for cut in cuts))
        for frame_number in range(frame_count)
    )


def write_video(
    path,
    images,
    codec="libx264",
    *,
    frame_rate=24,
    pix_fmt="yuv420p",
    options=None,
    container=None,
    container_options=None,
    times_ms=None,
    configure_stream=None,
):
    """Encode `images`, each (H, W, 3) RGB or (H, W, 4) RGBA, to `path`, and return `path`.

    `configure_stream(stream)` is called before the first frame is encoded.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    default_options = {"preset": "veryfast", "g": "12", "crf": "18"} if codec == "libx264" else {}
    with av.open(str(path), "w", container, container_options=container_options) as output:
        stream = output.add_stream(codec, frame_rate, default_options | (options or {}))
        context = stream.cctx
        context.pix_fmt = pix_fmt
        context.thread_count = 1
        context.time_base = Fraction(1, 1000) if times_ms else 1 / Fraction(frame_rate)
        for frame_index, pixels in enumerate(images):
            if frame_index == 0:
                context.height, context.width = pixels.shape[:2]
                if configure_stream:
                    configure_stream(stream)
            pixel_format = "rgba" if pixels.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)
            frame.pts = times_ms[frame_index] if times_ms else frame_index
            frame.time_base = context.time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    if codec == "libsvtav1" and sys.platform == "linux":
        # As root, SVT-AV1 sets real-time scheduling on this thread, which would starve other tests.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def read_sample_frames(frame_count, height=180, width=320):
    """Return the first `frame_count` RGB frames of the sample clip, which shows a real subject."""
    return read_first_frames(SAMPLE_CLIP, frame_count, height, width)


def read_first_frames(clip, frame_count, height=None, width=None):
    with av.open(str(clip)) as container:
        frames = zip(range(frame_count), container.decode(video=0), strict=False)
        return [frame.to_ndarray(width=width, height=height, format="rgb24") for _, frame in frames]


def find_innermost_point(mask):
    """Return the [x, y] of the pixel in the (H, W) `mask` that is farthest from its boundary."""
    distances = cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    return [
        int(coordinate)
        for coordinate in np.unravel_index(distances.argmax(), distances.shape)[::-1]
    ]


def remux_video(source, target, edit_packets=lambda packets: packets, **open_options):
    """Copy the video packets of `source` to `target` through `edit_packets`. Return `target`."""
    with (
        av.open(str(source)) as input_container,
        av.open(str(target), "w", **open_options) as output_container,
    ):
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for packet in edit_packets(
            [packet for packet in input_container.demux(video=0) if packet.size]
        ):
            packet.stream = stream
            output_container.mux(packet)
    return target


def open_reader(location, side=540, **sampling_options):
    """Return a reader of the video at `location`. `sampling_options` go to `select_frames`."""
    source = find_source(location)
    index = index_video(source)
    return VideoReader(
        source, index, select_frames(index, **sampling_options), DecodeSettings(side=side)
    )


def read_all_frames(location, **reader_options):
    with open_reader(location, **reader_options) as reader:
        return list(reader.iter_frames())
