"""Computes the region to hide in each frame, from the masks of that frame and its neighbours.

Regions are computed on a low-resolution grid, and all lengths in this module are in grid pixels. A
subject's size is the square root of the area of its convex hull.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.export.polygon import crop_mask
from uvos_stream.masks.row import MaskRow, Subject
from uvos_stream.structures import BoxXYXY, FloatArray, Pixels, Size

GRID_SIDE = 320
MIN_MARGIN = 2.0
MARGIN_FRACTION = 0.08
"""The dilation radius of a mask, as a fraction of the subject's size."""
OCCLUSION_MARGIN_FRACTION = 0.25
"""The value that replaces `MARGIN_FRACTION` in frames whose rows lack the subject."""
CLOSING_RADIUS_FRACTION = 0.2
"""The closing radius, as a fraction of the size. It fills notches, which may contain a face."""
MAX_ACCELERATION = 4.0
"""The bound on deviation from a straight path between two rows, in sizes per second squared."""
MAX_MOTION_MARGIN_FRACTION = 0.12
"""The maximum extra margin for the movement of the subject's box across skipped frames."""
MAX_GAP_S = 3.0
"""The maximum duration of a gap in a subject's masks across which it stays hidden."""
TIME_PADDING_S = 0.5
"""The duration for which a subject is hidden before its first mask and after its last."""
DEFAULT_SPEED = 1.5
"""The assumed speed of a subject that has only one mask, in sizes per second."""
NEIGHBOUR_WINDOW_S = 0.05
"""Masks within this time of a frame are hidden in it too, which covers a one-frame dropout."""
MIN_AREA_RATIO = 0.75
"""A mask with a lower area ratio to one within `TIME_PADDING_S` may be partial: both are hidden."""
_SHIFT_BITS = 4
_MAX_SWEEP_STEPS = 32
_get_time = attrgetter("time_s")


@dataclass(frozen=True, slots=True)
class _Silhouette:
    """The outer contours of one mask."""

    row_index: int
    time_s: float
    contours: list[FloatArray]
    corners: FloatArray
    """The top-left and bottom-right (x, y) of the bounding box, of shape (2, 2)."""
    size: float
    area: float

    @property
    def centre(self) -> FloatArray:
        return self.corners.mean(0)


@dataclass(frozen=True, slots=True)
class _Sweep:
    """A silhouette that is moved along `offset` and dilated by `margin` times its size."""

    silhouette: _Silhouette
    offset: FloatArray | float = 0
    margin: float = MARGIN_FRACTION


