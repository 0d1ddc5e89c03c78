"""Contact sheets with one strip of frames per clip, and a colour and an id on each subject."""

import av
import cv2
import numpy as np
from PIL import Image, ImageColor

from uvos_stream.labels.mask_file import VOID_ID

COLUMN_COUNT = 5
STRIPS_PER_SHEET = 7
TILE_WIDTH, TILE_HEIGHT = 320, 180


def write_contact_sheets(directory, name, results):
    """Write sheets of evenly spaced frames, and of the lowest-J frames of the labelled clips."""
    directory.mkdir(parents=True, exist_ok=True)
    even_strips = [_render_strip(result, _select_even_frames(result)) for result in results]
    worst_strips = [
        _render_strip(result, _select_worst_frames(result))
        for result in results
        if result.clip.ground_truth
    ]
    for selection, strips in (("even", even_strips), ("worst", worst_strips)):
        for page_number, start in enumerate(range(0, len(strips), STRIPS_PER_SHEET), 1):
            sheet = np.vstack(strips[start : start + STRIPS_PER_SHEET])
            Image.fromarray(sheet).save(directory / f"{name}-{selection}-{page_number}.png")


def _select_even_frames(result):
    return {
        result.rows[round(position)].frame
        for position in np.linspace(0, len(result.rows) - 1, COLUMN_COUNT)
    }


def _select_worst_frames(result):
    """Return the numbers of the lowest-J frames of `result`, skipping near-duplicates in time."""
    min_gap = result.rows[-1].frame / (4 * COLUMN_COUNT)
    selected_frames = []
    for frame in sorted(result.union_scores, key=result.union_scores.get):
        if all(abs(frame - selected_frame) > min_gap for selected_frame in selected_frames):
            selected_frames.append(frame)
    return set(selected_frames[:COLUMN_COUNT])


def _render_strip(result, frame_indices):
    rows = {row.frame: row for row in result.rows if row.frame in frame_indices}
    with av.open(str(result.clip.request.video)) as container:
        tiles = [
            _render_tile(result, rows[frame_index], frame.to_ndarray(format="rgb24"))
            for frame_index, frame in enumerate(container.decode(video=0))
            if frame_index in rows
        ]
    return np.pad(np.hstack(tiles), ((0, 0), (0, TILE_WIDTH * (COLUMN_COUNT - len(tiles))), (0, 0)))


def _render_tile(result, row, pixels):
    """Draw `row` on `pixels` (H, W, 3), and return a tile with the ground truth in white."""
    scale = min(TILE_WIDTH / row.width, TILE_HEIGHT / row.height)
    for subject in row.subjects:
        colour = ImageColor.getrgb(f"hsv({(subject.id - 1) * 137 % 360},100%,100%)")
        mask = subject.mask()
        pixels[mask] = 0.45 * pixels[mask] + 0.55 * np.array(colour)
    thumbnail = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    tile = np.pad(
        thumbnail,
        ((0, TILE_HEIGHT - thumbnail.shape[0]), (0, TILE_WIDTH - thumbnail.shape[1]), (0, 0)),
    )
    caption = f"#{row.frame}"
    ground_truth = result.clip.ground_truth
    if ground_truth and row.frame in ground_truth.paths:
        id_map = cv2.resize(
            ground_truth[row.frame], thumbnail.shape[1::-1], interpolation=cv2.INTER_NEAREST
        )
        for gt_id in set(np.unique(id_map).tolist()) - {0, VOID_ID}:
            mask = (id_map == gt_id).view(np.uint8)
            contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
            cv2.drawContours(tile, contours, -1, (255, 255, 255))
        caption += f"  J {result.union_scores[row.frame][0]:.0f}"
    if row.score is not None:
        caption += f"  score {row.score:.2f}"
    for subject in row.subjects:
        box = subject.bbox
        _draw_text(tile, str(subject.id), (box.x + box.w / 2) * scale, (box.y + box.h / 2) * scale)
    _draw_text(tile, result.clip.name, 2, 12)
    _draw_text(tile, caption, 2, TILE_HEIGHT - 4)
    return tile


def _draw_text(tile, text, x, y):
    for offset, intensity in ((1, 0), (0, 255)):  # A black shadow, then the white text.
        origin = round(x) + offset, round(y) + offset
        cv2.putText(tile, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.45, (intensity,) * 3)
