"""Tests that transparent pixels do not leak into model input, masks or exports."""

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.clips import create_background, read_all_frames, read_sample_frames, write_video
from tests.live.helpers import FakeReplicaPool, run_server
from tests.live.server.test_page import browser, page  # noqa: F401
from tests.tables import create_mask_row, write_video_masks
from uvos_stream.export.options import CutoutOptions
from uvos_stream.export.run import export
from uvos_stream.live.client.capture import open_capture
from uvos_stream.live.client.connection import Client
from uvos_stream.live.request import FrameResponse
from uvos_stream.masks.reader import MaskTable
from uvos_stream.segmenter import Segmenter
from uvos_stream.structures.rle import decode_rle
from uvos_stream.video.alpha import encode_png_if_transparent
from uvos_stream.video.image import decode_image

VISIBLE_COLOUR = (0, 200, 0)
TRANSPARENT_COLOUR = (255, 0, 255)


def create_rgba_frame(frame_index=0):
    """Return a (64, 112, 4) frame: opaque green on the left, transparent magenta on the right."""
    rgba = np.full((64, 112, 4), (*VISIBLE_COLOUR, 255), np.uint8)
    rgba[:, 64:] = (*TRANSPARENT_COLOUR, 0)
    rgba[0, frame_index, 1] = 0  # An encoder would merge identical frames.
    return rgba


def create_video_writer(name, codec, pix_fmt, **options):
    frames = list(map(create_rgba_frame, range(3)))
    return lambda directory: write_video(
        directory / name, frames, codec, pix_fmt=pix_fmt, **options
    )


def create_animation_writer(name, **options):
    def write_input(directory):
        first_image, *later_images = (
            Image.fromarray(create_rgba_frame(frame_index)) for frame_index in range(3)
        )
        first_image.save(
            directory / name, save_all=True, append_images=later_images, duration=40, **options
        )
        return directory / name

    return write_input


def create_image_sequence_writer(extension, mode="RGBA", **options):
    def write_input(directory):
        (directory / "a").mkdir()
        for frame_index in range(3):
            image = Image.fromarray(create_rgba_frame(frame_index))
            image = image.quantize() if mode == "P" else image.convert(mode)
            image.save(directory / "a" / f"{frame_index}.{extension}", **options)
        return directory / "a"

    return write_input


INPUT_WRITERS = {
    "prores": create_video_writer(
        "a.mov", "prores_ks", "yuva444p10le", options={"profile": "4444"}
    ),
    "vp9": create_video_writer("a.webm", "libvpx-vp9", "yuva420p"),
    "vp8": create_video_writer("a.webm", "libvpx", "yuva420p", options={"auto-alt-ref": "0"}),
    "qtrle": create_video_writer("a.mov", "qtrle", "argb"),
    "ffv1": create_video_writer("a.mkv", "ffv1", "yuva420p"),
    "gif": create_animation_writer("a.gif", disposal=2),
    "apng": create_animation_writer("a.png"),
    "animated webp": create_animation_writer("a.webp", lossless=True, exact=True),
    "png": create_image_sequence_writer("png"),
    "palette": create_image_sequence_writer("png", "P"),
    "colour key": create_image_sequence_writer("png", "RGB", transparency=TRANSPARENT_COLOUR),
    "webp": create_image_sequence_writer("webp", lossless=True, exact=True),
}


@pytest.mark.parametrize("format_name", INPUT_WRITERS)
def test_transparent_pixels_decode_to_black(tmp_path, format_name):
    frames = read_all_frames(INPUT_WRITERS[format_name](tmp_path))
    assert len(frames) == 3
    for frame in frames:
        assert not frame.pixels[:, 64:].any()
        assert np.abs(frame.pixels[8:, :60].astype(int) - VISIBLE_COLOUR).max() < 12
        assert (
            decode_rle(frame.info.transparent_rle, 64, 112) == (create_rgba_frame()[..., 3] == 0)
        ).all()


@pytest.mark.parametrize("name", ["a.png", "a.mov"])
def test_downscaling_does_not_blend_in_transparent_pixels(tmp_path, name):
    rgba = create_rgba_frame().repeat(3, 0).repeat(3, 1)[:, 1:]
    write_video(
        tmp_path / name,
        [rgba],
        "png",
        pix_fmt="rgba",
        container_options={"update": "1"} if name == "a.png" else None,
    )
    (frame,) = read_all_frames(tmp_path / name, side=64)
    assert len(frame.pixels) == 64
    assert not frame.pixels[..., [0, 2]].any()


def test_opaque_alpha_channel_leaves_pixels_unchanged(tmp_path):
    rgb = create_background(0, 64, 112)
    Image.fromarray(rgb).convert("RGBA").save(tmp_path / "a.png")
    (frame,) = read_all_frames(tmp_path / "a.png")
    assert frame.info.transparent_rle is None
    assert (frame.pixels == rgb).all()


