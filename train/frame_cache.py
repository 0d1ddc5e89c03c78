"""A cache of video frames as JPEG files, which gives training random access to them."""

import hashlib
from collections.abc import Set
from pathlib import Path

import cv2
import numpy as np

from uvos_stream.storage.cache import get_cache_directory
from uvos_stream.storage.disk import replace_atomically
from uvos_stream.video.fingerprint import compute_fingerprint
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_source
from uvos_stream.video.reader import VideoReader


def extract_frames(
    video_path: Path, frame_numbers: Set[int]
) -> tuple[dict[int, Path], dict[int, tuple[int, int]]]:
    """Cache the frames `frame_numbers` of `video_path`, skipping numbers that are out of range.

    Return the JPEG paths and the original (height, width) shapes, both keyed by frame number.
    """
    source = find_source(video_path)
    index = index_video(source)
    key = hashlib.sha256(repr(compute_fingerprint(source)).encode()).hexdigest()[:16]
    frame_directory = get_cache_directory() / "frames" / key
    sampled_frames = np.array(
        sorted(number for number in frame_numbers if 0 <= number < len(index)), np.int64
    )
    paths = {}
    shapes = {}
    with VideoReader(source, index, sampled_frames) as reader:
        for frame in reader.iter_frames():
            info = frame.info
            paths[info.frame] = frame_directory / f"{info.frame}.jpg"
            shapes[info.frame] = (info.height, info.width)
            if not paths[info.frame].exists():
                bgr = frame.pixels[..., ::-1]
                _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 98])
                with replace_atomically(paths[info.frame]) as temporary_path:
                    jpeg.tofile(temporary_path)
    return paths, shapes
