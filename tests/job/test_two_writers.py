"""Tests of two concurrent writers, under any interleaving of storage operations and kills.

Old rows are removed only after their replacement is completely staged, and no video is `done` with
missing or mixed rows.
"""

import random
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.job.fake_job import (
    claim_output,
    commit_rows,
    create_plain_row,
    index_source,
    run_fake_job,
)
from tests.job.interleaving import Scheduler
from uvos_stream.errors import UsageError
from uvos_stream.hints import Hint
from uvos_stream.job.assembler import ShardAssembler, open_assembler
from uvos_stream.job.lease import LeaseHeldError
from uvos_stream.job.output import JobOutput, ReplacedError
from uvos_stream.job.replacement import finish_replacement
from uvos_stream.masks.records import read_job_record, read_record
from uvos_stream.masks.row import BoxXYWH, Subject
from uvos_stream.review.backup import (
    UndoError,
    create_backup,
    delete_obsolete_backups,
    restore_backup,
)
from uvos_stream.video.inputs import find_source

VIDEO = "a.mp4"


@pytest.fixture(scope="module")
def input_roots(tmp_path_factory):
    """Two directories, each with a different input named `VIDEO`."""
    directories = [tmp_path_factory.mktemp("inputs") for _ in range(2)]
    for directory, frame_count in zip(directories, (12, 7), strict=True):
        write_video(directory / VIDEO, iter_numbered_frames(frame_count))
    return directories


def create_hints(x):
    return (Hint(id=1, frame=0, points=((x, 5),)),)


def compute_marker(plan):
    """Return a number that identifies the settings, the input and the hints of `plan`."""
    return zlib.crc32(repr((plan.settings_hash, plan.fingerprint.digest, plan.hints)).encode())


def create_row(assembler, frame, _):
    """Return a row whose `area` is the marker of the assembler's plan.

    The subject's mask is empty, so ids never match between plans and their shards may not mix.
    """
    marker = compute_marker(assembler.plan)
    subject = Subject(1, "4", 0, BoxXYWH(0, 0, 1, 2), 1, None, 2, 2)
    return replace(create_plain_row(assembler, frame, marker), subjects=(subject,))


@cache
def parse_rows(data):
    shard = pq.ParquetFile(pa.BufferReader(data)).read(["frame", "area"], use_threads=False)
    return list(zip(*shard.to_pydict().values(), strict=True))


class TableChecker:
    def __init__(self, output_directory):
        self._output_directory = output_directory
        self._was_complete = False

    def check_invariants(self):
        record = read_record(str(self._output_directory), VIDEO)
        rows = self._read_rows("v-*/*.parquet")
        if not (record and record.plan):
            assert not rows
            return
        expected = {
            (frame, compute_marker(record.plan)) for frame in range(record.plan.frame_count)
        }
        assert len(rows) == len({frame for frame, _ in rows})
        assert len({marker for _, marker in rows}) <= 1
        if record.replacing:
            assert record.status == "unfinished"
            assert expected <= {*rows, *self._read_rows("_uvos/staged/*/*.staged")}
        elif record.status == "done" or self._was_complete:
            assert set(rows) == expected
        else:
            assert set(rows) <= expected
        self._was_complete |= set(rows) == expected

    def _read_rows(self, pattern):
        return [
            row
            for path in self._output_directory.glob(pattern)
            for row in parse_rows(path.read_bytes())
        ]


@dataclass(frozen=True)
class JobWriter:
    input_index: int = 0
    marker: int = 1
    hint_x: int | None = None
    shard_frames: int = 5
    overwrite: bool = True

    def write_table(self, input_roots, output_directory, **options):
        root = input_roots[self.input_index]
        hints = {VIDEO: create_hints(self.hint_x)} if self.hint_x else {}
        options |= {
            "marker": self.marker,
            "shard_frames": self.shard_frames,
            "overwrite": self.overwrite,
        }
        with suppress(ReplacedError, UsageError):
            return run_fake_job(
                [root / VIDEO],
                output_directory,
                root=root,
                hints=hints,
                create_row=create_row,
                **options,
            )


@dataclass(frozen=True)
class CorrectionWriter:
    """A writer that performs the storage operations of Apply in `uvos view`.

    If `hint_x` is None, it performs those of Undo.
    """

    hint_x: int | None = None

    def write_table(self, input_roots, output_directory):
        output = JobOutput(
            str(output_directory),
            read_job_record(str(output_directory)),
            {},
            overwrite=True,
            preempt=False,
        )
        try:
            record = finish_replacement(output, VIDEO)
            if not self.hint_x:
                restore_backup(output, VIDEO, record)
                return
            output.hints = {VIDEO: create_hints(self.hint_x)}
            video = index_source(replace(find_source(record.uri), video=VIDEO))
            video = replace(video, hints=output.hints[VIDEO])
            assembler = open_assembler(
                output, video, record.root, (0, 4, len(video.sampled_frames))
            )
            if isinstance(assembler, ShardAssembler):
                for start, stop in assembler.find_missing_ranges():
                    commit_rows(assembler, start, stop, create_row=create_row)
                create_backup(assembler.transaction)
                assembler.close()
                delete_obsolete_backups(output, VIDEO)
        except ReplacedError, LeaseHeldError, UndoError:
            return


