"""Selects the device and the resources of a job's actors, and checks that the job can run."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

import ray
from ray.exceptions import RayError

from uvos_stream.actors.cluster import connect_cluster, count_usable_cores, resolve_cluster_address
from uvos_stream.actors.memory_check import check_worker_fits
from uvos_stream.actors.node_memory import NodeMemory, measure_node_memory
from uvos_stream.actors.nodes import (
    NodeReport,
    get_declared_memory,
    inspect_node,
    log_gpu_fallback,
    submit_node_task,
)
from uvos_stream.errors import UsageError
from uvos_stream.job.memory_estimate import MB, MemoryEstimator
from uvos_stream.job.settings import JobSettings
from uvos_stream.models.file import find_model
from uvos_stream.models.load import get_gpu_error, has_gpu, resolve_device
from uvos_stream.storage.uri import is_bucket
from uvos_stream.video.inputs import Inputs

_MAX_CHECKED_PATHS = 100
_PRIVATE_CLUSTER_BYTES = 350 * MB  # For Ray's own processes and the growth of the driver's heap.


@dataclass(frozen=True)
class Placement:
    """The resources and the actor counts of each worker group."""

    bundle: dict[str, float]
    device: str
    models_per_group: int
    slots_per_group: int
    max_group_count: float
    """The limit that the settings impose, or `inf`."""
    private_memory: NodeMemory | None
    """This machine's memory if the job starts a private cluster, and otherwise None."""
    required_paths: list[str]
    """Local input paths that must exist on every node."""

    @property
    def is_private(self) -> bool:
        return self.private_memory is not None

    @property
    def memory_location(self) -> str:
        """The name that error messages use for the node with the most memory."""
        if self.is_private:
            return "this machine"
        return f"the cluster's largest {self.resource} node"

    @property
    def resource(self) -> str:
        """The Ray resource of which each group reserves one unit: `CPU` or `GPU`."""
        return "GPU" if "GPU" in self.bundle else "CPU"


@contextmanager
def find_placement(
    settings: JobSettings, address: str | None, inputs: Inputs
) -> Iterator[Placement]:
    """Yield the job's placement, or raise `UsageError` if the job cannot run.

    The context connects to an existing cluster, but does not start a private one.
    """
    if resolve_cluster_address(address):
        with connect_cluster(address, minimal=True):
            placement = _find_cluster_placement(settings, _sample_local_paths(inputs))
            _check_memory(placement, settings, inputs)
            yield placement
    else:
        placement = _find_local_placement(settings)
        _check_memory(placement, settings, inputs)
        yield placement


def _check_memory(placement: Placement, settings: JobSettings, inputs: Inputs) -> None:
    if placement.private_memory:
        node_memories = [placement.private_memory]
    else:
        node_memories = list(get_declared_memory(placement.resource).values())
    if node_memories:  # Nodes that an autoscaler adds are checked when they join.
        estimator = MemoryEstimator(find_model(settings.model), settings, placement.device)
        limit_bytes = max(memory.limit_bytes for memory in node_memories)
        check_worker_fits(estimator, inputs, limit_bytes, placement.memory_location)


def _build_placement(
    settings: JobSettings, device: str, cores_per_gpu: float, paths: list[str] | None = None
) -> Placement:
    """Return the placement for `device`. `paths` is None if the cluster is private."""
    private_memory = None
    if paths is None:
        available_bytes = measure_node_memory().available_bytes
        private_memory = NodeMemory.from_limit(available_bytes - _PRIVATE_CLUSTER_BYTES)
    workers = settings.workers
    cluster_fields = (private_memory, paths or [])
    max_model_count = workers.models or math.inf
    if device == "cpu":
        return Placement({"CPU": 1}, device, 1, 1, max_model_count, *cluster_fields)
    if device == "mps":
        return Placement({"CPU": 1}, device, 1, workers.gpu_lanes, 1, *cluster_fields)
    model_count = int(min(workers.gpu_models, workers.gpu_lanes, max_model_count))
    bundle = {"GPU": 1, "CPU": math.floor(100 * min(model_count, cores_per_gpu)) / 100}
    max_group_count = min(
        settings.gpus or math.inf, workers.models // model_count if workers.models else math.inf
    )
    return Placement(
        bundle, settings.device, model_count, workers.gpu_lanes, max_group_count, *cluster_fields
    )


def _find_local_placement(settings: JobSettings) -> Placement:
    is_cpu_only = settings.device == "cpu" or settings.gpus == 0
    device = "cpu" if is_cpu_only else resolve_device("auto")
    gpu_error = get_gpu_error() if not is_cpu_only and has_gpu() else None
    if settings.device not in ("auto", device):
        raise UsageError(
            f"device={settings.device}, but torch finds no such device on this machine"
            f"{f' ({gpu_error})' if gpu_error else ''}. Use --set device=cpu, or pass the "
            "--address of a cluster that has one."
        )
    if gpu_error:
        log_gpu_fallback(platform.node(), gpu_error)
    if device != "cuda":
        return _build_placement(settings, device, 1)
    import torch

    return _build_placement(settings, device, count_usable_cores() / torch.cuda.device_count())


def _sample_local_paths(inputs: Inputs) -> list[str]:
    """Return up to `_MAX_CHECKED_PATHS` local input paths, and one file that they contain.

    The file is included because a node may have an unrelated directory with the same path.
    """
    local_uris = [uri for uri in inputs.uris if not is_bucket(uri)][:_MAX_CHECKED_PATHS]
    file_uris = (source.files[0].uri for source in Inputs(local_uris, None, None) if source.files)
    return [path for path in (*local_uris, *islice(file_uris, 1)) if os.path.lexists(path)]


def _find_cluster_placement(settings: JobSettings, paths: list[str]) -> Placement:
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpu_node_ids = [node_id for node_id, resources in nodes.items() if resources.get("GPU", 0) >= 1]
    device = settings.device
    if device == "auto":
        reports = (
            _inspect_nodes(gpu_node_ids, [], should_check_gpu=True) if settings.gpus != 0 else []
        )
        if all(report.gpu_error for report in reports):
            device = "cpu"
            for report in reports:
                log_gpu_fallback(report.hostname, str(report.gpu_error))
    cores_per_gpu = min(
        (nodes[node_id].get("CPU", 0) / nodes[node_id]["GPU"] for node_id in gpu_node_ids),
        default=1,
    )
    placement = _build_placement(settings, device, cores_per_gpu, paths)
    worker_node_ids = [
        node_id
        for node_id, resources in nodes.items()
        if paths and resources.get(placement.resource)
    ]
    for report in _inspect_nodes(worker_node_ids, paths, should_check_gpu=False):
        report.check_paths(UsageError)
    return placement


def _inspect_nodes(
    node_ids: list[str], paths: list[str], should_check_gpu: bool
) -> list[NodeReport]:
    reports = []
    for report_ref in [
        submit_node_task(node_id, inspect_node, paths, should_check_gpu) for node_id in node_ids
    ]:
        with suppress(RayError):  # Each node is inspected again when its first actors start.
            reports.append(ray.get(report_ref))
    return reports
