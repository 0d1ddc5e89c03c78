"""Execution of the training loop on Ray Train, with one restartable process per worker."""

import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import psutil
import ray
import ray.train
import torch
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import distributed as dist
from tqdm import tqdm

from uvos_stream.actors.cluster import connect_cluster, resolve_cluster_address
from uvos_stream.errors import UsageError, UvosError
from uvos_stream.storage.files import get_forwarded_variables
from uvos_stream.train.job import TrainJob
from uvos_stream.train.loop import DivergedError, run_training

MAX_RESTARTS = 3
WORKER_MEMORY_BYTES = 2**30


def launch_training(job: TrainJob, worker_count: int = 1, address: str | None = None) -> None:
    """Run `job` to completion on `worker_count` Ray Train workers, and show a progress bar.

    `run_training`, not Ray Train, resumes from the checkpoint in `job.output_uri`.
    """
    is_private_cluster = resolve_cluster_address(address) is None
    with (
        # Ray requires a storage path. No worker opens it: checkpoints go to `job.output_uri`.
        tempfile.TemporaryDirectory(prefix="uvos-") as storage_directory,
        connect_cluster(address, minimal=True),
        _show_progress(job.recipe.steps) as report_queue,
    ):
        logging.getLogger("ray.train").setLevel(logging.ERROR)
        scaling_config, thread_count = _build_scaling_config(
            job.recipe.device, worker_count, is_private_cluster=is_private_cluster
        )
        trainer = DataParallelTrainer(
            _run_worker,
            train_loop_config={
                "job": ray.put(job),
                "report_queue": report_queue,
                "thread_count": thread_count,
                # The variables hold credentials, so they are passed by reference: Ray's dashboard
                # displays a run's config and its runtime_env.
                "environment": ray.put(get_forwarded_variables()),
            },
            backend_config=_ManualProcessGroupConfig(),
            scaling_config=scaling_config,
            run_config=RunConfig(
                name=secrets.token_hex(4),
                storage_path=storage_directory,
                failure_config=FailureConfig(max_failures=MAX_RESTARTS),
            ),
        )
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            cause = str(error).strip().splitlines()[-1]
            raise UvosError(f"Training failed: {cause}\nRun the same command to resume.") from error


def _build_scaling_config(
    device: str, worker_count: int, *, is_private_cluster: bool
) -> tuple[ScalingConfig, int]:
    """Return the resource request for `worker_count` workers, and each worker's thread count."""
    total_resources = ray.cluster_resources()
    free_resources = ray.available_resources()
    if device == "cuda" or (device == "auto" and total_resources.get("GPU")):
        if is_private_cluster and total_resources.get("GPU", 0) < worker_count:
            raise UsageError(
                f"--workers={worker_count} requires {worker_count} GPUs, but this machine has "
                f"{total_resources.get('GPU', 0):g}."
            )
        if free_resources.get("GPU", 0) < worker_count:
            tqdm.write(f"Waiting for {worker_count} free GPUs.", sys.stderr)
        return ScalingConfig(num_workers=worker_count, use_gpu=True), 1
    if not total_resources.get("CPU"):
        tqdm.write(f"Waiting for {worker_count} CPUs: the cluster has none yet.", sys.stderr)
    thread_count = (
        max(1, int(total_resources.get("CPU", 0)) // worker_count) if is_private_cluster else 1
    )
    # If other jobs have reserved the CPUs, oversubscribe them instead of waiting for those jobs.
    is_cluster_full = total_resources.get("CPU") and free_resources.get("CPU", 0) < worker_count
    worker_resources = (
        {"CPU": 0, "memory": WORKER_MEMORY_BYTES} if is_cluster_full else {"CPU": thread_count}
    )
    return (
        ScalingConfig(num_workers=worker_count, resources_per_worker=worker_resources),
        thread_count,
    )


class _ManualProcessGroupConfig(BackendConfig):
    """A backend that leaves the process group to `_init_process_group`.

    Ray's torch backend would bind the group's TCP store to every network interface.
    """

    class _Backend(Backend):
        share_cuda_visible_devices = True

    @property
    def backend_cls(self) -> type[Backend]:
        return self._Backend


def _run_worker(config: dict[str, Any]) -> None:
    os.environ.update(ray.get(config["environment"]))
    torch.set_num_threads(config["thread_count"])
    cv2.setNumThreads(1)
    device = torch.device("cpu")
    report_queue = config["report_queue"]
    if ray.get_gpu_ids():
        from ray.train.torch import get_device

        torch.cuda.set_device(device := get_device())
    with _init_process_group(device):
        try:
            job = ray.get(config["job"]).materialise_locally()
            run_training(job, device, lambda *report: report_queue.put(report))
        except DivergedError as error:
            # Every worker raises this error, and a restart would reproduce it, so do not fail.
            report_queue.put(error)


@contextmanager
def _init_process_group(device: torch.device) -> Iterator[None]:
    """Initialise the workers' process group, listening only on the node's Ray IP address."""
    context = ray.train.get_context()
    host = ray.util.get_node_ip_address()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    if world_size == 1:
        yield
        return
    for interface_name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface_name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface_name)
    listener = socket.create_server((host, 0)) if rank == 0 else None
    master_host, master_port = broadcast_from_rank_zero(listener and listener.getsockname())
    store = dist.TCPStore(
        master_host,
        master_port,
        world_size,
        rank == 0,
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world_size
    )
    yield
    dist.destroy_process_group()


def _create_report_queue() -> Queue:
    """Return a queue whose actor is pinned to the driver's node and is restarted if it dies."""
    driver_node_id = ray.get_runtime_context().get_node_id()
    return Queue(
        actor_options={
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(driver_node_id, soft=False),
            "max_restarts": -1,
            "max_task_retries": -1,
        }
    )


@contextmanager
def _show_progress(step_count: int) -> Iterator[Queue]:
    """Yield a queue of (step, metrics) reports, which a progress bar of `step_count` displays.

    The first `UvosError` that is put on the queue is raised when the context exits.
    """
    report_queue = _create_report_queue()
    errors = []

    def display_reports() -> None:
        with tqdm(total=step_count, unit="step", disable=None) as progress_bar:
            while report := report_queue.get():
                if isinstance(report, UvosError):
                    errors.append(report)
                    continue
                step, metrics = report
                progress_bar.update(step - progress_bar.n)
                progress_bar.set_postfix(metrics)
                if progress_bar.disable or len(metrics) > 2:
                    summary = ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())
                    progress_bar.write(f"step {step} of {step_count}: {summary}", sys.stderr)

    display_thread = threading.Thread(target=display_reports, daemon=True)
    display_thread.start()
    try:
        yield report_queue
    finally:
        report_queue.put(None)
        display_thread.join()
    if errors:
        raise errors[0]
