"""Tests that overlays and cutouts preserve the source's pixels, timestamps and audio."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import create_numbered_frame, iter_numbered_frames, read_frame_number, write_video
from tests.tables import create_box_mask, write_video_masks
from uvos_stream.export.options import CutoutOptions
from uvos_stream.export.run import export
from uvos_stream.masks.reader import MaskTable
from uvos_stream.video.image import RgbConverter


def decode_video(path):
    """Return the frame times, the upright RGB frames and the pixel aspect ratio of `path`."""
    with av.open(str(path)) as container:
        converter = RgbConverter(container.streams.video[0])
        frames = [
            (frame.time, converter(frame).pixels.astype(int)) for frame in container.decode(video=0)
        ]
        return *zip(*frames, strict=True), converter.pixel_aspect


def decode_alpha_planes(path):
    with av.open(str(path)) as container:
        # FFmpeg's native VP9 decoder discards alpha.
        is_webm = path.suffix == ".webm"
        codec = av.CodecContext.create("libvpx-vp9", "r") if is_webm else container.streams.video[0]
        frames = (frame for packet in container.demux(video=0) for frame in codec.decode(packet))
        return [frame.to_ndarray(format="rgba")[..., 3] / 255 for frame in frames]


def run_export(table_directory, format_name, output_path, **options):
    result = export(table_directory, format_name, output_path, **options)
    assert result.failures == []
    return result.path


def create_tag_setter(**tags):
    def set_tags(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return set_tags


def create_quadrant_frames(frame_count, height=64, width=112):
    """Return frames of four saturated quadrants.

    They expose a wrong colour matrix, range or rotation, and are insensitive to compression noise.
    """
    colours = np.uint8([[(220, 30, 30), (30, 200, 40)], [(40, 40, 210), (220, 210, 30)]])
    return [
        colours[np.arange(height) * 2 // height][:, np.arange(width) * 2 // width]
    ] * frame_count


def create_video_factory(name="clip.mp4", size=(64, 112), frame_count=5, **options):
    return lambda directory: write_video(
        directory / name, create_quadrant_frames(frame_count, *size), **options
    )


def write_frame_directory(directory):
    (directory / "clip").mkdir()
    for index, pixels in enumerate(create_quadrant_frames(5)):
        Image.fromarray(pixels).save(directory / "clip" / f"{index + 8}.png")
    return directory / "clip"


def write_gif(directory):
    first_image, *remaining_images = (
        Image.fromarray(pixels + offset) for offset, pixels in enumerate(create_quadrant_frames(3))
    )
    first_image.save(directory / "clip.gif", append_images=remaining_images, duration=100)
    return directory / "clip.gif"


SOURCE_FACTORIES = {
    "one frame": create_video_factory(frame_count=1),
    "rotated": create_video_factory(
        configure_stream=lambda stream: stream.set_display_rotation(90)
    ),
    "mirrored": create_video_factory(
        configure_stream=lambda stream: stream.set_display_rotation(0, hflip=True)
    ),
    "odd 4:4:4": create_video_factory(size=(65, 113), pix_fmt="yuv444p"),
    "odd 4:2:0": create_video_factory("clip.webm", (65, 113), codec="libvpx-vp9"),
    "non-square": create_video_factory(
        configure_stream=create_tag_setter(sample_aspect_ratio=Fraction(4, 3))
    ),
    "variable rate": create_video_factory(times_ms=[500, 510, 700, 730, 1900]),
    "10-bit": create_video_factory(pix_fmt="yuv420p10le"),
    "BT.709": create_video_factory(
        configure_stream=create_tag_setter(colorspace=1, color_primaries=1, color_trc=1)
    ),
    "untagged HD": create_video_factory(size=(64, 1280), frame_count=2),
    "HLG": create_video_factory(
        pix_fmt="yuv420p10le",
        configure_stream=create_tag_setter(colorspace=9, color_primaries=9, color_trc=18),
    ),
    "full range": create_video_factory("clip.avi", codec="mjpeg", pix_fmt="yuvj420p"),
    "grey": create_video_factory("clip.mkv", codec="ffv1", pix_fmt="gray"),
    "GIF": write_gif,
    "MPEG-TS": create_video_factory("clip.ts"),
    "raw H.264": create_video_factory("clip.h264"),
    "frames": write_frame_directory,
}


@pytest.mark.parametrize("source_kind", SOURCE_FACTORIES)
def test_export_preserves_timestamps_aspect_ratio_and_colours(
    tmp_path, table_directory, output_path, source_kind
):
    source = SOURCE_FACTORIES[source_kind](tmp_path)
    write_video_masks(table_directory, source)
    table = MaskTable(table_directory)
    expected = list(table.pictures(str(source)))
    with table.open_source_frames(str(source)) as reader:
        expected_aspect = reader.index.pixel_aspect
    for format_name in ("overlay", "cutout"):
        times_s, images, actual_aspect = decode_video(
            run_export(table_directory, format_name, output_path)
        )
        assert times_s == pytest.approx([row.time_s for row, _, _ in expected], abs=1e-3)
        assert actual_aspect == pytest.approx(expected_aspect)
        for (row, mask, source_image), image in zip(expected, images, strict=True):
            assert {image.shape[0] - row.height, image.shape[1] - row.width} <= {0, 1}
            error = np.abs(image[: row.height, : row.width] - source_image).max(axis=2)
            unchanged_mask, changed_mask = (
                (~mask, mask) if format_name == "overlay" else (mask, ~mask)
            )
            # HLG has a larger tolerance, because it is reduced to 8 bits and tone-mapped.
            assert np.median(error[unchanged_mask]) <= (6 if source_kind == "HLG" else 3)
            assert np.median(error[changed_mask]) > 15


def test_overlay_colours_are_distinct_and_stable_per_subject(
    tmp_path, table_directory, output_path
):
    def draw_stripes(frame, height, width):
        """Return six adjacent subjects. Each frame drops the first and shifts the others left."""
        ids = np.tile(np.arange(width) // 64 + 1 + frame, (height, 1))
        return ids * (ids <= 6)

    grey_frames = [np.full((128, 448, 3), 128, np.uint8)] * 3
    write_video_masks(
        table_directory, write_video(tmp_path / "clip.mp4", grey_frames), draw_stripes
    )
    _, images, _ = decode_video(run_export(table_directory, "overlay", output_path))
    first_colours, _, last_colours = (image[64, 32::64] for image in images)
    assert np.abs(first_colours[2:] - last_colours[:-2]).max() <= 6
    colour_distances = np.abs(first_colours[:, None] - first_colours).max(axis=2)
    assert colour_distances[~np.eye(7, dtype=bool)].min() > 25


def test_resolution_change_is_letterboxed_to_largest_frame_size(
    tmp_path, table_directory, output_path
):
    small_path = write_video(tmp_path / "a.h264", iter_numbered_frames(3, 64, 64))
    large_path = write_video(tmp_path / "b.h264", iter_numbered_frames(3, 128, 224))
    (tmp_path / "joined.h264").write_bytes(small_path.read_bytes() + large_path.read_bytes())
    write_video_masks(table_directory, tmp_path / "joined.h264")
    _, images, _ = decode_video(run_export(table_directory, "overlay", output_path))
    assert [read_frame_number(image[:, 48:176]) for image in images[:3]] == [0, 1, 2]
    assert [read_frame_number(image) for image in images[3:]] == [0, 1, 2]
    assert images[0][:, :40].max() < 12
    assert [
        alpha.shape
        for alpha in decode_alpha_planes(run_export(table_directory, "cutout", output_path))
    ] == [(128, 224)] * 6


def test_selected_frames_keep_relative_timestamps_from_zero(tmp_path, table_directory, output_path):
    write_video_masks(
        table_directory, write_video(tmp_path / "clip.mp4", iter_numbered_frames(72)), fps=2
    )
    path = run_export(table_directory, "overlay", output_path, where="frame NOT IN (0, 36)")
    times_s, images, _ = decode_video(path)
    assert [read_frame_number(image) for image in images] == [12, 24, 48, 60]
    assert times_s == pytest.approx([0, 0.5, 1.5, 2])
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.cctx.format.name) == ("h264", "yuv420p")
        assert container.duration / av.time_base == pytest.approx(2.5, abs=0.01)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize("codec", ["prores", "webm", "png"])
def test_cutout_alpha_matches_mask_and_background_is_black(
    tmp_path, table_directory, output_path, codec
):
    source = write_video(tmp_path / "clip.mp4", iter_numbered_frames(6))
    rows = write_video_masks(
        table_directory, source, lambda frame, *size: create_box_mask(frame, *size) & (frame != 3)
    )
    path = run_export(table_directory, "cutout", output_path, cutout_options=CutoutOptions(codec))
    if codec == "png":
        rgba_images = [np.array(Image.open(file)) for file in sorted(path.glob("clip/*.png"))]
        alpha_planes = [rgba[..., 3] / 255 for rgba in rgba_images]
        images = [rgba[..., :3] for rgba in rgba_images]
    else:
        alpha_planes = decode_alpha_planes(path)
        images = decode_video(path)[1]
    for row, alpha, image in zip(rows, alpha_planes, images, strict=True):
        assert ((alpha > 0.5) != row.mask()).sum() <= 0.07 * row.area
        assert ((alpha > 0.1) & (alpha < 0.9)).any() == bool(row.area)
        assert image[:, 90:].max() < 16


def test_cutout_background_colour_replaces_transparency(clip_path, table_directory, output_path):
    path = run_export(
        table_directory, "cutout", output_path, cutout_options=CutoutOptions(background="#00b140")
    )
    assert np.abs(decode_video(path)[1][0][:, 90:] - (0, 177, 64)).max() <= 3
    assert decode_alpha_planes(path)[0].min() == 1


BEEP_TIMES_S = (0.5, 1.5, 2.75)


def write_video_with_audio(path, codec, sample_rate, start_s):
    """Write 3 seconds of variable-rate video to `path`, with a beep at each of `BEEP_TIMES_S`."""
    times_ms = np.cumsum([0, *np.random.default_rng(0).choice([20, 40, 150], 60)])
    times_ms = [*times_ms[times_ms < 2950].tolist(), 2960]
    samples = np.zeros(3 * sample_rate, np.float32)
    for beep_time_s in BEEP_TIMES_S:
        samples[int(beep_time_s * sample_rate) :][: sample_rate // 20] = 0.8 * np.sin(
            np.arange(sample_rate // 20) / 4
        )
    with av.open(str(path), "w") as output:
        video_stream = output.add_stream("libx264", 25, width=112, height=64)
        video_stream.codec_context.time_base = Fraction(1, 1000)
        audio_stream = output.add_stream(codec, sample_rate, layout="mono")
        for index, time_ms in enumerate(times_ms):
            frame = av.VideoFrame.from_ndarray(create_numbered_frame(index), "rgb24")
            frame.pts = time_ms + 1000 * start_s
            frame.time_base = Fraction(1, 1000)
            output.mux(video_stream.encode(frame))
        for sample_index in range(0, len(samples), 1000):
            frame = av.AudioFrame.from_ndarray(
                samples[None, sample_index : sample_index + 1000], "flt", "mono"
            )
            frame.sample_rate = sample_rate
            frame.time_base = Fraction(1, sample_rate)
            frame.pts = sample_index + sample_rate * start_s
            output.mux(audio_stream.encode(frame))
        output.mux([*video_stream.encode(None), *audio_stream.encode(None)])
    return path


def detect_beeps(path):
    """Return the beep onsets and the audio's end in `path`, in seconds after the first frame."""
    first_time_s = decode_video(path)[0][0]
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("flt", "mono")
        frames = [
            mono_frame
            for frame in container.decode(audio=0)
            for mono_frame in resampler.resample(frame)
        ]
    times_s = (
        np.concatenate([frame.time + np.arange(frame.samples) / frame.rate for frame in frames])
        - first_time_s
    )
    loud_times_s = times_s[
        np.abs(np.concatenate([frame.to_ndarray()[0] for frame in frames])) > 0.3
    ]
    return loud_times_s[np.diff(loud_times_s, prepend=-9) > 0.2], times_s[-1]


