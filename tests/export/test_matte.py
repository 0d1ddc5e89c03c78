import cv2
import numpy as np
import pytest

from uvos_stream.export.matte import AlphaMatter
from uvos_stream.structures import compute_iou

SIZE = 1080, 900
RNG = np.random.default_rng(0)


def create_disk_mask(radius=220, x=450):
    rows, columns = np.ogrid[: SIZE[0], : SIZE[1]]
    return np.hypot(rows - 540, columns - x) < radius


def create_texture(colour):
    return cv2.GaussianBlur(RNG.normal(0, 90, (*SIZE, 3)).astype("f4"), (0, 0), 2) + colour


FOREGROUND = create_texture((190, 110, 60))
BACKGROUND = create_texture((70, 120, 140))
TRUE_ALPHA = cv2.GaussianBlur(create_disk_mask().astype(np.float32), (0, 0), 3)
COMPOSITE = TRUE_ALPHA[..., None] * FOREGROUND + (1 - TRUE_ALPHA[..., None]) * BACKGROUND
IMAGE = np.ascontiguousarray(COMPOSITE.clip(0, 255).astype(np.uint8).transpose(2, 0, 1))


def extract_full_frame(matter, image, mask, **options):
    """Return the (3, height, width) colours and the (height, width) alpha of all of `image`."""
    colours = image.copy()
    alpha = np.zeros(mask.shape, np.float32)
    box, box_colours, box_alpha = matter.extract_foreground(image, mask, **options)
    colours[:, *box] = box_colours
    alpha[box] = box_alpha
    return colours, alpha


@pytest.mark.parametrize(
    "mask",
    [create_disk_mask(), create_disk_mask(x=454), create_disk_mask(216)],
    ids=["exact", "shifted", "eroded"],
)
def test_alpha_error_is_below_half_of_binary_mask_error(mask):
    _, alpha = extract_full_frame(AlphaMatter(), IMAGE, mask)
    assert np.abs(alpha - TRUE_ALPHA).sum() < 0.5 * np.abs(mask - TRUE_ALPHA).sum()


def test_unmixing_removes_background_colour_from_edge():
    colours, _ = extract_full_frame(AlphaMatter(), IMAGE, create_disk_mask())
    edge_mask = (TRUE_ALPHA > 0.2) & (TRUE_ALPHA < 0.8)
    input_error, output_error = (
        np.abs(planes[:, edge_mask].T - FOREGROUND[edge_mask]).mean() for planes in (IMAGE, colours)
    )
    assert output_error < 0.5 * input_error
    assert np.array_equal(colours[:, create_disk_mask(200)], IMAGE[:, create_disk_mask(200)])


@pytest.mark.parametrize(
    "mask",
    [
        create_disk_mask(12, x=665),
        create_disk_mask(228) & ~create_disk_mask(222),
        create_disk_mask(235),
        create_disk_mask(1),
    ],
)
def test_alpha_matches_mask_when_image_edge_differs(mask):
    assert compute_iou(extract_full_frame(AlphaMatter(), IMAGE, mask)[1] >= 0.5, mask) > 0.93


def test_temporal_smoothing_reduces_mask_jitter_on_static_image():
    def measure_jitter(is_new_shot):
        matter = AlphaMatter()
        low_contrast_image = (
            IMAGE // 8
        )  # The contrast is too low for the colours to determine the edge.
        masks = [create_disk_mask(x=450 + offset) for offset in (0, 2, -2, 2, -2)]
        alphas = [
            extract_full_frame(matter, low_contrast_image, mask, is_new_shot=is_new_shot)[1]
            for mask in masks
        ]
        return np.abs(np.diff(alphas, axis=0)).sum()

    assert measure_jitter(is_new_shot=False) < 0.4 * measure_jitter(is_new_shot=True)


def test_temporal_smoothing_does_not_ghost_moving_subject():
    matter = AlphaMatter()
    extract_full_frame(matter, np.roll(IMAGE, -6, axis=2), create_disk_mask(x=444))
    _, alpha = extract_full_frame(matter, IMAGE, create_disk_mask())
    assert np.abs(alpha - TRUE_ALPHA).sum() < 0.5 * np.abs(create_disk_mask() - TRUE_ALPHA).sum()


@pytest.mark.parametrize("grow", [-30, 30])
def test_grow_dilates_or_erodes_alpha(grow):
    assert (
        compute_iou(
            extract_full_frame(AlphaMatter(grow=grow), IMAGE, create_disk_mask())[1] > 0.5,
            create_disk_mask(220 + grow),
        )
        > 0.97
    )


def test_feather_widens_edge_without_shifting_it():
    default_alpha, feathered_alpha = (
        extract_full_frame(AlphaMatter(feather=feather), IMAGE, create_disk_mask())[1]
        for feather in (0, 20)
    )
    assert (np.abs(feathered_alpha - 0.5) < 0.4).sum() > 2 * (
        np.abs(default_alpha - 0.5) < 0.4
    ).sum()
    assert compute_iou(feathered_alpha > 0.5, create_disk_mask()) > 0.98


@pytest.mark.parametrize("seed", range(12))
def test_alpha_is_in_unit_range_for_small_random_masks(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 2 + 3 * seed, 2)
    image = rng.integers(0, 1024, (3, *size), np.uint16)
    mask = rng.random(size) < seed / 11
    _, alpha = extract_full_frame(AlphaMatter(bit_depth=10), image, mask)
    assert 0 <= alpha.min() <= alpha.max() <= 1
    assert compute_iou(alpha >= 0.5, mask) > 0.93
