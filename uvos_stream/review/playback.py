"""Playback data of one video: its timeline, and each row with its exact source frame."""

import json
import struct
import threading
from bisect import bisect_right
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uvos_stream.errors import InputError
from uvos_stream.export.selection import query_video
from uvos_stream.export.thumbnails import create_blank_image, render_frame_thumbnail
from uvos_stream.masks.reader import MaskTable
from uvos_stream.masks.records import read_record
from uvos_stream.masks.row import MaskRow
from uvos_stream.masks.source_frames import SourceFrameReader, find_original_source
from uvos_stream.masks.views import HIGH_DOUBT_THRESHOLD
from uvos_stream.structures import Pixels

THUMBNAIL_SIZE = (384, 216)
JPEG_QUALITY = 85
PAGE_ROWS = 512


class Playback:
    """A thread-safe reader of one video's rows and frames. A position is an index into its rows."""

    def __init__(self, table: MaskTable, video: str) -> None:
        self._table = table
        self._video = video
        self._decoder_lock = threading.Lock()
        self._get_page = lru_cache(3)(self._read_page)
        self._frame_reader: SourceFrameReader | None = None

    @cached_property
    def timeline(self) -> dict[str, Any]:
        """Frame numbers and times, and the positions of cuts, high-doubt runs and subject runs."""
        run_query = partial(query_video, self._table, self._video)
        rows = run_query("frame, round(time_s, 4) AS time_s, cut", "masks")
        frames = rows["frame"].to_numpy()
        doubts = run_query("frame, doubt", "frame_doubts")
        subject_masks = run_query("id, frame", "subject_masks")
        subject_ids = subject_masks["id"].to_numpy()
        positions = frames.searchsorted(subject_masks["frame"].to_numpy())
        is_high_doubt = doubts["doubt"].to_numpy() >= HIGH_DOUBT_THRESHOLD
        high_doubt_frames = doubts["frame"].to_numpy()[is_high_doubt]

        def find_subject_runs(subject_id: int) -> list[list[int]]:
            start, stop = subject_ids.searchsorted([subject_id, subject_id + 1])
            return _find_runs(positions[start:stop])

        return {
            "frames": frames.tolist(),
            "times": rows["time_s"].to_pylist(),
            "cuts": [
                position for position in np.flatnonzero(rows["cut"].to_numpy()).tolist() if position
            ],
            "doubts": _find_runs(frames.searchsorted(high_doubt_frames)),
            "subjects": [
                subject | {"runs": find_subject_runs(subject["id"])}
                for subject in run_query("id, label, best_frame", "subjects").to_pylist()
            ],
        }

    def get_row(self, frame: int) -> MaskRow:
        rows = self._get_page(max(0, bisect_right(self.timeline["frames"], frame) - 1) // PAGE_ROWS)
        if frame not in rows:
            raise InputError(f"{self._video} has no row for frame {frame}.")
        return rows[frame]

    def pack_frames(self, start: int, count: int, max_short_side: int) -> bytes:
        """Return `count` rows from position `start` and their frames, as one binary payload.

        The payload is a big-endian uint32 length, a JSON list of rows of that length, and one JPEG
        per row. Each row's `bytes` field is the size of its JPEG, which is scaled to at most
        `max_short_side`.
        """
        row_dicts = []
        jpegs = []
        with self._decoder_lock:
            for row in map(self.get_row, self.timeline["frames"][start : start + count]):
                jpeg = b""
                error_message = None
                try:
                    bgr = cv2.cvtColor(self._decode_frame(row, max_short_side), cv2.COLOR_RGB2BGR)
                    encoder_options = cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY
                    jpeg = cv2.imencode(".jpg", bgr, encoder_options)[1].tobytes()
                except InputError as error:
                    error_message = str(error)
                row_dicts.append(
                    row.to_dict() | {"rle": "", "bytes": len(jpeg), "error": error_message}
                )
                jpegs.append(jpeg)
        header = json.dumps(row_dicts).encode()
        return b"".join([struct.pack(">I", len(header)), header, *jpegs])

    def read_pixels(self, frame: int, max_short_side: int) -> Pixels:
        """Return `frame` as uint8 RGB of shape (height, width, 3), limited to `max_short_side`."""
        with self._decoder_lock:
            return self._decode_frame(self.get_row(frame), max_short_side)

    def _decode_frame(self, row: MaskRow, max_short_side: int) -> Pixels:
        """Return the (height, width, 3) frame of `row`. The caller must hold `_decoder_lock`."""
        if not self._frame_reader:
            self._frame_reader = self._table.open_source_frames(
                self._video, np.array(self.timeline["frames"])
            )
        self._frame_reader.set_max_short_side(max_short_side)
        return self._frame_reader.read_pixels(row)

    def _read_page(self, page_index: int) -> dict[int, MaskRow]:
        frames = self.timeline["frames"]
        start = page_index * PAGE_ROWS
        page = frames[start : start + PAGE_ROWS]
        rows = self._table.rows(self._video, start=page[0], stop=page[-1] + 1) if page else ()
        return {row.frame: row for row in rows}


def create_thumbnail(table: MaskTable, video: str, frame: int | None) -> bytes:
    """Return a JPEG thumbnail of `frame` in `video`.

    `frame` is None until the best frame is known. An early frame with a subject is then used.
    """
    rows = list(islice(table.rows(video, start=frame or 0), 1 if frame is not None else 48))
    if not rows:
        raise InputError(f"{video} has no rows.")
    row = next((candidate for candidate in rows if candidate.area), rows[0])
    try:
        record = read_record(table.uri, video)
        # Without `sample_only`, hashing each copied input would take minutes per page.
        source = find_original_source(video, record, table.root, sample_only=True)
        with SourceFrameReader(source, np.array([row.frame]), THUMBNAIL_SIZE[1]) as reader:
            return render_frame_thumbnail(row, reader.read_pixels(row), THUMBNAIL_SIZE)
    except InputError:  # The player reports this error when the video is opened.
        return render_frame_thumbnail(row, create_blank_image(row, THUMBNAIL_SIZE), THUMBNAIL_SIZE)


def _find_runs(positions: NDArray[np.intp]) -> list[list[int]]:
    """Return `[first, last]` for each run of consecutive values in the sorted 1-D `positions`."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [run[[0, -1]].tolist() for run in runs if len(run)]
