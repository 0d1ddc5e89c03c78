"""Tests of node memory measurement, and of the rejection of jobs that do not fit."""

import re

import psutil
import pytest

from tests.clips import SAMPLE_CLIP, iter_numbered_frames, write_video
from uvos_stream import UsageError, segment
from uvos_stream.actors import placement
from uvos_stream.actors.node_memory import NodeMemory, measure_node_memory
from uvos_stream.job.settings import JobSettings
from uvos_stream.video.inputs import find_inputs

MB = 10**6


def build_v2_cgroup_files(directory, limit):
    return {
        f"{directory}/memory.max": limit,
        f"{directory}/memory.current": 400 * MB,
        f"{directory}/memory.stat": f"anon 1\nactive_file {100 * MB}\ninactive_file {200 * MB}\n",
    }


CGROUP_TREES = {
    "v2 container": {
        "proc/self/cgroup": "0::/\n",
        **build_v2_cgroup_files("sys/fs/cgroup", 500 * MB),
    },
    "v2 ancestor": {
        "proc/self/cgroup": "0::/user.slice/job.scope\n",
        **build_v2_cgroup_files("sys/fs/cgroup/user.slice", 500 * MB),
        **build_v2_cgroup_files("sys/fs/cgroup/user.slice/job.scope", "max"),
    },
    "v1 container": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/7f3a\n4:memory:/docker/7f3a\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 500 * MB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 400 * MB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {300 * MB}\n",
    },
}


@pytest.mark.parametrize("name", CGROUP_TREES)
def test_node_memory_uses_cgroup_limit_and_excludes_page_cache(name, tmp_path):
    for relative_path, content in CGROUP_TREES[name].items():
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / relative_path).write_text(str(content))
    memory = measure_node_memory(tmp_path)
    assert memory.limit_bytes == pytest.approx(0.95 * 475 * MB)
    assert memory.available_bytes == pytest.approx(0.95 * 375 * MB)


def test_node_memory_without_cgroup_uses_machine_total(tmp_path):
    expected = 0.95**2 * psutil.virtual_memory().total
    assert measure_node_memory(tmp_path).limit_bytes == pytest.approx(expected)


@pytest.fixture
def low_memory_machine(monkeypatch):
    monkeypatch.setattr(placement, "measure_node_memory", lambda: NodeMemory.from_limit(1500 * MB))


def check_placement(inputs, **settings):
    with placement.find_placement(
        JobSettings.from_options(None, settings), None, find_inputs(inputs)
    ):
        pass


def test_insufficient_memory_rejects_job_and_suggested_decode_side_fits(
    low_memory_machine, tmp_path
):
    expected = (
        r"cockatoo.mp4: one worker needs 1\.\d\d GB of memory for 1280x720 frames at 20 frames/s "
        r"with decode.side=1080, and this machine has 1.15 GB .* --set decode.side=(\d+)"
    )
    with pytest.raises(UsageError, match=expected) as exception_info:
        segment(SAMPLE_CLIP, tmp_path / "out", preset="best")
    assert not (tmp_path / "out").exists()
    side = int(re.search(expected, str(exception_info.value))[1])
    check_placement([SAMPLE_CLIP], preset="best", **{"decode.side": side})


def test_memory_check_passes_if_any_input_fits(low_memory_machine, tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    small_video = write_video(tmp_path / "small.mp4", iter_numbered_frames(8))
    check_placement([SAMPLE_CLIP, tmp_path / "text.mp4", small_video], preset="best")