@pytest.mark.parametrize(
    ("name", "codec", "sample_rate", "start_s"),
    [
        ("clip.mp4", "aac", 44100, 0),
        ("clip.ts", "aac", 48000, 7),
        ("clip.ts", "mp2", 32000, 7),
        ("clip.mkv", "libopus", 48000, 0),
        ("clip.mov", "pcm_s16le", 8000, 0),
    ],
)
@pytest.mark.parametrize(
    ("format_name", "cutout_codec"), [("overlay", 0), ("cutout", "prores"), ("cutout", "webm")]
)
def test_audio_stays_synchronised_with_video(
    tmp_path,
    table_directory,
    output_path,
    name,
    codec,
    sample_rate,
    start_s,
    format_name,
    cutout_codec,
):
    source = write_video_with_audio(tmp_path / name, codec, sample_rate, start_s)
    rows = write_video_masks(table_directory, source, shard_frames=99)
    expected_times_s, _ = detect_beeps(source)
    assert expected_times_s == pytest.approx(BEEP_TIMES_S, abs=0.03)
    options = CutoutOptions(cutout_codec) if cutout_codec else None

    full_path = run_export(table_directory, format_name, output_path, cutout_options=options)
    times_s = np.array(decode_video(full_path)[0])
    assert times_s - times_s[0] == pytest.approx([row.time_s for row in rows], abs=0.002)
    assert detect_beeps(full_path)[0] == pytest.approx(expected_times_s, abs=0.01)

    trimmed_path = run_export(
        table_directory,
        format_name,
        output_path / "part",
        cutout_options=options,
        where="time_s BETWEEN 1 AND 2",
    )
    first_time_s = min(row.time_s for row in rows if row.time_s >= 1)
    assert detect_beeps(trimmed_path)[0] == pytest.approx(
        expected_times_s[1:2] - first_time_s, abs=0.01
    )
    assert detect_beeps(trimmed_path)[1] < 1.3
