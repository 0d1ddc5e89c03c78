"""Tests that decoded images have the correct orientation, aspect ratio and colours."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.clips import (
    create_numbered_frame,
    open_reader,
    read_all_frames,
    read_frame_number,
    read_sample_frames,
    write_video,
)
from tests.tables import write_video_masks
from uvos_stream.errors import InputError
from uvos_stream.export.run import export
from uvos_stream.video.decoder import open_decoder
from uvos_stream.video.image import decode_image


def compute_mean_error(first, second):
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_container_rotation_and_mirroring_are_applied(tmp_path, quarter_turns, is_mirrored, name):
    expected = create_numbered_frame(5)
    # A video player rotates the stored frame anticlockwise, and then mirrors it.
    stored_image = np.rot90(expected[:, ::-1] if is_mirrored else expected, -quarter_turns)
    path = write_video(
        tmp_path / name,
        [stored_image] * 2,
        configure_stream=lambda stream: stream.set_display_rotation(
            90 * quarter_turns, hflip=is_mirrored
        ),
    )
    for frame in read_all_frames(path):
        assert (frame.info.height, frame.info.width) == (64, 112)
        assert compute_mean_error(frame.pixels, expected) < 6


@pytest.mark.parametrize(
    ("degrees", "mask_shape", "model_input_shape", "pixel_aspect"),
    [(0, (64, 112), (64, 224), 2), (90, (112, 64), (224, 64), 0.5)],
)
def test_pixel_aspect_stretches_model_input_but_not_mask_grid(
    tmp_path, degrees, mask_shape, model_input_shape, pixel_aspect
):
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    with open_reader(
        write_video(
            tmp_path / "a.mp4", [create_numbered_frame(0)], configure_stream=configure_stream
        )
    ) as reader:
        (frame,) = reader.iter_frames()
    assert (frame.info.height, frame.info.width) == mask_shape
    assert frame.pixels.shape[:2] == model_input_shape
    assert reader.index.pixel_aspect == pixel_aspect
    full_size_decoder = open_decoder(
        reader.source, reader.index, reader.sampled_frames, max_short_side=None
    )
    assert full_size_decoder.read_image(0).pixels.shape[:2] == mask_shape
    full_size_decoder.close()


def test_large_frames_are_downscaled_and_report_full_size(tmp_path):
    (frame,) = read_all_frames(
        write_video(tmp_path / "a.mp4", [create_numbered_frame(77, 2160, 3840)])
    )
    assert (frame.info.height, frame.info.width) == (2160, 3840)
    assert frame.pixels.shape == (540, 960, 3)
    assert read_frame_number(frame.pixels) == 77


MATRICES = {"bt709": (1, 0.2126, 0.0722), "bt601": (6, 0.299, 0.114), "bt2020": (9, 0.2627, 0.0593)}


def write_rgb_video(
    path, rgb, matrix, is_full_range=False, is_tagged=True, transfer=2, bit_depth=8
):
    """Write the (H, W, 3) `rgb`, in [0, 1], as a one-frame video, and return `path`.

    The conversion uses the standard's formulae, so that the reference is independent of FFmpeg.
    """
    matrix_tag, red_weight, blue_weight = MATRICES[matrix]
    luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
    chromas = (
        (rgb[..., 2] - luma) / (2 - 2 * blue_weight),
        (rgb[..., 0] - luma) / (2 - 2 * red_weight),
    )
    return write_yuv_video(
        path, luma, chromas, matrix_tag, is_full_range, is_tagged, transfer, bit_depth
    )


def write_yuv_video(
    path, luma, chromas, matrix_tag, is_full_range=False, is_tagged=True, transfer=2, bit_depth=8
):
    planes = [luma * 255 if is_full_range else 16 + luma * 219]
    planes += [128 + chroma * (255 if is_full_range else 224) for chroma in chromas]
    code_values = np.rint(np.stack(planes) * 2 ** (bit_depth - 8)).clip(0, 2**bit_depth - 1)
    pix_fmt, dtype = ("yuv444p", np.uint8) if bit_depth == 8 else ("yuv444p10le", np.uint16)
    frame = av.VideoFrame(luma.shape[1], luma.shape[0], pix_fmt)
    for plane, values in zip(frame.planes, code_values, strict=True):
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width] = values
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", 24, {"qp": "0", "preset": "ultrafast"})
        codec_context = stream.cctx
        codec_context.height, codec_context.width = luma.shape
        codec_context.pix_fmt = pix_fmt
        for target in (codec_context, frame) if is_tagged else ():
            target.colorspace = matrix_tag
            target.color_range = 1 + is_full_range
            target.color_trc = transfer
            target.color_primaries = {8: 1, 10: 9, 14: 9}.get(matrix_tag, matrix_tag)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
def test_colour_matrix_and_range_are_decoded_correctly(tmp_path, matrix, is_full_range):
    colours = np.kron([[[230, 20, 20], [20, 230, 20], [20, 20, 230]]], np.ones((64, 32, 1)))
    (frame,) = read_all_frames(
        write_rgb_video(tmp_path / "a.mp4", colours / 255, matrix, is_full_range)
    )
    assert compute_mean_error(frame.pixels, colours) < 1.5


@pytest.mark.parametrize(("height", "matrix"), [(480, "bt601"), (720, "bt709")])
def test_untagged_video_uses_default_matrix_for_its_height(tmp_path, height, matrix):
    green = np.full((height, 64, 3), (20, 230, 20))
    (frame,) = read_all_frames(
        write_rgb_video(tmp_path / "a.mp4", green / 255, matrix, is_tagged=False)
    )
    assert compute_mean_error(frame.pixels, green[0, 0]) < 1.5


def encode_pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    brightness = np.maximum(nits @ [0.2627, 0.678, 0.0593] / 1000, 1e-9)[..., None]
    scene_light = nits / 1000 * brightness ** (-0.2 / 1.2)
    log_segment = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)


@pytest.mark.parametrize(("transfer", "encode_transfer"), [(16, encode_pq), (18, encode_hlg)])
def test_tone_mapped_hdr_matches_sdr_original(tmp_path, transfer, encode_transfer):
    (sdr,) = read_sample_frames(1)
    to_bt2020 = np.array(
        [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    )
    code_values = encode_transfer(203 * (sdr / 255) ** 2.4 @ to_bt2020.T)
    (frame,) = read_all_frames(
        write_rgb_video(tmp_path / "a.mp4", code_values, "bt2020", transfer=transfer, bit_depth=10)
    )
    assert compute_mean_error(frame.pixels, sdr) < 3 < compute_mean_error(code_values * 255, sdr)


COLOURS = np.kron([[[200, 60, 40], [50, 190, 70], [60, 50, 210]]], np.ones((64, 32, 1))) / 255


def to_ycgco(rgb):
    red, green, blue = np.moveaxis(rgb, -1, 0)
    return green / 2 + (red + blue) / 4, (green / 2 - (red + blue) / 4, (red - blue) / 2)


def to_constant_luminance(rgb):
    """Return the luma and chroma planes of the (H, W, 3) `rgb`, following table 4 of BT.2020."""
    luma = 1.099 * (((rgb + 0.099) / 1.099) ** (1 / 0.45) @ [0.2627, 0.678, 0.0593]) ** 0.45 - 0.099
    blue, red = rgb[..., 2] - luma, rgb[..., 0] - luma
    return luma, (
        blue / np.where(blue > 0, 1.5816, 1.9404),
        red / np.where(red > 0, 0.9936, 1.7184),
    )


def assert_decoded_and_exported_as(path, expected):
    """Assert that the video at `path` and its overlay export both decode to `expected`."""
    write_video_masks(path.parent / "out", path, lambda *size: np.zeros(size[1:], bool))
    for video_path, tolerance in (
        (path, 2),
        (export(path.parent / "out", "overlay", path.parent / "to").path, 6),
    ):
        assert compute_mean_error(read_all_frames(video_path)[0].pixels, expected) < tolerance


@pytest.mark.parametrize(("is_full_range", "bit_depth"), [(False, 8), (True, 8), (False, 10)])
@pytest.mark.parametrize(
    ("matrix_tag", "convert_colours"), [(8, to_ycgco), (10, to_constant_luminance)]
)
def test_ycgco_and_constant_luminance_are_decoded_correctly(
    tmp_path, matrix_tag, convert_colours, is_full_range, bit_depth
):
    path = write_yuv_video(
        tmp_path / "a.mp4",
        *convert_colours(COLOURS),
        matrix_tag,
        is_full_range,
        bit_depth=bit_depth,
    )
    assert_decoded_and_exported_as(path, COLOURS * 255)


def test_ictcp_matches_equivalent_bt2020_video(tmp_path):
    nits = 150 * COLOURS**2
    lms = encode_pq(
        nits @ np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]).T / 4096
    )
    chromas = lms @ [6610, -13613, 7003] / 4096, lms @ [17933, -17390, -543] / 4096
    path = write_yuv_video(
        tmp_path / "a.mp4", lms @ [0.5, 0.5, 0], chromas, 14, transfer=16, bit_depth=10
    )
    reference_path = write_rgb_video(
        tmp_path / "b.mp4", encode_pq(nits), "bt2020", transfer=16, bit_depth=10
    )
    assert_decoded_and_exported_as(path, read_all_frames(reference_path)[0].pixels)


@pytest.mark.parametrize("matrix_tag", range(18))
def test_decoder_accepts_every_matrix_tag(tmp_path, matrix_tag):
    grey = np.full((16, 16), 0.5)
    path = write_yuv_video(tmp_path / "a.mp4", grey, (grey * 0, grey * 0), matrix_tag)
    assert compute_mean_error(read_all_frames(path)[0].pixels, 128) < 4


def encode_image(image, image_format, **save_options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return buffer.getvalue()


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (6, 1), (3, 2), (8, 3)])
def test_exif_orientation_is_applied_when_downscaling(orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored_image = Image.fromarray(np.rot90(create_numbered_frame(1234, 400, 700), quarter_turns))
    decoded_image = decode_image(
        encode_image(stored_image, "JPEG", exif=exif), "a.jpg", max_short_side=80
    )
    assert (decoded_image.height, decoded_image.width, decoded_image.pixels.shape) == (
        400,
        700,
        (80, 140, 3),
    )
    assert read_frame_number(decoded_image.pixels) == 1234


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "I;16"])
def test_decode_image_converts_every_png_mode_to_rgb(mode):
    grey = create_numbered_frame(0)[..., 1]
    image = Image.fromarray(grey.astype(np.uint16) * 257 if mode == "I;16" else grey).convert(mode)
    assert (
        compute_mean_error(
            decode_image(encode_image(image, "PNG"), "a.png").pixels, grey[..., None]
        )
        < 1
    )


def test_image_over_size_limit_is_rejected():
    with pytest.raises(InputError, match=r"big\.png.*larger than the limit"):
        decode_image(encode_image(Image.new("1", (9000, 9000)), "PNG"), "big.png")
