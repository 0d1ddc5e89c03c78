"""A fake batch job that runs the real planning and write paths without Ray or a model."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from uvos_stream.errors import InputError
from uvos_stream.job.assembler import ShardAssembler, compute_shard_edges, open_assembler
from uvos_stream.job.indexed_video import IndexedVideo
from uvos_stream.job.input_queue import InputQueue
from uvos_stream.job.joiner import JoinedRows, JoinState
from uvos_stream.job.output import JobOutput
from uvos_stream.job.resume import ResumeDecision
from uvos_stream.job.summary import Outcome, Summary
from uvos_stream.masks.records import JobRecord
from uvos_stream.masks.row import ROW_SCHEMA, MaskRow
from uvos_stream.storage.uri import normalise_uri
from uvos_stream.video.fingerprint import compute_fingerprint
from uvos_stream.video.index import index_video
from uvos_stream.video.inputs import find_inputs
from uvos_stream.video.sampling import select_frames


def claim_output(inputs, table_uri, *, marker=1, overwrite=False, root=None):
    """Claim the table at `table_uri` for `inputs`, and return the `JobOutput` and the sources.

    `marker` represents the job's mask settings, and is written as the `area` of its rows.
    """
    sources = find_inputs(inputs, root=root, output_directory=table_uri)
    output = JobOutput(normalise_uri(table_uri), JobRecord({"marker": marker}), {}, overwrite)
    output.validate_table(source.video for source in sources)
    output.claim_table()
    return output, sources


def index_source(source, blocks=()):
    source = source.pin_size()
    index = index_video(source)
    sampled_frames = select_frames(index)
    return IndexedVideo(
        source, index, sampled_frames, 24, blocks, 0, None, (), compute_fingerprint(source)
    )


def plan_assembler(output, source, shard_frames=8, root=None):
    video = replace(
        index_source(source),
        hints=output.resolve_hints(source.video, output.read_record(source.video)),
    )
    return open_assembler(
        output, video, root, compute_shard_edges(len(video.sampled_frames), shard_frames)
    )


def create_plain_row(assembler, position, marker):
    return MaskRow(
        assembler.record.video,
        position,
        position,
        position / 24,
        2,
        2,
        "4",
        marker,
        None,
        None,
        0,
        position == 0,
        (),
    )


def to_record_batch(rows):
    return pa.RecordBatch.from_pylist([row.to_dict() for row in rows], ROW_SCHEMA)


def commit_rows(
    assembler, start, stop, marker=1, dropped_positions=(), create_row=create_plain_row
):
    """Add rows for positions [`start`, `stop`), and return the number of shards committed.

    The `dropped_positions` get no row, as if their frames did not decode.
    """
    rows = to_record_batch(
        create_row(assembler, position, marker)
        for position in range(start, stop)
        if position not in dropped_positions
    )
    shards = assembler.add_rows(JoinedRows(start, stop, rows, (JoinState(), JoinState())))
    for shard in shards:
        assembler.commit_shard(shard)
    return len(shards)


def run_fake_job(
    inputs,
    table_uri,
    *,
    shard_frames=8,
    marker=1,
    overwrite=False,
    root=None,
    hints=None,
    kill_position=None,
    **row_options,
):
    """Run a job over `inputs`, and return its `Summary`.

    `kill_position` simulates a kill at that position of the first video. `row_options` are passed
    to `commit_rows`.
    """
    output, sources = claim_output(inputs, table_uri, marker=marker, overwrite=overwrite, root=root)
    output.hints = hints or {}
    summary = Summary(output.uri)
    root_uri = root and normalise_uri(root)
    input_queue = InputQueue(output, sources, root_uri, summary)
    while not input_queue.is_exhausted:
        if not (decision := input_queue.pop_decision()):
            continue
        try:
            assembler = plan_assembler(output, decision.source, shard_frames, root_uri)
        except InputError as error:
            assembler = ResumeDecision(decision.source, decision.record, "fail", str(error))
        if not isinstance(assembler, ShardAssembler):
            input_queue.close_without_work(assembler)
            continue
        for start, stop in assembler.find_missing_ranges():
            commit_rows(assembler, start, kill_position or stop, marker, **row_options)
            if kill_position:
                return summary
        record = assembler.close()
        input_queue.report_outcome(Outcome(record.video, record.status, record.cause))
    input_queue.delete_stale_failures(sources.uris)
    input_queue.stop_listing()
    output.finish_job(summary.to_json().encode())
    return summary


def read_markers(table_uri):
    """Return each row's `area` by file name and frame. Assert that no frame is duplicated."""
    markers_by_video = {}
    for row in pq.read_table(table_uri).to_pylist():
        markers = markers_by_video.setdefault(row["video"].rpartition("/")[2], {})
        assert row["frame"] not in markers
        markers[row["frame"]] = row["area"]
    return markers_by_video


def build_markers(frame_count, marker=1):
    return dict.fromkeys(range(frame_count), marker)