def read_first_rgba_frame(path):
    with av.open(str(path)) as container:
        is_webm = path.suffix == ".webm"
        codec = av.CodecContext.create("libvpx-vp9", "r") if is_webm else container.streams.video[0]
        frames = (frame for packet in container.demux(video=0) for frame in codec.decode(packet))
        return next(frames).to_ndarray(format="rgba")


def create_inset_mask(frame, height, width):
    """Return a (`height`, `width`) mask that also covers transparent pixels, as in version 0.1."""
    return np.pad(np.ones((height - 16, width - 16), bool), 8)


@pytest.mark.parametrize("format_name", ["prores", "vp9", "apng", "png"])
def test_exports_do_not_leak_transparent_pixels(tmp_path, format_name):
    table_directory = tmp_path / "out"
    [row, *_] = write_video_masks(
        table_directory, INPUT_WRITERS[format_name](tmp_path), create_inset_mask
    )
    assert not next(MaskTable(table_directory).pictures(row.video))[2][:, 64:].any()
    for codec, name in {"prores": "a.mov", "webm": "a.webm", "png": "a/00000.png"}.items():
        options = CutoutOptions(codec=codec, grow=4, feather=2)
        assert not export(
            table_directory, "cutout", tmp_path / codec, cutout_options=options
        ).failures
        rgba = read_first_rgba_frame(tmp_path / codec / name)
        assert rgba[:, 64:, 3].max() < 8
        assert rgba[16:48, 16:64, 3].min() > 247
        assert rgba[:, 66:, :3].max() < 24

    write_video_masks(table_directory, row.video, lambda *size: np.zeros(size[1:], bool))
    for export_format, name in {"overlay": "a.mp4", "coco": "images/default/a_00000.jpg"}.items():
        assert not export(table_directory, export_format, tmp_path / export_format).failures
        rgba = read_first_rgba_frame(tmp_path / export_format / name)
        assert rgba[:, 68:, :3].max() < 24
        assert rgba[8:, :60, 1].min() > 180


def test_cutout_preserves_partial_source_alpha(tmp_path):
    Image.new("RGBA", (112, 64), (*VISIBLE_COLOUR, 100)).save(tmp_path / "a.png")
    write_video_masks(tmp_path / "out", tmp_path / "a.png", create_inset_mask)
    export(tmp_path / "out", "cutout", tmp_path / "to", cutout_options=CutoutOptions(codec="png"))
    assert read_first_rgba_frame(tmp_path / "to/a/00000.png")[32, 56].tolist() == [
        *VISIBLE_COLOUR,
        100,
    ]


class OpaqueMaskReplicaPool(FakeReplicaPool):
    """A fake replica pool whose mask is the set of non-transparent pixels."""

    async def process_frame(self, replica, tracker_id, request):
        image = decode_image(request.frame.image, "frame")
        opaque_mask = ~decode_rle(image.transparent_rle, 64, 112)
        return FrameResponse(create_mask_row(request.video, request.frame.frame, opaque_mask))


def test_streamed_file_sends_transparency_to_server(tmp_path):
    frame = next(open_capture(str(INPUT_WRITERS["prores"](tmp_path))).frames)
    with run_server(replicas=OpaqueMaskReplicaPool()) as server, Client(server.url) as client:
        assert (client.segment(frame.pixels).mask() == (create_rgba_frame()[..., 3] > 0)).all()


def test_live_page_sends_transparency_to_server(tmp_path, page):  # noqa: F811
    path = write_video(
        tmp_path / "a.webm", [create_rgba_frame()] * 24, "libvpx-vp9", pix_fmt="yuva420p"
    )
    with run_server(replicas=OpaqueMaskReplicaPool()) as server:
        page.goto(server.url)
        page.set_input_files("#file", path)
        expect(page.locator("#subjects")).to_contain_text("57.1%", timeout=30_000)


def test_segmenter_mask_excludes_transparent_pixels():
    (rgb,) = read_sample_frames(1)
    baseline_mask = Segmenter().segment(rgb).mask()
    y, x = np.median(np.argwhere(baseline_mask), 0).astype(int)
    rgba = np.dstack([rgb, np.full(baseline_mask.shape, 255, np.uint8)])
    rgba[y : y + 2, x : x + 2, 3] = 0
    mask = Segmenter().segment(encode_png_if_transparent(rgba, 10**6)).mask()
    assert np.array_equal(mask, Segmenter().segment(rgba).mask())
    assert mask[y - 4 : y + 6, x - 4 : x + 6].any()
    assert not mask[y : y + 2, x : x + 2].any()
