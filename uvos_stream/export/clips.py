"""The `clips` format: the unmodified source video over each subject's time range, plus a margin."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from uvos_stream.export.planes import ColourSpace
from uvos_stream.export.selection import Selection
from uvos_stream.export.video_writer import H264, iter_display_frames, write_video

MARGIN_S = 1.0


def iter_subject_selections(selection: Selection) -> Iterator[Selection]:
    """Yield a selection for each subject in `selection`, in ascending order of id.

    Its `frames` are the subject's first and last selected frame, and its `name` ends in the id.
    """
    frame_bounds: dict[int, list[int]] = {}
    for row in selection.iter_rows():
        for subject_id in row.subject_ids:
            frame_bounds.setdefault(subject_id, [row.frame, row.frame])[1] = row.frame
    for subject_id, bounds in sorted(frame_bounds.items()):
        yield replace(selection, name=f"{selection.name}-{subject_id}", frames=np.unique(bounds))


def write_clip(selection: Selection, output_path: Path) -> None:
    """Write the time range of `selection`, padded by `MARGIN_S`, to `output_path`.

    The clip includes the frames that `--fps` skipped.
    """
    with selection.table.open_source_frames(selection.video) as source:
        times_s = source.index.times_s
        start_s, end_s = times_s[selection.frames[[0, -1]]] + (-MARGIN_S, MARGIN_S)
        frame_indices = np.flatnonzero((times_s >= start_s) & (times_s <= end_s))
        colour_space = ColourSpace(source.read_layers_at(int(frame_indices[0]))[0])
        size = H264.get_frame_size(selection)
        frames = iter_display_frames(source, colour_space, frame_indices, size, selection.on_frame)
        write_video(output_path, H264, source, colour_space, frame_indices, size, frames)
