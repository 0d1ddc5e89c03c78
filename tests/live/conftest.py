import pytest

from tests.live.helpers import RtspCamera, run_server


@pytest.fixture
def server():
    with run_server() as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def camera(tmp_path_factory):
    with RtspCamera(tmp_path_factory.mktemp("camera")) as rtsp_camera:
        yield rtsp_camera


@pytest.fixture
def output_uri(tmp_path, monkeypatch):
    """The URI to record to. The spool directory is isolated per test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return str(tmp_path / "masks")
