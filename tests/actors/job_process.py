"""Helpers that run `uvos segment` in a subprocess and inspect its output."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.tables import read_shards
from uvos_stream.masks.layout import iter_shards
from uvos_stream.masks.row import MaskRow

TIMEOUT_S = 240
SMALL_VIEW_OVERRIDES = {"looks.close_patches": 100, "looks.wide_patches": 100}
# Logical GPUs would fail the job's initial GPU check. The model still runs on the CPU.
SKIP_GPU_CHECK_CODE = """import uvos_stream.actors.placement as placement
placement._inspect_nodes = lambda node_ids, paths, should_check_gpu: [
    placement.NodeReport("", None, None) for _ in node_ids
]"""


def build_timeout_setup_code(timeout_s):
    """Return `setup_code` that makes a job wait only `timeout_s` for a missing resource."""
    return (
        f"import uvos_stream.actors.capacity as capacity; capacity.RESOURCE_TIMEOUT_S = {timeout_s}"
    )


class JobProcess:
    """A `uvos segment` process that first runs `setup_code`. Leaving the context kills it.

    Extra keyword arguments are settings, with `__` in place of each dot.
    """

    def __init__(
        self,
        *arguments,
        out,
        command_prefix=(),
        env=None,
        cwd=None,
        stdout=None,
        setup_code="",
        view_overrides=SMALL_VIEW_OVERRIDES,
        **settings,
    ):
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        set_options = [f"--set={key}={value}" for key, value in (settings | view_overrides).items()]
        script = f"{setup_code}\nfrom uvos_stream.cli.main import main; main()"
        command = [sys.executable, "-c", script, "segment", "--out", out, *arguments, *set_options]
        self.output_uri = str(out)
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command_prefix, *map(str, command)],
            stdout=stdout or self._log_file,
            stderr=self._log_file,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log_file.close()

    def read_log(self):
        return os.pread(self._log_file.fileno(), 1 << 20, 0).decode()

    def get_shard_versions(self):
        """Return the version of each committed shard, by URI."""
        return {entry.uri: entry.version for _, _, entry in iter_shards(self.output_uri)}

    def wait_until(self, condition):
        """Return the first truthy result of `condition`. Fail if the job exits or times out."""
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            assert self.process.poll() is None, self.read_log()
            assert time.monotonic() < deadline, self.read_log()
            time.sleep(0.02)
        return result

    def wait_for_shards(self, shard_count):
        self.wait_until(lambda: len(self.get_shard_versions()) >= shard_count)
        return self.get_shard_versions()

    def wait_for_exit(self, *expected_codes):
        """Assert that the job exits with one of `expected_codes`, and return its log."""
        assert self.process.wait(TIMEOUT_S) in expected_codes, self.read_log()
        assert "Traceback" not in self.read_log(), self.read_log()
        return self.read_log()


def run_job(*arguments, expected_code=0, **options):
    with JobProcess(*arguments, **options) as job:
        return job.wait_for_exit(expected_code)


def find_descendants(pid, title=""):
    """Return the descendants of `pid` whose command line contains `title`, ignoring case."""
    processes = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if title.lower() in " ".join(process.cmdline()).lower():
                processes.append(process)
    return processes


def read_rows_by_video(table_uri):
    """Return the rows of each video in frame order, by the video's file name."""
    rows_by_video = {}
    for row in read_shards(str(table_uri)).sort_by("frame").to_pylist():
        rows_by_video.setdefault(Path(row["video"]).name, []).append(MaskRow.from_dict(row))
    return rows_by_video


def assert_rows_match(actual_rows, expected_rows):
    """Assert that the rows have the same frames, cuts and ids, and a mask IoU of at least 0.98."""
    assert [(row.frame, row.cut) for row in actual_rows] == [
        (row.frame, row.cut) for row in expected_rows
    ]
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        actual_ids = [subject.id for subject in actual.subjects]
        assert actual_ids == [subject.id for subject in expected.subjects], actual.frame
        actual_mask = actual.mask()
        expected_mask = expected.mask()
        union_area = np.sum(actual_mask | expected_mask)
        assert np.sum(actual_mask & expected_mask) >= 0.98 * union_area, actual.frame
