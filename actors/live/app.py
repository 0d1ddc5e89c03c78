"""The Serve application. `serve deploy` calls `build`, and `uvos serve` `bind_application`."""

import logging
import os
from typing import Any

import ray
from ray import serve

from uvos_stream.actors.live.camera_registry import CameraRegistry
from uvos_stream.actors.live.ingress import Ingress
from uvos_stream.actors.live.replica import ModelReplica
from uvos_stream.actors.live.routing import NamedReplicaRouter, compute_replica_count
from uvos_stream.live.protocol import TOKEN_VARIABLE
from uvos_stream.live.server.preflight import CheckedSettings, check_settings
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.web.guard import Token

LOGGING_CONFIG = {"log_level": "WARNING", "enable_access_log": False}
DEFAULT_STREAMS_PER_GPU = 8
SHUTDOWN_TIMEOUT_S = 90  # Exceeds the retry timeout of a bucket write.
# The gateway is pinned to the head node, so that a replacement gateway finds the same spool.
HEAD_NODE_RESOURCES = {"node:__internal_head__": 0.001}
# Effectively unlimited. Serve would queue excess streams, whereas the gateway enforces its own
# limit and rejects them with a reason.
MAX_ONGOING_REQUESTS = 100_000


def build(args: dict[str, Any]) -> serve.Application:
    """Return the application for a Serve config, whose `import_path` names this function.

    Args:
        args: Settings, which override those in the YAML file named by the optional key `config`.
    """
    overrides = dict(args)
    settings = ServeSettings.from_layers(overrides.pop("config", None), overrides)
    if token_value := os.environ.get(TOKEN_VARIABLE, "").strip():
        token = Token(token_value, is_always_required=True)
    else:
        token = Token()
        logging.getLogger("ray.serve").warning(
            "%s is not set. Clients on other machines must send: %s", TOKEN_VARIABLE, token.value
        )
    return bind_application(check_settings(settings), token)


def bind_application(
    checked_settings: CheckedSettings, token: Token, listen_address: tuple[str, int] | None = None
) -> serve.Application:
    """Return the application, sized for the cluster that this process is connected to.

    The gateway listens on `listen_address`, a (host, port) pair, or else uses Serve's proxies.
    """
    settings = checked_settings.settings
    replicas = settings.replicas
    resources = ray.cluster_resources()
    uses_gpu = settings.device == "cuda" or (settings.device == "auto" and "GPU" in resources)
    streams_per_replica = replicas.streams or (DEFAULT_STREAMS_PER_GPU if uses_gpu else 1)
    common_options: dict[str, Any] = {
        "max_ongoing_requests": MAX_ONGOING_REQUESTS,
        "health_check_period_s": 1,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": LOGGING_CONFIG,
    }
    models = serve.deployment(
        ModelReplica,
        name="model",
        ray_actor_options={"num_cpus": 1, "num_gpus": int(uses_gpu)},
        request_router_config={"request_router_class": NamedReplicaRouter},
        autoscaling_config={
            "policy": {"policy_function": compute_replica_count},
            "min_replicas": replicas.min,
            "max_replicas": replicas.max
            or max(replicas.min, int(resources.get("GPU" if uses_gpu else "CPU", 1))),
            "target_ongoing_requests": streams_per_replica,
            "look_back_period_s": 11,
            "upscale_delay_s": 3,
            "downscale_delay_s": 300,
        },
        **common_options,
    ).bind(
        checked_settings.model,
        checked_settings.mask_settings,
        streams_per_replica if uses_gpu else 1,
    )
    common_options |= {
        "ray_actor_options": {"num_cpus": 0, "resources": HEAD_NODE_RESOURCES},
        # Exactly one replica. With `num_replicas=1`, Serve logs a spurious warning at each start.
        "autoscaling_config": {"min_replicas": 1, "max_replicas": 1},
    }
    cameras = serve.deployment(CameraRegistry, name="cameras", **common_options).bind()
    gateway = serve.deployment(
        Ingress, name="gateway", graceful_shutdown_timeout_s=SHUTDOWN_TIMEOUT_S, **common_options
    )
    return gateway.bind(models, settings, checked_settings.metadata, token, cameras, listen_address)