class HiddenRegions:
    """Collects the masks of one video in order, and then draws the region of any frame.

    `frame_size` is the height and width of the written frames, and `roi` the table's setting.
    """

    def __init__(self, frame_size: tuple[int, int], roi: Sequence[float] | None) -> None:
        self._frame_size = frame_size
        scale = GRID_SIDE / max(frame_size)
        self.grid_size: Size = (
            max(round(frame_size[1] * scale), 1),
            max(round(frame_size[0] * scale), 1),
        )
        self._roi = BoxXYXY.from_xywh(*np.multiply(roi or (0, 0, 1, 1), self.grid_size * 2))
        self._row_frames: list[int] = []
        self._row_times_s: list[float] = []
        self._tracks = defaultdict[int, list[_Silhouette]](list)

    def add_row(self, row: MaskRow, time_s: float) -> None:
        """Append the masks of `row` at `time_s`. `row` must contain only the subjects to hide."""
        for subject in row.subjects:
            self._tracks[subject.id].append(self._trace_silhouette(subject, time_s))
        self._row_frames.append(row.frame)
        self._row_times_s.append(time_s)

    def iter_regions(self, times_s: NDArray[np.float64]) -> Iterator[tuple[Pixels, float]]:
        """Yield the region and the largest subject size for each of the ascending `times_s`.

        The region is a uint8 array of the grid's (height, width), which is 255 at hidden pixels.
        The size is 0 if the region is empty.
        """
        pending_tracks = sorted(
            self._tracks.values(), key=lambda track: -self._get_time_limit(track[0], -1)
        )
        active_tracks: list[list[_Silhouette]] = []
        for time_s in times_s.tolist():
            while pending_tracks and self._get_time_limit(pending_tracks[-1][0], -1) <= time_s:
                active_tracks.append(pending_tracks.pop())
            active_tracks = [
                track for track in active_tracks if self._get_time_limit(track[-1], 1) >= time_s
            ]
            region = np.zeros(self.grid_size[::-1], np.uint8)
            sweeps = [
                sweep for track in active_tracks for sweep in self._iter_sweeps(track, time_s)
            ]
            for sweep in sweeps:
                _draw_sweep(region, sweep)
                self._draw_outside_roi(region, sweep.silhouette)
            yield region, max((sweep.silhouette.size for sweep in sweeps), default=0)

    def _draw_outside_roi(self, region: Pixels, silhouette: _Silhouette) -> None:
        """Fill `region` beyond each edge of the ROI that truncates `silhouette`, in place."""
        (left, top), (right, bottom) = silhouette.corners
        if left <= self._roi.left + MIN_MARGIN:
            region[:, : self._roi.left] = 255
        if top <= self._roi.top + MIN_MARGIN:
            region[: self._roi.top] = 255
        if right >= self._roi.right - 1 - MIN_MARGIN:
            region[:, self._roi.right :] = 255
        if bottom >= self._roi.bottom - 1 - MIN_MARGIN:
            region[self._roi.bottom :] = 255

    def _trace_silhouette(self, subject: Subject, time_s: float) -> _Silhouette:
        if (subject.height, subject.width) == self._frame_size:
            mask, origin = crop_mask(subject)
            scale = np.float32(self.grid_size) / np.float32([subject.width, subject.height])
            pixel_contours, _ = cv2.findContours(
                mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=origin
            )
            contours = [
                (contour.astype(np.float32) + 0.5) * scale - 0.5 for contour in pixel_contours
            ]
            contours = [cv2.approxPolyDP(contour, 0.3, True)[:, 0] for contour in contours]
        else:  # A frame of another size is letterboxed, so the entire frame is hidden.
            contours = [np.float32([(0, 0), (0, 1), (1, 1), (1, 0)]) * np.float32(self.grid_size)]
        points = np.vstack(contours)
        return _Silhouette(
            row_index=len(self._row_times_s),
            time_s=time_s,
            contours=contours,
            corners=np.array([points.min(0), points.max(0)]),
            size=max(cv2.contourArea(cv2.convexHull(points)) ** 0.5, 1),
            area=subject.area,
        )

    def _get_time_limit(self, silhouette: _Silhouette, direction: int) -> float:
        """Return the time until which the track end `silhouette` is hidden, in `direction` 1 or -1.

        It is `TIME_PADDING_S` away, or at the adjacent row if that is further.
        """
        index = min(max(silhouette.row_index + direction, 0), len(self._row_times_s) - 1)
        duration_s = max(TIME_PADDING_S, abs(self._row_times_s[index] - silhouette.time_s))
        return silhouette.time_s + direction * (duration_s + 1e-6)

    def _iter_sweeps(self, track: Sequence[_Silhouette], time_s: float) -> Iterator[_Sweep]:
        """Yield the sweeps whose union hides the subject of `track` at `time_s`."""
        index = bisect_left(track, time_s, key=_get_time)
        if index < len(track) and track[index].time_s == time_s:
            yield _Sweep(track[index])
            # Interpolating here too keeps the region constant through the skipped frames after it.
            has_successor = index + 1 < len(track) and _can_interpolate(
                track[index], track[index + 1]
            )
            if has_successor and self._has_skipped_frames_after(track[index]):
                yield from self._interpolate_sweeps(track[index], track[index + 1], time_s)
        elif 0 < index < len(track) and _can_interpolate(track[index - 1], track[index]):
            yield from self._interpolate_sweeps(track[index - 1], track[index], time_s)
        else:
            yield from self._extrapolate_sweeps(track, index - 1, 1, time_s)
            yield from self._extrapolate_sweeps(track, index, -1, time_s)
        start = bisect_left(track, time_s - TIME_PADDING_S, key=_get_time)
        stop = bisect_right(track, time_s + TIME_PADDING_S, key=_get_time)
        if neighbours := track[start:stop]:
            yield from (
                _Sweep(silhouette)
                for silhouette in neighbours
                if 0 < abs(silhouette.time_s - time_s) <= NEIGHBOUR_WINDOW_S
            )
            nearest_silhouette = min(
                neighbours, key=lambda silhouette: abs(silhouette.time_s - time_s)
            )
            larger_silhouettes = [
                silhouette
                for silhouette in neighbours
                if nearest_silhouette.area < MIN_AREA_RATIO * silhouette.area
            ]
            if larger_silhouettes:
                larger_silhouette = min(
                    larger_silhouettes, key=lambda silhouette: abs(silhouette.time_s - time_s)
                )
                yield _Sweep(
                    larger_silhouette, nearest_silhouette.centre - larger_silhouette.centre
                )

    def _interpolate_sweeps(
        self, start: _Silhouette, end: _Silhouette, time_s: float
    ) -> Iterator[_Sweep]:
        """Yield two sweeps that cover the path between `start` and `end` at `time_s`."""
        is_occluded = end.row_index > start.row_index + 1
        margin = (
            OCCLUSION_MARGIN_FRACTION if is_occluded else MARGIN_FRACTION
        ) + self._compute_deviation_margin(time_s)
        if self._has_skipped_frames_after(start):
            movement = float(np.abs(end.corners - start.corners).max())
            margin += min(movement / start.size, MAX_MOTION_MARGIN_FRACTION)
        yield _Sweep(start, end.centre - start.centre, margin)
        yield _Sweep(end, start.centre - end.centre, margin)

    def _extrapolate_sweeps(
        self, track: Sequence[_Silhouette], index: int, direction: int, time_s: float
    ) -> Iterator[_Sweep]:
        """Yield a sweep from `track[index]` to `time_s`, forwards if `direction` is 1.

        Yield nothing if `index` is out of range, or `time_s` is past the track end's time limit.
        """
        if not 0 <= index < len(track):
            return
        end = track[index]
        if direction * (time_s - self._get_time_limit(end, direction)) > 0:
            return
        reference = end
        for candidate_index in range(index - direction, index - 4 * direction, -direction):
            if not (
                0 <= candidate_index < len(track)
                and _can_interpolate(reference, track[candidate_index])
            ):
                break
            reference = track[candidate_index]
        elapsed_s = abs(time_s - end.time_s)
        margin = (
            MARGIN_FRACTION
            + OCCLUSION_MARGIN_FRACTION * elapsed_s / TIME_PADDING_S
            + self._compute_deviation_margin(time_s)
        )
        if reference.time_s == end.time_s:
            yield _Sweep(end, 0, margin + DEFAULT_SPEED * elapsed_s)
        else:
            # The centre of a subject that the frame border truncates moves at half its speed.
            velocity = 2 * (end.centre - reference.centre) / abs(end.time_s - reference.time_s)
            yield _Sweep(end, velocity * elapsed_s, margin)

    def _compute_deviation_margin(self, time_s: float) -> float:
        """Return the extra margin for acceleration at `time_s`, which lies between two rows."""
        index = bisect_right(self._row_times_s, time_s)
        if not 0 < index < len(self._row_times_s):
            return 0
        previous_time_s, next_time_s = self._row_times_s[index - 1 : index + 1]
        return MAX_ACCELERATION / 2 * (time_s - previous_time_s) * (next_time_s - time_s)

    def _has_skipped_frames_after(self, silhouette: _Silhouette) -> bool:
        index = silhouette.row_index
        return self._row_frames[index + 1] > self._row_frames[index] + 1


