"""Clips synthesised from DAVIS training footage. Those with text or bars require `ffmpeg`."""

import subprocess

import cv2
import numpy as np
from PIL import Image

from benchmarks.subjects.clips import Clip, GroundTruth, SegmentationRequest
from tests.clips import read_first_frames, write_video

TEXT_CLIP_FRAMES = 36
TEXT_OVERLAYS = {
    "watermark": ("bear", "text='@someone':borderw=2:x=680:y=20+8*n"),
    "ticker": (
        "elephant",
        "text='A LINE OF NEWS THAT SCROLLS ALONG THE FOOT'"
        ":box=1:boxcolor=navy:boxborderw=8:x=100-6*n:y=h-44",
    ),
}
"""The DAVIS sequence and the `drawtext` options of each overlay."""
BAR_HEIGHT = 328
"""The height in pixels of each black bar, above and below the image."""
GRID_SEQUENCES = (
    "bear",
    "hike",
    "elephant",
    "car-turn",
    "lucia",
    "rhino",
    "mallard-water",
    "flamingo",
)
GRID_CLIP_FRAMES = 60


def get_text_region(name, frame_index):
    """Return the row and column slices that the overlay `name` covers at `frame_index`."""
    top = 20 + 8 * frame_index
    return np.s_[top : top + 28, 680:840] if name == "watermark" else np.s_[-52:-14, 100:]


def create_text_overlay_clip(catalogue, name):
    """Return a clip in which the overlay `name` moves across a frozen frame of an animal."""
    sequence_name, text_options = TEXT_OVERLAYS[name]
    filters = "trim=end_frame=1,loop=-1:1,setpts=N/24/TB,drawtext=fontsize=30:fontcolor=white:"
    source_path = catalogue.video_directory / f"davis16/train/{sequence_name}.mp4"
    video = _run_ffmpeg(
        source_path,
        filters + text_options,
        TEXT_CLIP_FRAMES,
        catalogue.temporary_directory / f"{name}.mp4",
    )
    return _create_labelled_clip(
        video, [catalogue.open_ground_truth("davis16", sequence_name)[0]] * TEXT_CLIP_FRAMES
    )


def create_letterbox_clips(catalogue):
    """Return two versions of one clip, without and with black bars."""
    source_path = catalogue.video_directory / "davis17/unlabelled/rallye.mp4"
    scale_filter = "scale=540:304,setsar=1"
    filters_by_name = {
        "alone": scale_filter,
        "bars": f"{scale_filter},pad=540:{304 + 2 * BAR_HEIGHT}:0:{BAR_HEIGHT}",
    }
    return [
        Clip(
            name,
            SegmentationRequest(
                _run_ffmpeg(source_path, filters, 16, catalogue.temporary_directory / f"{name}.mp4")
            ),
        )
        for name, filters in filters_by_name.items()
    ]


def create_grid_clip(catalogue, subject_count):
    """Return a clip of `subject_count` cutouts that move in a 4x2 grid on a static background."""
    height, width = 480, 854
    background = read_first_frames(
        catalogue.find_clips("scenery/*.mp4")[0].request.video, 1, height, width
    )[0]
    frames = np.repeat(background[None], GRID_CLIP_FRAMES, axis=0)
    id_maps = np.zeros(frames.shape[:3], np.uint8)
    for cell_index, name in enumerate(GRID_SEQUENCES[:subject_count]):
        ground_truth = catalogue.open_ground_truth("davis16", name)
        source_path = catalogue.video_directory / f"davis16/train/{name}.mp4"
        for frame_index, pixels in enumerate(read_first_frames(source_path, GRID_CLIP_FRAMES)):
            x, y, w, h = cv2.boundingRect(mask := ground_truth[frame_index])
            scale = min(160 / w, 190 / h)
            size = round(w * scale), round(h * scale)
            cutout = np.dstack([pixels, 255 * mask])[y : y + h, x : x + w]
            cutout = cv2.resize(cutout, size, interpolation=cv2.INTER_AREA)
            dx = 22 * np.sin(frame_index / 9 + 2 * cell_index)
            left = round((cell_index % 4 + 0.5) * width / 4 + dx - size[0] / 2)
            top = round((cell_index // 4 + 0.5) * height / 2 - size[1] / 2)
            region = np.s_[top : top + size[1], left : left + size[0]]
            is_opaque = cutout[..., 3] > 127
            frames[frame_index][region][is_opaque] = cutout[is_opaque, :3]
            id_maps[frame_index][region][is_opaque] = cell_index + 1
    return _create_labelled_clip(
        write_video(catalogue.temporary_directory / f"cut-outs-{subject_count}.mp4", frames),
        id_maps,
    )


def _run_ffmpeg(source_path, filters, frame_count, output_path):
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", "-i", source_path, "-vf", filters]
    codec_options = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "16", "-pix_fmt", "yuv420p"]
    subprocess.run(
        [*command, "-frames:v", str(frame_count), *codec_options, output_path], check=True
    )
    return output_path


def _create_labelled_clip(video, id_maps):
    (directory := video.with_suffix("")).mkdir(exist_ok=True)
    for frame_index, id_map in enumerate(id_maps):
        Image.fromarray(id_map).save(directory / f"{frame_index:05d}.png", compress_level=1)
    return Clip(video.stem, SegmentationRequest(video), GroundTruth(directory))
