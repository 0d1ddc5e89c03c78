"""Sizes a job's resource request, and reports why the cluster has not granted it."""

import logging
import math
import time
from collections.abc import Callable

import ray

from uvos_stream.actors.placement import Placement
from uvos_stream.errors import UvosError

log = logging.getLogger(__name__)

_MIN_SCALE_UP_REMAINING_S = 120
"""A job requests nodes from the autoscaler only if its estimated remaining time exceeds this."""
_WARNING_DELAY_S = 3
_WARNING_INTERVAL_S = 60
RESOURCE_TIMEOUT_S = 45
"""The job fails after this long with neither the resource nor a node launch in the cluster."""


class CapacityMonitor:
    """Polls the cluster for the resource that the job's worker groups need: CPUs or GPUs."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._resource_count = 0
        self._last_poll_time = -math.inf
        self._last_warning_time = -math.inf
        self._last_placed_time = time.monotonic()
        self._timeout_start_time = self._last_placed_time
        self._last_wait_reason = ""

    @property
    def resource_count(self) -> int:
        """The total number of CPUs in the cluster, or of GPUs for a GPU job."""
        return self._resource_count

    @property
    def max_slot_count(self) -> int:
        """The maximum number of worker slots that the job may use on the current nodes."""
        group_count = max(1, int(min(self._resource_count, self._placement.max_group_count)))
        return group_count * self._placement.slots_per_group

    def compute_group_count(self, block_count: int, remaining_s: float) -> int:
        """Return the number of worker groups to request for `block_count` remaining blocks."""
        placement = self._placement
        should_scale_up = not placement.is_private and remaining_s > _MIN_SCALE_UP_REMAINING_S
        resource_limit = self._resource_count * (2 if should_scale_up else 1)
        work_limit = math.ceil(block_count / placement.slots_per_group)
        return max(1, int(min(resource_limit, placement.max_group_count, work_limit)))

    def poll_cluster(self, has_placed_group: Callable[[], bool]) -> None:
        """Refresh `resource_count` at most once a second, and warn while no group is placed."""
        if (now := time.monotonic()) - self._last_poll_time < 1:
            return
        self._last_poll_time = now
        self._resource_count = int(ray.cluster_resources().get(self._placement.resource, 0))
        if self._placement.is_private or has_placed_group():
            self._last_placed_time = now
            self._timeout_start_time = now
        is_waiting = now - self._last_placed_time > _WARNING_DELAY_S
        reason = self._get_wait_reason(now) if is_waiting else None
        if reason and (
            reason != self._last_wait_reason or now - self._last_warning_time > _WARNING_INTERVAL_S
        ):
            log.warning("Waiting for a free %s in the cluster: %s.", self._resource, reason)
            self._last_wait_reason = reason
            self._last_warning_time = now

    @property
    def _resource(self) -> str:
        return self._placement.resource

    def _get_wait_reason(self, now: float) -> str:
        """Return why no group is placed, or raise `UvosError` after `RESOURCE_TIMEOUT_S`."""
        launch_status = _get_launch_status()
        if launch_status or self._resource_count:
            self._timeout_start_time = now
        if now - self._timeout_start_time > RESOURCE_TIMEOUT_S:
            raise UvosError(
                f"The cluster has no {self._resource}, and no autoscaler is starting a node. Add "
                f"a node with a {self._resource}"
                + (", or use --set device=cpu." if self._resource == "GPU" else ".")
            )
        return launch_status or (
            f"all of its {self._resource}s are in use"
            if self._resource_count
            else "it has none, so the job has requested one from its autoscaler"
        )


def _get_launch_status() -> str | None:
    """Return a description of the autoscaler's pending or failed node launch, or None."""
    if ray.util.client.ray.is_connected():
        return "a ray:// client cannot query whether a node is starting"
    from ray.autoscaler.v2.sdk import get_cluster_status

    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    if status.pending_launches or status.pending_nodes:
        return "its autoscaler is starting a node"
    if status.failed_launches:
        return f"its autoscaler could not start a node ({status.failed_launches[-1].details})"
    return None
