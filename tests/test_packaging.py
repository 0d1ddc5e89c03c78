"""Tests that the wheel built from the sdist is complete, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ["uvos_stream", "actors", "train", "configs"]
TOP_LEVEL_FILES = ["pyproject.toml", "README.md", "LICENSE", "NOTICE"]


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # Build from a copy: the checkout's egg-info lists files, and would hide a missing include rule.
    build_directory = tmp_path_factory.mktemp("source")
    for name in SOURCE_DIRECTORIES:
        ignore_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(
            REPOSITORY_ROOT / name, build_directory / name, symlinks=True, ignore=ignore_caches
        )
    for name in TOP_LEVEL_FILES:
        shutil.copy(REPOSITORY_ROOT / name, build_directory)
    # This builds an sdist, and then a wheel from the sdist.
    run_command(sys.executable, "-m", "build", "--no-isolation", cwd=build_directory)
    return next((build_directory / "dist").glob("*.whl"))


def test_wheel_contains_all_files_in_single_top_level_package(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    packaged_files = {name for name in names if ".dist-info/" not in name}
    checkout_files = {
        Path(directory, file).relative_to(REPOSITORY_ROOT).as_posix()
        for directory, _, files in os.walk(REPOSITORY_ROOT / "uvos_stream", followlinks=True)
        for file in files
        if "__pycache__" not in directory and not file.startswith(".")
    }
    assert packaged_files == checkout_files
    assert {
        "uvos_stream/weights/rgbl.safetensors",
        "uvos_stream/sample/cockatoo.mp4",
    } < packaged_files
    assert {"LICENSE", "NOTICE"} < {name.rpartition("/")[2] for name in names - packaged_files}


def test_installed_wheel_segments_sample_clip(wheel, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    run_command(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # Reuse this environment's dependencies. Python does not process the .pth files in a directory
    # that a .pth file adds, so the editable install of the checkout stays off the path.
    site_packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}}
    module_path = run_command(
        python, "-c", "import uvos_stream; print(uvos_stream.__file__)", **options
    )
    assert Path(module_path).is_relative_to(site_packages)

    sample_path = site_packages / "uvos_stream/sample/cockatoo.mp4"
    run_command(
        python.with_name("uvos"),
        "segment",
        sample_path,
        "--end",
        "0.5",
        "--out",
        "masks",
        **options,
    )
    table = pq.read_table(tmp_path / "masks")
    assert table["frame"].to_pylist() == list(range(10))
    assert min(table["area"].to_pylist()) > 0
