"""Tests of the report and the exit code of `uvos doctor`."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.servers import find_free_port


def run_doctor(*arguments, **variables):
    command = [sys.executable, "-m", "uvos_stream", "doctor", *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout


def test_doctor_passes_with_empty_caches_and_writes_nothing(tmp_path, bucket):
    cache_variables = {
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    exit_code, report = run_doctor("--bucket", bucket, "--set", "device=cpu", **cache_variables)
    assert exit_code == 0
    for fragment in (
        "FFmpeg",
        "int8",
        "first run downloads",
        "compiles them",
        f"{bucket} is reachable",
    ):
        assert fragment in report
    assert not list(tmp_path.iterdir())


def test_doctor_reports_each_failed_check_and_continues(tmp_path, bucket):
    (tmp_path / "file").touch()
    arguments = "--address", f"127.0.0.1:{find_free_port()}", "--bucket", bucket
    exit_code, report = run_doctor(
        *arguments, AWS_SECRET_ACCESS_KEY="hunter2", XDG_CACHE_HOME=str(tmp_path / "file")
    )
    failed_checks = [line.split()[1] for line in report.splitlines() if line.startswith("FAIL")]
    assert (exit_code, failed_checks) == (1, ["CPU", "cluster", "bucket"])
    assert "hunter2" not in report


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="requires a machine with no GPU")
def test_doctor_fails_when_gpu_driver_cannot_run_kernel(tmp_path):
    (tmp_path / "nvidia-smi").touch(0o755)
    exit_code, report = run_doctor(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert exit_code == 1
    assert re.search(r"FAIL  device +torch cannot run a kernel on cuda: \w", report)
