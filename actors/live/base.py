"""Process setup that all Serve deployments share."""

import cv2
import ray

from uvos_stream.web.guard import is_loopback


def prepare_replica() -> None:
    """Limit OpenCV to one thread, and keep a loopback node's gRPC port on loopback.

    Call this in the deployment's constructor.
    """
    cv2.setNumThreads(1)
    if is_loopback(address := ray.util.get_node_ip_address()):
        from uvos_stream.actors.loopback import bind_grpc_to_loopback

        bind_grpc_to_loopback(address)
