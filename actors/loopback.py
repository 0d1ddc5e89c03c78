"""A private Ray cluster that listens only on loopback, which Ray's public API cannot start.

This module contains the private Ray APIs that are needed for that. A job that joins an existing
cluster never imports it.
"""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import ray
from ray._private import ray_constants, utils
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.node import Node

from uvos_stream.errors import UvosError

_MINIMAL_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
}


@contextmanager
def run_private_cluster(
    session_directory: str, minimal: bool, options: dict[str, Any]
) -> Iterator[None]:
    """Run `ray.init(**options)` on loopback, with its sockets and logs in `session_directory`."""
    variables = {
        "RAY_TMPDIR": session_directory,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, it also applies to Linux.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONSAFEPATH": "1",  # For the subprocesses that libraries start with -c or -m.
        "MALLOC_ARENA_MAX": "2",  # Otherwise each decoder thread's arena retains its freed frames.
    }
    with ExitStack() as stack:
        stack.callback(reset_auth_token_state)
        for name, value in variables.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        # Ray read these two from the environment at import. Under `uv run`, the second would upload
        # the working directory and build a virtual environment for each worker.
        _patch_attribute(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
        _patch_attribute(stack, ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        reset_auth_token_state()
        existing_children = set(psutil.Process().children())
        ray_processes = list[psutil.Process]()
        # Wait for Ray's processes to exit, or they would keep writing to `session_directory`.
        stack.callback(psutil.wait_procs, ray_processes, timeout=30)
        stack.callback(ray.shutdown)
        _start_ray(minimal, options)
        ray_processes += set(psutil.Process().children()) - existing_children
        yield


def _start_ray(minimal: bool, options: dict[str, Any]) -> None:
    # `ray.init` has no option to disable these processes, and each takes a second to start. The API
    # server probes cloud metadata addresses even with no dashboard, and the monitor has no nodes to
    # scale.
    disabled_methods = [
        "start_api_server",
        "start_monitor",
        *(["start_log_monitor"] if minimal else []),
    ]
    # By default Ray's workers run at nice 15, so any other busy process would starve them.
    config = {"worker_niceness": 0} | (_MINIMAL_CONFIG if minimal else {})
    options = options | {"_system_config": config | options.get("_system_config", {})}
    with ExitStack() as stack:
        for method_name in disabled_methods:
            _patch_attribute(stack, Node, method_name, lambda *_, **__: None)
        if minimal:  # The agent loads no dashboard modules if their dependencies appear missing.
            _patch_attribute(stack, utils, "get_dashboard_dependency_error", lambda: ImportError())
        _patch_attribute(stack, Node, "start_ray_processes", _start_node)
        try:
            ray.init(address="local", include_dashboard=False, **options)
        except Exception as error:  # Ray raises the base `Exception` class.
            raise UvosError(f"Ray cannot start on this machine: {error}") from error


def _start_node(
    node: Node, start_processes: Callable[[Node], None] = Node.start_ray_processes
) -> None:
    """Start `node`, and poll every 20 ms until it is registered. Ray polls only once a second."""
    start_processes(node)
    deadline = time.monotonic() + 5
    while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.02)


def _patch_attribute(stack: ExitStack, target: object, name: str, value: object) -> None:
    """Set the attribute `name` of `target` to `value` until `stack` exits.

    It raises `AttributeError` if this version of Ray lacks the attribute, which prevents a cluster
    from starting on every network interface.
    """
    stack.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def bind_grpc_to_loopback(address: str) -> None:
    """Make this process's gRPC servers listen only on the loopback `address`.

    After a replica's constructor returns, Serve opens a gRPC port on every interface.
    """
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port
    endpoint = f"[{address}]:0" if ":" in address else f"{address}:0"
    Server.add_insecure_port = lambda server, _: add_port(server, endpoint)
