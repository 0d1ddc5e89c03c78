"""Fixtures for a clip, its expected rows and the Ray clusters that test jobs connect to."""

import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from tests.actors.job_process import SMALL_VIEW_OVERRIDES, find_descendants
from tests.clips import read_sample_frames, write_video
from tests.servers import find_free_port


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A 128-frame video with two shots and two blocks. An id must persist across frame 72."""
    frames = read_sample_frames(64)
    inverted_frames = [255 - frame[::-1] for frame in frames]
    return write_video(
        tmp_path_factory.mktemp("clip") / "clip.mp4", frames + inverted_frames, frame_rate=12
    )


@pytest.fixture(scope="session")
def clip_rows(clip):
    """The expected rows of `clip`, computed by one in-process tracker without Ray."""
    from uvos_stream import iter_rows

    return list(iter_rows(clip, settings=SMALL_VIEW_OVERRIDES))


@pytest.fixture(scope="module")
def cluster():
    """A cluster of one node with two CPUs."""
    with run_loopback_cluster(num_cpus=2, no_monitor=True) as ray_cluster:
        yield ray_cluster


@pytest.fixture
def autoscaling_cluster(tmp_path):
    """A cluster with a zero-CPU head node, whose autoscaler starts at most one worker node.

    A launch stays pending while the file `slow-launch` exists in `tmp_path`.
    """
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    port = find_free_port()
    provider = {
        "type": "external",
        "module": "slow_provider.SlowProvider",
        "gate_file": str(tmp_path / "slow-launch"),
        "gcs_address": f"127.0.0.1:{port}",
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    node_types = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "cpu": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 1},
    }
    config = {
        "cluster_name": "test",
        "provider": provider,
        "available_node_types": node_types,
        "head_node_type": "ray.head.default",
        "max_workers": 1,
        **{f"{prefix}setup_commands": [] for prefix in ("", "head_", "worker_")},
        **{"initialization_commands": [], "cluster_synced_files": [], "file_mounts": {}},
    }
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    variables = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "AUTOSCALER_METRIC_PORT": str(find_free_port()),
    }
    options = {"gcs_server_port": port, "autoscaling_config": str(tmp_path / "cluster.json")}
    with run_loopback_cluster(variables, num_cpus=0, **options) as cluster:
        yield cluster
        monitor = cluster.head_node.all_processes["monitor"][0].process
        for process in find_descendants(monitor.pid):  # The worker nodes' processes.
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def run_loopback_cluster(extra_variables=None, **options):
    """Yield a cluster on loopback whose processes load the `fault_injection` hooks."""
    from ray._private import ray_constants
    from ray._private.authentication_test_utils import reset_auth_token_state
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    paths = [str(Path(__file__).parent / "fault_injection"), os.environ.get("PYTHONPATH")]
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "a-token-for-the-tests",
        "RAY_AUTH_SKIP_METRICS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    head_options = {
        **options,
        "include_log_monitor": False,
        "metrics_export_port": find_free_port(),
        "dashboard_agent_listen_port": 0,
        "_system_config": {
            "worker_niceness": 0,
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 500,
            "metrics_report_interval_ms": 1000,
        },
    }
    with (
        patch.dict(os.environ, variables | (extra_variables or {})),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(Node, "start_api_server"),  # It probes cloud metadata addresses.
        patch("ray._private.utils.write_ray_address"),
    ):
        reset_auth_token_state()
        cluster = Cluster(initialize_head=True, head_node_args=head_options)
        try:
            yield cluster
        finally:
            cluster.shutdown()
    reset_auth_token_state()
