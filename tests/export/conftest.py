import pytest

from tests.clips import iter_numbered_frames, write_video
from tests.tables import write_video_masks


@pytest.fixture
def table_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "to"


@pytest.fixture
def clip_path(tmp_path, table_directory):
    """The path of a 12-frame video whose masks are in `table_directory`."""
    path = write_video(tmp_path / "in" / "clip.mp4", iter_numbered_frames(12))
    write_video_masks(table_directory, path)
    return path
