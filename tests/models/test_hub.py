"""Tests that the encoder is loaded from its pinned revision, not from the hub's main branch."""

import os
import subprocess
import sys

import pytest

from tests.servers import serve_http
from uvos_stream.models.hub import DINOV2, WEIGHTS_FILENAME, fetch_encoder_weights

ENCODER = DINOV2["dinov2-s"]


def fetch_weights_in_subprocess(cache_directory, **environment):
    """Fetch the encoder's weights with the hub cache in `cache_directory`, and return the path."""
    program = (
        "from uvos_stream.models.hub import *; print(fetch_encoder_weights('dinov2-s').resolve())"
    )
    environment = (
        os.environ
        | {"HF_HOME": str(cache_directory), "HF_HUB_CACHE": str(cache_directory)}
        | environment
    )
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize("timeout", ["10", "1500000000"])
def test_download_requests_pinned_revision(timeout, tmp_path):
    request_paths = []
    with serve_http(lambda request: request_paths.append(request.path) or (404, "")) as url:
        fetch_weights_in_subprocess(
            tmp_path, HF_ENDPOINT=url, HF_HUB_OFFLINE="0", HF_HUB_ETAG_TIMEOUT=timeout
        )
    assert f"/{ENCODER.repository}/resolve/{ENCODER.revision}/{WEIGHTS_FILENAME}" in request_paths


def test_cache_lookup_ignores_newer_main_revision(tmp_path):
    weights_path = fetch_encoder_weights("dinov2-s").resolve()
    newer_revision = "f" * 40
    repository_cache = tmp_path / f"models--{ENCODER.repository.replace('/', '--')}"
    for directory in ("refs", f"snapshots/{newer_revision}", f"snapshots/{ENCODER.revision}"):
        (repository_cache / directory).mkdir(parents=True)
    (repository_cache / "refs/main").write_text(newer_revision)
    (repository_cache / "snapshots" / newer_revision / WEIGHTS_FILENAME).write_text("other weights")
    (repository_cache / "snapshots" / ENCODER.revision / WEIGHTS_FILENAME).symlink_to(weights_path)
    assert fetch_weights_in_subprocess(tmp_path, HF_HUB_OFFLINE="1") == str(weights_path)
