"""Runs the examples in the package's docstrings.

The working directory holds `clip.mp4`, the sample clip, and `masks/`, its table at 1 frame/s. The
global `server_url` is the address of a live server.
"""

import doctest
import importlib
import shutil
from pathlib import Path

import pytest

import uvos_stream
from tests.live.helpers import run_server

PACKAGE_DIRECTORY = Path(uvos_stream.__file__).parent


def find_modules_with_examples():
    paths = PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True)
    return sorted(
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).parts)
        .removesuffix(".py")
        .removesuffix(".__init__")
        for path in paths
        if ">>> " in path.read_text()
    )


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    shutil.copy(PACKAGE_DIRECTORY / "sample" / "cockatoo.mp4", directory / "clip.mp4")
    summary = uvos_stream.segment(str(directory / "clip.mp4"), str(directory / "masks"), fps=1)
    assert summary.exit_code == 0
    return directory


@pytest.fixture(scope="module")
def server_url():
    with run_server() as endpoint:
        yield endpoint.url


@pytest.mark.parametrize("module_name", find_modules_with_examples())
def test_docstring_examples_pass(module_name, example_directory, server_url, monkeypatch):
    monkeypatch.chdir(example_directory)
    result = doctest.testmod(
        importlib.import_module(module_name),
        extraglobs={"server_url": server_url},
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
    )
    assert result.attempted > 0
    assert (result.failed, result.skipped) == (0, 0)