def _can_interpolate(first: _Silhouette, second: _Silhouette) -> bool:
    """Return True if `first` and `second` are in adjacent rows, or at most `MAX_GAP_S` apart."""
    is_adjacent = abs(second.row_index - first.row_index) == 1
    return is_adjacent or abs(second.time_s - first.time_s) <= MAX_GAP_S


def _draw_sweep(region: Pixels, sweep: _Sweep) -> None:
    """Add `sweep` to `region`, in place, as a morphological closing and dilation."""
    silhouette = sweep.silhouette
    margin = MIN_MARGIN + sweep.margin * silhouette.size
    closing_radius = CLOSING_RADIUS_FRACTION * silhouette.size
    offset = np.clip(np.broadcast_to(sweep.offset, 2), -GRID_SIDE, GRID_SIDE)
    left, top = np.floor(silhouette.corners[0] + np.minimum(offset, 0)).tolist()
    right, bottom = np.ceil(silhouette.corners[1] + np.maximum(offset, 0)).tolist()
    padding = margin + closing_radius + 2
    bounds = BoxXYXY.from_image(region)
    # The canvas extends past the frame, so that the closing is the same at the frame's border.
    canvas_box = (
        BoxXYXY(int(left), int(top), int(right), int(bottom))
        .expand_edges(*[padding] * 4)
        .clamp_edges(bounds.expand_edges(*[closing_radius + 2] * 4))
    )
    background = np.full((canvas_box.height, canvas_box.width), 255, np.uint8)
    step_count = min(math.ceil(np.hypot(*offset) / margin), _MAX_SWEEP_STEPS)
    for fraction in np.linspace(0, 1, step_count + 1):
        shift = fraction * offset - canvas_box[:2]
        for contour in silhouette.contours:
            vertices = np.rint((contour + shift) * 2**_SHIFT_BITS).astype(np.int32)
            cv2.fillPoly(background, [vertices], 0, shift=_SHIFT_BITS)
    dilated_mask = _compute_distances(background) <= margin + closing_radius
    closed_mask = _compute_distances(dilated_mask.view(np.uint8)) > closing_radius
    visible_box = canvas_box.clamp_edges(bounds)
    box_in_canvas = visible_box.shift_edges(-canvas_box.left, -canvas_box.top)
    visible_box.crop_image(region)[box_in_canvas.crop_image(closed_mask)] = 255


def _compute_distances(image: Pixels) -> NDArray:
    """Return the distance of each pixel of the 2-D `image` from the nearest zero pixel."""
    return cv2.distanceTransform(image, cv2.DIST_L2, cv2.DIST_MASK_5)
