"""Connects to an existing Ray cluster, or starts a private one that listens only on loopback."""

import logging
import os
import shutil
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import cv2
import ray
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from uvos_stream.errors import UsageError, UvosError
from uvos_stream.storage.store import StorageError

_MAX_TMPDIR_BYTES = 21
"""Ray creates its Unix sockets below this directory, and a socket path is limited to 103 bytes."""


class _SafePathJobConfig(JobConfig):
    """Keeps the driver's working directory and script directory off the workers' `sys.path`.

    `ray.init` prepends both, so a file such as onnxruntime.py there would shadow the library.
    Ray has no option to disable this, and adds them just before it serializes the configuration.
    """

    def _serialize(self) -> bytes:
        self._py_driver_sys_path: list[str] = []
        return super()._serialize()


def resolve_cluster_address(address: str | None) -> str | None:
    """Return the address that `connect_cluster(address)` uses, or None for a private cluster.

    `address` defaults to `RAY_ADDRESS`, which Ray sets inside a submitted job.
    """
    if ray.is_initialized():
        return "auto"
    address = address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def count_usable_cores() -> int:
    """Return the number of cores allowed by this process's CPU affinity and container quota."""
    return cv2.getNumberOfCPUs()


@contextmanager
def connect_cluster(
    address: str | None = None, *, minimal: bool = False, **private_options: Any
) -> Iterator[None]:
    """Connect to the cluster at `address` or `RAY_ADDRESS`, or else start a private local one.

    An existing connection is reused and left open. Enter the context on a thread that outlives the
    `with` block, because Ray's processes exit with the thread that started them. Inside the block,
    SIGTERM raises `KeyboardInterrupt`.

    Args:
        address: `HOST:PORT`, `ray://HOST:PORT`, `auto` or `local`.
        minimal: Disable the forwarding of worker output and a private cluster's metrics, so that
            Ray starts fewer processes.
        **private_options: Arguments of `ray.init` that apply only to a private cluster.
    """
    if ray.is_initialized():
        yield
        return
    address = resolve_cluster_address(address)
    options: dict[str, Any] = {"log_to_driver": not minimal, "logging_level": logging.ERROR}
    if not (address or "").startswith("ray://"):  # Ray Client does not forward `sys.path`.
        options["job_config"] = _SafePathJobConfig()
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray")  # Older versions emit it.
    previous_handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            _join_cluster(address, options)
        else:
            session_directory = stack.enter_context(_create_session_directory())
            options |= {"num_cpus": count_usable_cores()} | private_options
            try:
                from uvos_stream.actors.loopback import run_private_cluster

                stack.enter_context(run_private_cluster(session_directory, minimal, options))
            except (ImportError, AttributeError) as error:
                raise UvosError(
                    f"Ray {ray.__version__} cannot be restricted to loopback ({error}). Install an "
                    "earlier version of Ray, or pass --address to use an existing cluster."
                ) from error
        if threading.current_thread() is threading.main_thread():
            # Ray's SIGTERM handler prints a stack trace that users mistake for a crash.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
        yield


def describe_cluster(address: str | None) -> str:
    """Connect to the cluster at `address`, and return its node, CPU and GPU counts as text."""
    if not (address := resolve_cluster_address(address)):
        return "no address is set: each job starts a private cluster on loopback"
    with connect_cluster(address, minimal=True):
        node_count = sum(node["Alive"] for node in ray.nodes())
        cpu_count = ray.cluster_resources().get("CPU", 0)
        gpu_count = ray.cluster_resources().get("GPU", 0)
    return f"{address} is reachable: {node_count} nodes, {cpu_count:g} CPUs, {gpu_count:g} GPUs"


@contextmanager
def _create_session_directory() -> Iterator[str]:
    """Yield a directory for a private cluster's sockets and logs, and delete it on exit.

    The directory is retained after an error that Ray's logs may explain.
    """
    parent = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or tempfile.gettempdir()
    if os.name == "posix" and len(os.fsencode(parent)) > _MAX_TMPDIR_BYTES:
        parent = "/tmp"
    try:
        Path(parent).mkdir(parents=True, exist_ok=True)
        directory = tempfile.mkdtemp(prefix="uvos-", dir=parent)
    except OSError as error:
        raise UvosError(
            f"Ray cannot write in {parent}: {error.strerror}. Set TMPDIR to another directory."
        ) from error
    should_retain_logs = False
    try:
        yield directory
    except Exception as error:
        should_retain_logs = not isinstance(error, UsageError | StorageError)
        raise
    finally:
        if not should_retain_logs:
            shutil.rmtree(directory, ignore_errors=True)


def _join_cluster(address: str, options: dict[str, Any]) -> None:
    try:
        if address != "auto":
            # Probe the port first, because `ray.init` retries an unreachable one for many minutes.
            url = urlsplit(address if "://" in address else f"//{address}")
            if url.scheme not in ("", "ray") or not url.port:
                raise ValueError("expected the head node's HOST:PORT, ray://HOST:PORT or auto")
            socket.create_connection((url.hostname, url.port), timeout=10).close()
        ray.init(address=address, **options)
    except (OSError, ValueError, RuntimeError, AuthenticationError) as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. "
            "Check --address, RAY_ADDRESS and RAY_AUTH_TOKEN."
        ) from error
