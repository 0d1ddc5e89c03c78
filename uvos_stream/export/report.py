"""The `report` format: one HTML file that lists a table's videos in descending order of doubt."""

import base64
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.errors import UvosError
from uvos_stream.export.destination import write_atomically
from uvos_stream.export.overlay import get_subject_colour
from uvos_stream.export.thumbnails import (
    create_blank_image,
    render_frame_thumbnail,
    render_subject_thumbnail,
)
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.row import MaskRow
from uvos_stream.web.files import THEME_PATH

THUMBNAIL_COUNT = 4
"""The number of frame thumbnails per video."""
MAX_SUBJECT_THUMBNAILS = 12
"""The maximum number of subjects per video that have a thumbnail."""
MAX_LISTED_SUBJECTS = 200
"""The maximum number of subjects per video that are listed."""
_THUMBNAIL_SIZE = (192, 108)  # width, height
_CHART_WIDTH, _CHART_HEIGHT = 200, 100  # in SVG user units


@dataclass
class SubjectEntry:
    """One subject's entry in a `VideoCard`."""

    id: int
    start_s: float
    end_s: float = 0
    label: str | None = None
    best_frame: int = 0
    best_quality: float = -1
    """The subject's `score * sqrt(area)` in `best_frame`, which maximises it."""
    thumbnail: str | None = None
    """A base64-encoded JPEG."""


@dataclass
class VideoCard:
    """The template data for one video."""

    summary: dict[str, Any]
    """The video's row of the view `videos`."""
    subjects: list[SubjectEntry] = field(default_factory=list)
    presence_svg_path: str = ""
    area_svg_path: str = ""
    cuts_svg_path: str = ""
    max_area_fraction: float = 0
    tick_times_s: list[float] = field(default_factory=list)
    """The evenly spaced labels of the chart's time axis."""
    thumbnails: list[tuple[MaskRow, str]] = field(default_factory=list)
    """Pairs of a row and its base64-encoded JPEG."""
    source_error: str | None = None
    """The error from reading the source. If it is set, the thumbnails show masks on black."""


def build_card(
    table: MaskTable, summary: dict[str, Any], subject_ids: Container[int] | None
) -> VideoCard:
    """Return the card of the video whose row in the view `videos` is `summary`.

    It includes only the subjects in `subject_ids`, or all subjects if `subject_ids` is None.
    """
    video = summary["video"]
    card = VideoCard(summary)
    entries = dict[int, SubjectEntry]()

    def iter_rows(**frame_range: int) -> Iterator[MaskRow]:
        return (
            row if subject_ids is None else row.select_subjects(subject_ids)
            for row in table.rows(video, **frame_range)
        )

    def measure_row(row: MaskRow) -> tuple[float, ...]:
        """Update `entries` from `row`, and return the values that the chart needs."""
        for subject in row.subjects:
            entry = entries.setdefault(subject.id, SubjectEntry(subject.id, row.time_s))
            entry.end_s = row.time_s
            entry.label = subject.label
            if (quality := subject.score * subject.area**0.5) > entry.best_quality:
                entry.best_quality = quality
                entry.best_frame = row.frame
        return row.frame, row.time_s, row.presence, row.area / row.height / row.width, row.cut

    frames, times_s, presence, area_fractions, is_cut = np.fromiter(
        map(measure_row, iter_rows()), (np.float64, 5)
    ).T
    x_values = np.rint((times_s - times_s[0]) / (np.ptp(times_s) or 1) * _CHART_WIDTH).astype(int)
    card.tick_times_s = np.linspace(times_s[0], times_s[-1], 5).tolist()
    card.max_area_fraction = area_fractions.max()
    card.presence_svg_path = _format_svg_path(x_values, presence)
    card.area_svg_path = _format_svg_path(x_values, area_fractions / (area_fractions.max() or 1))
    card.cuts_svg_path = "".join(
        f"M{x} 0V{_CHART_HEIGHT}" for x in np.unique(x_values[1:][is_cut[1:] > 0])
    )
    card.subjects = sorted(entries.values(), key=lambda entry: (entry.start_s, entry.id))

    best_frame = summary["best_frame"] if subject_ids is None else None
    thumbnail_frames = _select_thumbnail_frames(
        frames[area_fractions > 0] if area_fractions.any() else frames, best_frame
    ).tolist()
    thumbnail_entries = card.subjects[:MAX_SUBJECT_THUMBNAILS]
    required_frames = np.unique(
        [*thumbnail_frames, *(entry.best_frame for entry in thumbnail_entries)]
    )
    rows = {
        frame: next(iter_rows(start=frame, stop=frame + 1)) for frame in required_frames.tolist()
    }
    images = {frame: create_blank_image(row, _THUMBNAIL_SIZE) for frame, row in rows.items()}
    if summary["status"] != "live":
        try:
            with table.open_source_frames(
                video, required_frames, max_short_side=3 * _THUMBNAIL_SIZE[1]
            ) as source:
                images = {frame: source.read_pixels(row) for frame, row in rows.items()}
        except UvosError as error:
            card.source_error = str(error)
    card.thumbnails = [
        (
            rows[frame],
            _encode_base64(render_frame_thumbnail(rows[frame], images[frame], _THUMBNAIL_SIZE)),
        )
        for frame in thumbnail_frames
    ]
    for entry in thumbnail_entries:
        frame = entry.best_frame
        entry.thumbnail = _encode_base64(
            render_subject_thumbnail(rows[frame], entry.id, images[frame])
        )
    return card


