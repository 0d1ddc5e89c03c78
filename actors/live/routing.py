"""The model deployment's request router and autoscaling policy. Serve pickles them by value."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class NamedReplicaRouter(RequestRouter):
    """Routes a frame to the replica whose id is its `session_id`, which has its tracker state."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        replica_id = None
        if pending_request:
            replica_id = pending_request.metadata.session_id
            pending_request.routing_context.should_backoff = True
        matching_replicas = [
            replica for replica in candidate_replicas if replica.replica_id.unique_id == replica_id
        ]
        # If that replica no longer exists, any other replica returns `ReplicaLostError`.
        return [matching_replicas or candidate_replicas]


def compute_replica_count(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Return the number of replicas that the open streams need, and an empty policy state.

    Serve's default policy counts ongoing requests, which excludes the frames queued in the gateway.
    """
    time_series = (context.raw_metrics or {}).get("streams", {}).values()
    stream_count = sum(samples[-1].value for samples in time_series if samples)
    assert context.config
    return math.ceil(stream_count / context.config.target_ongoing_requests), {}
