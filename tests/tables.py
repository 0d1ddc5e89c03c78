"""Builders of mask tables with synthetic masks, in a job's format but without a model."""

from dataclasses import replace

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from uvos_stream.masks import records
from uvos_stream.masks.layout import iter_shards
from uvos_stream.masks.row import BoxXYWH, MaskRow, Subject
from uvos_stream.masks.writer import build_file_metadata, write_rows
from uvos_stream.storage import files
from uvos_stream.structures.rle import encode_rle_patch
from uvos_stream.video.fingerprint import compute_fingerprint
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_inputs
from uvos_stream.video.reader import VideoReader
from uvos_stream.video.sampling import select_frames

METADATA = build_file_metadata("no-model", {})


def create_box_mask(frame, height, width):
    """Return a (height, width) bool mask of a box that moves right as `frame` increases.

    The box does not overlap the frame number at the top of the synthetic clips.
    """
    mask = np.zeros((height, width), bool)
    mask[height // 3 : height * 3 // 4, width // 8 + frame % 8 : width // 2 + frame % 8] = True
    return mask


def create_mask_row(
    video, frame, mask, *, time_s=None, pts=None, presence=None, cut=None, score=0.95
):
    """Return a row for the (H, W) `mask`, which is either bool (one subject) or an id map."""

    def compute_mask_fields(pixels):
        area = int(pixels.sum())
        box = BoxXYWH(*cv2.boundingRect(pixels.astype(np.uint8))) if area else None
        return encode_rle_patch(pixels, 0, 0, *mask.shape), area, box, score if area else None

    ids = [int(subject_id) for subject_id in np.unique(mask) if subject_id]
    return MaskRow(
        video,
        frame,
        frame if pts is None else pts,
        frame / 24 if time_s is None else time_s,
        *mask.shape,
        *compute_mask_fields(mask > 0),
        presence=(0.99 if ids else 0.01) if presence is None else presence,
        cut=frame == 0 if cut is None else cut,
        subjects=tuple(
            Subject(subject_id, *compute_mask_fields(mask == subject_id), None, *mask.shape)
            for subject_id in ids
        ),
    )


def write_job_record(table_uri, **mask_settings):
    """Store a job record with `mask_settings`. Call this before `write_video_masks`."""
    job_record = records.JobRecord(mask_settings)
    files.write_bytes(records.get_job_record_uri(str(table_uri)), records.encode_record(job_record))


def write_video_record(table_uri, record):
    files.create_file(
        records.get_job_record_uri(str(table_uri)), records.encode_record(records.JobRecord({}))
    )
    files.write_bytes(
        records.get_record_uri(str(table_uri), record.video), records.encode_record(record)
    )


def write_failure_record(table_uri, video, cause):
    write_video_record(table_uri, records.VideoRecord(video, video, None, "failed", cause))


def create_two_subject_mask(frame, height, width):
    """Return a (height, width) uint8 id map with up to two subjects.

    Subject 1 is a moving box in every frame. Subject 2 has two components and a hole, and is
    present in frames 4 to 7.
    """
    id_map = create_box_mask(frame, height, width).astype(np.uint8)
    if 4 <= frame % 100 < 8:
        id_map[20:40, -30:-10] = id_map[50:60, -12:] = 2
        id_map[25:30, -25:-20] = 0
    return id_map


def write_video_masks(
    table_uri,
    location,
    create_mask=create_box_mask,
    *,
    root=None,
    fps=None,
    presence=None,
    shard_frames=10,
    labels=None,
    hints=(),
):
    """Write rows for the video at `location` to the table at `table_uri`, and return them.

    Each frame's mask is `create_mask(frame, height, width)`.
    """
    [source] = find_inputs([location], root=root, is_video=lambda video: True)
    index = index_video(source)
    with VideoReader(source, index, select_frames(index, fps=fps)) as reader:
        frame_infos = [frame.info for frame in reader.iter_frames()]
    rows = [
        create_mask_row(
            source.video,
            info.frame,
            create_mask(info.frame, info.height, info.width),
            time_s=info.time_s,
            pts=info.pts,
            presence=presence,
            cut=info.cut,
        )
        for info in frame_infos
    ]
    rows = [
        replace(
            row,
            subjects=tuple(
                replace(subject, label=(labels or {}).get(subject.id)) for subject in row.subjects
            ),
        )
        for row in rows
    ]
    starts = range(0, len(rows), shard_frames)
    for start in starts:
        write_rows(str(table_uri), rows[start : start + shard_frames], METADATA)
    first_frames = tuple(rows[start].frame for start in starts)
    job_record = records.read_job_record(str(table_uri)) or records.JobRecord({})
    plan = records.ShardPlan(
        job_record.settings_hash,
        compute_fingerprint(source),
        (*starts, len(rows)),
        first_frames,
        float(index.times_s[-1]),
        hints=tuple(hints),
    )
    write_video_record(
        table_uri,
        records.VideoRecord(source.video, source.uri, root and str(root), "done", plan=plan),
    )
    return rows


def read_shards(table_uri):
    """Return all rows of the table at `table_uri`, on disk or in a bucket, as an Arrow table."""
    contents = (files.read_bytes(entry.uri) for _, _, entry in iter_shards(table_uri))
    return pa.concat_tables(pq.read_table(pa.py_buffer(content)) for content in contents)


def upload_table(source_directory, table_uri):
    """Copy the table in `source_directory` to `table_uri`, a directory or a bucket."""
    for path in source_directory.rglob("*.*"):
        files.write_bytes(
            f"{table_uri}/{path.relative_to(source_directory).as_posix()}", path.read_bytes()
        )
