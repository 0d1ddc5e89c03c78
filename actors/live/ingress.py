"""The gateway deployment, whose single replica accepts all client and camera connections."""

import asyncio
import pickle
import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from uvos_stream.actors.live.base import prepare_replica
from uvos_stream.actors.live.camera_registry import CameraRegistry
from uvos_stream.actors.live.client import DeploymentClient
from uvos_stream.actors.live.proxy_guard import guard_proxies
from uvos_stream.actors.live.replica import ModelReplica, ServeReplicaPool
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.server.api import build_api
from uvos_stream.live.server.gateway import Gateway
from uvos_stream.live.server.listener import create_listener, create_web_server
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.web.guard import Token

_STATUS_POLL_INTERVAL_S = 2
"""Each call of `serve.status` takes 40 ms of CPU time."""


@serve.ingress()
class Ingress:
    """Runs the `Gateway` and its HTTP API.

    If `listen_address` is None, requests go through Serve's proxies, which adds 5 ms of CPU time to
    each frame.
    """

    async def __init__(  # type: ignore[misc]
        self,
        model_handle: DeploymentHandle,
        settings: ServeSettings,
        metadata: dict[str, str],
        token: Token,
        registry_handle: DeploymentHandle,
        listen_address: tuple[str, int] | None,
    ) -> None:
        registry = DeploymentClient[CameraRegistry](registry_handle)

        def save_cameras(cameras: dict[str, RtspAddress]) -> None:
            registry.submit_call(CameraRegistry.set_cameras, time.time_ns(), pickle.dumps(cameras))

        prepare_replica()
        if pickled_cameras := await registry.submit_call(CameraRegistry.get_cameras):
            cameras = pickle.loads(pickled_cameras)
        else:
            cameras = {
                name: RtspAddress.from_url(url) for name, url in settings.cameras.pull.items()
            }
        replica_pool = ServeReplicaPool(DeploymentClient[ModelReplica](model_handle))
        self._gateway = Gateway(settings, metadata, replica_pool, cameras, save_cameras)
        self._api = build_api(self._gateway, token)
        self._shutdown_task = asyncio.create_task(self._close_on_shutdown())
        self._server_task = asyncio.create_task(
            create_web_server(self._api).serve([create_listener(*listen_address)])
            if listen_address
            else guard_proxies()
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._api

    async def is_ready(self) -> bool:
        return bool(self._gateway.scheduler)

    async def close(self) -> None:
        await self._gateway.close()
        self._server_task.cancel()

    async def _close_on_shutdown(self) -> None:
        """Close the gateway as soon as Serve starts to stop this replica.

        Serve calls `__del__` only after all sockets have closed.
        """
        while await asyncio.to_thread(_is_any_gateway_stopping):  # Skip the previous replica.
            await asyncio.sleep(_STATUS_POLL_INTERVAL_S)
        while not await asyncio.to_thread(_is_any_gateway_stopping):
            await asyncio.sleep(_STATUS_POLL_INTERVAL_S)
        await self.close()

    async def __del__(self) -> None:
        await self.close()


def _is_any_gateway_stopping() -> bool:
    context = serve.get_replica_context()
    try:
        application = serve.status().applications[context.app_name]
        if application.status == "DELETING":
            return True
        return bool(application.deployments[context.deployment].replica_states.get("STOPPING"))
    except RayError, KeyError:  # Serve's controller is restarting.
        return False