def _encode_base64(jpeg: bytes) -> str:
    return base64.b64encode(jpeg).decode()


def write_report(
    table: MaskTable, summaries: list[dict], cards: list[VideoCard], output_path: Path
) -> None:
    """Render `cards`, and the totals and failures of `summaries`, to `output_path` as HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_time": _format_time,
        "to_hex_colour": lambda subject_id: "#" + bytes(get_subject_colour(subject_id)).hex(),
    }
    page = environment.get_template("report.html").stream(
        table_name=table.uri.rpartition("/")[2],
        videos=summaries,
        failures=[video for video in summaries if video["status"] not in ("done", "live")],
        cards=sorted(cards, key=lambda card: -card.summary["doubt"]),
        theme=THEME_PATH.read_text("utf-8"),
        max_listed_subjects=MAX_LISTED_SUBJECTS,
        chart_width=_CHART_WIDTH,
        chart_height=_CHART_HEIGHT,
    )
    with write_atomically(output_path) as temporary_path:
        page.dump(str(temporary_path), "utf-8")


def _select_thumbnail_frames(frames: NDArray, best_frame: int | None) -> NDArray[np.int64]:
    """Return up to `THUMBNAIL_COUNT` evenly spaced `frames`. `best_frame` replaces the nearest."""
    selected_frames = frames[
        ((np.arange(THUMBNAIL_COUNT) + 0.5) * len(frames) / THUMBNAIL_COUNT).astype(int)
    ]
    if best_frame is not None:
        selected_frames[np.abs(selected_frames - best_frame).argmin()] = best_frame
    return np.unique(selected_frames).astype(np.int64)


def _format_svg_path(x_values: NDArray, values: NDArray) -> str:
    """Return an SVG path that plots the (N,) `values`, from 0 to 1, at the ascending `x_values`.

    At each x the path spans the minimum and maximum value, so a single outlier remains visible.
    """
    unique_x_values, first_indices = np.unique(x_values, return_index=True)
    y_values = np.rint((1 - values) * _CHART_HEIGHT).astype(int)
    bottoms = np.maximum.reduceat(y_values, first_indices)
    tops = np.minimum.reduceat(y_values, first_indices)
    points = (
        f"{x} {bottom}" if bottom == top else f"{x} {bottom} {x} {top}"
        for x, bottom, top in zip(unique_x_values, bottoms, tops, strict=True)
    )
    return "M" + " ".join(points) + (f"H{_CHART_WIDTH}" if len(unique_x_values) == 1 else "")


def _format_time(time_s: float) -> str:
    """Return `time_s` as M:SS.S, or as H:MM:SS from one hour on."""
    minutes, tenths = divmod(round(time_s * 10), 600)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{tenths // 10:02}" if hours else f"{minutes}:{tenths / 10:04.1f}"