def run_writers(input_roots, output_directory, writers, choose_action, checker):
    calls = [partial(writer.write_table, input_roots, output_directory) for writer in writers]
    summaries = Scheduler(choose_action, checker.check_invariants).run_writers(calls)
    shutil.rmtree(output_directory / "_uvos/leases", ignore_errors=True)  # Simulate lease expiry.
    return summaries


def check_recovery(input_roots, output_directory, checker):
    (summary,) = run_writers(
        input_roots, output_directory, [JobWriter(hint_x=9)], lambda *_: "run", checker
    )
    assert summary.exit_code == 0
    assert read_record(str(output_directory), VIDEO).status == "done"
    assert not [
        *output_directory.glob("_uvos/staged/*/*"),
        *output_directory.glob("_uvos/pending/*"),
    ]


@pytest.mark.parametrize("seed", range(8))
def test_random_interleavings_and_kills_preserve_table_invariants(input_roots, tmp_path, seed):
    rng = random.Random(seed)

    def choose_writer(can_correct):
        if can_correct and rng.random() < 0.3:
            return CorrectionWriter(rng.choice([None, 3, 4]))
        options = [0, 0, 1], [1, 1, 2], [None, 1, 2], [3, 5, 20], [True, True, True, False]
        return JobWriter(*map(rng.choice, options))

    def choose_action(switch_rate, kill_rate, _, is_mutation):
        weight = 1 if is_mutation else 0.2
        weights = 1, weight * switch_rate, weight * kill_rate
        return rng.choices(["run", "switch", "kill"], weights)[0]

    for output_directory in (tmp_path / "first", tmp_path / "second"):
        checker = TableChecker(output_directory)
        for _ in range(4):
            record = read_record(str(output_directory), VIDEO)
            first_writer = choose_writer(record and record.status == "done")
            second_writer = choose_writer(record and record.status == "done")
            if isinstance(first_writer, JobWriter) and rng.random() < 0.3:
                second_writer = replace(first_writer, shard_frames=4)
            rates = rng.choice([0.1, 0.3, 2]), rng.choice([0, 0.03, 0.1])
            run_writers(
                input_roots,
                output_directory,
                [first_writer, second_writer],
                partial(choose_action, *rates),
                checker,
            )
        check_recovery(input_roots, output_directory, checker)


@pytest.mark.parametrize(
    ("has_rows", "first_writer", "second_writer"),
    [
        (False, JobWriter(), JobWriter(marker=2, shard_frames=4)),
        (True, JobWriter(hint_x=1), JobWriter(hint_x=2)),
        (True, JobWriter(input_index=1), JobWriter(marker=2)),
        (True, JobWriter(hint_x=1), JobWriter(hint_x=1, shard_frames=3)),
    ],
    ids=["first rows", "different hints", "shorter input", "same hints"],
)
def test_suspending_job_before_any_write_preserves_table_invariants(
    input_roots, tmp_path, has_rows, first_writer, second_writer
):
    def choose_action(mutation_indices, suspend_index, writer_index, is_mutation):
        is_due = writer_index == 0 and is_mutation and next(mutation_indices) == suspend_index
        return "switch" if is_due else "run"

    (template_directory := tmp_path / "template").mkdir()
    if has_rows:
        JobWriter().write_table(input_roots, template_directory)
    for suspend_index in count():
        output_directory = shutil.copytree(template_directory, tmp_path / str(suspend_index))
        mutation_indices = count()
        schedule = partial(choose_action, mutation_indices, suspend_index)
        summaries = run_writers(
            input_roots,
            output_directory,
            [first_writer, second_writer],
            schedule,
            TableChecker(output_directory),
        )
        assert summaries[1].exit_code == 0
        assert read_record(str(output_directory), VIDEO).status == "done"
        if replace(second_writer, shard_frames=first_writer.shard_frames) == first_writer:
            assert summaries[0].exit_code == 0
        if next(mutation_indices) <= suspend_index:
            break
    assert suspend_index > 10


def test_superseded_redo_raises_and_keeps_old_rows(input_roots, tmp_path):
    JobWriter().write_table(input_roots, tmp_path)
    old_rows = pq.read_table(tmp_path)

    def open_redo(hint_x):
        output, (source,) = claim_output(
            [input_roots[0] / VIDEO], tmp_path, overwrite=True, root=input_roots[0]
        )
        output.hints = {VIDEO: create_hints(hint_x)}
        video = replace(index_source(source), hints=output.hints[VIDEO])
        return open_assembler(output, video, str(input_roots[0]), (0, 12))

    commit_rows(earlier_assembler := open_redo(1), 0, 12)
    open_redo(2)
    with pytest.raises(ReplacedError):
        earlier_assembler.close()
    assert pq.read_table(tmp_path).equals(old_rows)
    assert read_record(str(tmp_path), VIDEO).status == "done"
