import cv2
import numpy as np
import pytest
from PIL import Image

from uvos_stream.errors import InputError
from uvos_stream.labels.mask_file import read_foreground, read_ids, read_mask

ID_MAP = np.zeros((40, 60), np.uint8)
ID_MAP[5:20, 5:20] = 1
ID_MAP[22:38, 30:55] = 2
MASK = ID_MAP > 0
GREY_MASK = MASK.astype(np.uint8) * 255
COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[[1, 2, 255]] = (128, 0, 0), (0, 64, 0), (224, 224, 192)


def create_indexed_image(id_map, palette):
    image = Image.fromarray(id_map)
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


MASK_ENCODINGS = {
    "0/255": Image.fromarray(GREY_MASK),
    "0/1": Image.fromarray(MASK.astype(np.uint8)),
    "one bit": Image.fromarray(MASK),
    "grey ids": Image.fromarray(ID_MAP),
    "spread ids": Image.fromarray(np.array([0, 100, 255], np.uint8)[ID_MAP]),
    "16-bit ids": Image.fromarray(ID_MAP.astype(np.uint16) * 1000),
    "16-bit white": Image.fromarray(MASK.astype(np.uint16) * 65535),
    "indexed": create_indexed_image(ID_MAP, COLOURS),
    "grey palette": Image.fromarray(GREY_MASK).convert("P"),
    "white first in the palette": create_indexed_image(
        (~MASK).astype(np.uint8), [[255] * 3, [0] * 3]
    ),
    "rgb": Image.fromarray(COLOURS[ID_MAP]),
    "rgb white": Image.fromarray(GREY_MASK).convert("RGB"),
    "opaque alpha": Image.fromarray(GREY_MASK).convert("LA"),
    "cut-out": Image.fromarray(np.dstack([np.full((40, 60, 3), 200, np.uint8), GREY_MASK])),
}


@pytest.mark.parametrize("encoding", MASK_ENCODINGS)
def test_mask_encodings_decode_to_identical_mask(tmp_path, encoding):
    MASK_ENCODINGS[encoding].save(tmp_path / "mask.png")
    mask, valid_mask = read_mask(tmp_path / "mask.png")
    assert np.array_equal(mask, MASK)
    assert valid_mask.all()
    with (tmp_path / "mask.png").open("rb") as stream:
        assert np.array_equal(read_foreground(stream, "mask.png"), MASK)


@pytest.mark.parametrize(
    "create_image",
    [
        Image.fromarray,
        lambda id_map: create_indexed_image(id_map, COLOURS),
        lambda id_map: Image.fromarray(COLOURS[id_map]),
    ],
)
def test_void_pixels_are_excluded_from_mask_and_valid_region(tmp_path, create_image):
    id_map = ID_MAP.copy()
    id_map[:3] = 255
    create_image(id_map).save(tmp_path / "mask.png")
    mask, valid_mask = read_mask(tmp_path / "mask.png")
    assert np.array_equal(mask, MASK)
    assert np.array_equal(valid_mask, id_map != 255)


@pytest.mark.parametrize("kernel_size", [3, 9])
def test_grey_edges_are_thresholded_at_128(tmp_path, kernel_size):
    blurred_mask = cv2.GaussianBlur(GREY_MASK, (kernel_size, kernel_size), 0)
    Image.fromarray(blurred_mask).save(tmp_path / "mask.png")
    mask, valid_mask = read_mask(tmp_path / "mask.png")
    assert np.array_equal(mask, blurred_mask >= 128)
    assert valid_mask.all()


def test_corrupt_mask_file_is_reported_with_path(tmp_path):
    (tmp_path / "corrupt.png").write_text("not an image")
    with pytest.raises(InputError, match=r"corrupt\.png"):
        read_mask(tmp_path / "corrupt.png")


@pytest.mark.parametrize("seed", range(5))
def test_uniform_colours_map_to_distinct_stable_ids(tmp_path, seed):
    colours = np.random.default_rng(seed).integers(128, 256, (3, 3), dtype=np.uint8)
    colours[0] = 0
    Image.fromarray(colours[ID_MAP]).save(tmp_path / "both.png")
    Image.fromarray(colours[ID_MAP * (ID_MAP == 2)]).save(tmp_path / "second.png")
    both_object_ids = read_ids(tmp_path / "both.png")
    second_object_ids = read_ids(tmp_path / "second.png")
    assert (
        len(set(zip(both_object_ids.flat, ID_MAP.flat, strict=True)))
        == len(np.unique(both_object_ids))
        == 3
    )
    assert np.array_equal(second_object_ids, both_object_ids * (ID_MAP == 2))


def test_davis_palette_colours_map_to_davis_ids(tmp_path):
    Image.fromarray(np.uint8([(0, 0, 0), (128, 128, 0), (0, 128, 0)])[ID_MAP]).save(
        tmp_path / "m.png"
    )
    assert np.array_equal(read_ids(tmp_path / "m.png"), np.array([0, 3, 2])[ID_MAP])


@pytest.mark.parametrize("kernel_size", [3, 9])
def test_antialiased_colour_decodes_as_single_object(tmp_path, kernel_size):
    blurred_mask = cv2.GaussianBlur(GREY_MASK, (kernel_size, kernel_size), 0)
    Image.fromarray(np.dstack([blurred_mask, 0 * blurred_mask, 0 * blurred_mask])).save(
        tmp_path / "mask.png"
    )
    assert np.array_equal(read_ids(tmp_path / "mask.png"), blurred_mask >= 128)
