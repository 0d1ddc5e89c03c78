"""Subject ids for format 1, which stores one mask per frame and no ids.

Each shot that has a mask is read as one subject.
"""

from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from uvos_stream.masks.shards import iter_video_row_groups


class ShotIdResolver:
    """A lookup of subject ids in `table_uri`, which number each video's non-empty shots from 1."""

    def __init__(self, table_uri: str) -> None:
        self._table_uri = table_uri
        self._get_shot_starts = lru_cache(maxsize=256)(self._read_shot_starts)

    def resolve_frames(self, video: str, frames: ArrayLike) -> NDArray[np.intp]:
        """Return the subject id in each of `frames` of `video`, with the shape of `frames`.

        Every frame must have a non-empty mask.
        """
        start_frames, last_frame = self._get_shot_starts(video)
        if np.asarray(frames).max() > last_frame:  # Rows were appended after the cached read.
            self._get_shot_starts.cache_clear()
            start_frames, last_frame = self._get_shot_starts(video)
        return start_frames.searchsorted(np.asarray(frames), side="right")

    def resolve_columns(self, videos: pa.ChunkedArray, frames: pa.ChunkedArray) -> pa.Array:
        """Return the subject id of each pair from `videos` and `frames`, as a DuckDB Arrow UDF."""
        import pyarrow.compute as pc  # This import is slow, and format 2 does not need it.

        subject_ids = np.zeros(len(frames), np.int32)
        frame_indices = frames.to_numpy()
        for video in videos.unique():
            is_in_video = pc.equal(videos, video).to_numpy()
            subject_ids[is_in_video] = self.resolve_frames(
                video.as_py(), frame_indices[is_in_video]
            )
        return pa.array(subject_ids)

    def _read_shot_starts(self, video: str) -> tuple[NDArray[np.int64], int]:
        """Return the first frame of each subject of `video`, and the last frame that has a row."""
        rows = pa.concat_tables(
            iter_video_row_groups(self._table_uri, video, columns=["frame", "area", "cut"])
        )
        frames, areas, is_cut = (column.to_numpy() for column in rows.columns)
        _, first_indices = np.unique(np.cumsum(is_cut)[areas > 0], return_index=True)
        return frames[areas > 0][first_indices], frames[-1]
