"""Tests of the options of `uvos serve` and `uvos stream`, without a server."""

import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from uvos_stream.cli.serve import RAY_WARNING_VARIABLES, serve_streams


@pytest.mark.parametrize("arguments", [["serve"], ["stream", "0"]])
def test_missing_extra_error_includes_install_command(arguments):
    program = "import sys; sys.modules['websockets'] = None; import uvos_stream.__main__"
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert result.returncode == 2
    assert b'pip install ".[serve]"' in result.stderr


@pytest.mark.parametrize(
    ("options", "is_required", "is_printed"),
    [("", False, False), ("--host 0.0.0.0", True, True), ("--token secret", True, False)],
)
def test_token_is_generated_only_for_non_loopback_host(
    monkeypatch, options, is_required, is_printed
):
    run_server = Mock(return_value=nullcontext())  # Tests must not listen off loopback.
    monkeypatch.setattr("uvos_stream.actors.live.server.run_server", run_server)
    monkeypatch.setattr(
        "uvos_stream.cli.serve.time", Mock(sleep=Mock(side_effect=KeyboardInterrupt))
    )
    result = CliRunner().invoke(
        serve_streams, options, env=dict.fromkeys(["UVOS_TOKEN", *RAY_WARNING_VARIABLES])
    )
    token = run_server.call_args.args[3]
    assert token.is_always_required == is_required
    assert (token.value in result.stderr) == is_printed
