"""Queries a cluster's nodes for their liveness, visible paths, GPU status and memory."""

import asyncio
import logging
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from uvos_stream.actors.calls import ObjectRef
from uvos_stream.actors.node_memory import NodeMemory, measure_node_memory
from uvos_stream.errors import UvosError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeReport:
    hostname: str
    missing_path: str | None
    """The first of the driver's local paths that does not exist on the node."""
    gpu_error: str | None

    def check_paths(self, error_type: type[UvosError]) -> None:
        """Raise `error_type` if the node lacks one of the driver's local paths."""
        if self.missing_path:
            raise error_type(
                f"The cluster's node {self.hostname} cannot access {self.missing_path}. Put the "
                "inputs in a bucket, or on a disk that every node mounts at the same path."
            )


def inspect_node(paths: list[str], should_check_gpu: bool) -> NodeReport:
    """Return a report on `paths` and, optionally, the GPU of the node that runs this function."""
    missing_path = next((path for path in paths if not os.path.lexists(path)), None)
    gpu_error = None
    if should_check_gpu:
        from uvos_stream.models.load import get_gpu_error

        # Ray sets the variable to the empty string in a task that reserves no GPU.
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            del os.environ["CUDA_VISIBLE_DEVICES"]
        gpu_error = get_gpu_error()
    return NodeReport(platform.node(), missing_path, gpu_error)


def log_gpu_fallback(hostname: str, gpu_error: str) -> None:
    log.warning(
        "torch cannot use the GPU of %s, so the model runs on its CPU: %s.", hostname, gpu_error
    )


def submit_node_task[**P, R](
    node_id: str, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs
) -> ObjectRef[R]:
    """Run `function` in a single-use process on `node_id`. The task fails if the node is dead."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=strategy)(function)
    return task.remote(*args, **kwargs)


def get_declared_memory(resource: str = "memory") -> dict[str, NodeMemory]:
    """Return, by node id, Ray's `memory` resource of each live node that has `resource`."""
    return {
        node["NodeID"]: NodeMemory.from_limit(node["Resources"].get("memory", sys.maxsize))
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get(resource)
    }


async def fetch_node_memory(node_id: str) -> NodeMemory | None:
    """Return the node's measured memory, capped at its `memory` resource, or None if it is lost."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = ray.remote(num_cpus=0, scheduling_strategy=strategy)(measure_node_memory)
    try:
        measured_memory: NodeMemory = await task.remote()
    except RayTaskError as error:
        raise UvosError(
            f"Cannot measure the memory of node {node_id}: {error.cause!r}. Check that each node "
            "has this version of uvos-stream."
        ) from error
    except RayError:
        return None
    return measured_memory.clamp_to(get_declared_memory().get(node_id, measured_memory))


async def is_node_lost(node_id: str) -> bool:
    """Return True once Ray marks the node as dead, or False once the node runs a probe task."""
    await asyncio.sleep(1)  # During shutdown, a node kills its actors before it deregisters.
    while any(node["NodeID"] == node_id and node["Alive"] for node in ray.nodes()):
        try:
            await submit_node_task(node_id, inspect_node, [], False)
        except RayError:
            await asyncio.sleep(1)
        else:
            return False
    return True
