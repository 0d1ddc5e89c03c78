"""Runs the Serve application for the duration of a command or a `with` block."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from io import StringIO

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from uvos_stream.actors.cluster import connect_cluster, resolve_cluster_address
from uvos_stream.actors.live.app import LOGGING_CONFIG, SHUTDOWN_TIMEOUT_S, bind_application
from uvos_stream.actors.live.client import DeploymentClient
from uvos_stream.actors.live.ingress import Ingress
from uvos_stream.errors import UsageError, UvosError
from uvos_stream.live.recording.recorder import Recorder
from uvos_stream.live.server.listener import create_listener
from uvos_stream.live.server.preflight import check_settings
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.models.load import prepare_model
from uvos_stream.web.guard import Token

_INLINE_FRAMES_CONFIG = {"max_direct_call_object_size": 1 << 20}
"""Passing a JPEG frame inline in the call is cheaper than passing it through the object store."""


@contextmanager
def run_server(
    settings: ServeSettings, host: str, port: int, token: Token, address: str | None = None
) -> Iterator[None]:
    """Run the live server on `host`:`port`, on the cluster at `address` or on a private one.

    Entering the context blocks until a frame can be served. Leaving it blocks until every recorded
    row has been written.
    """
    is_local = resolve_cluster_address(address) is None
    if is_local:
        _check_port(host, port)
    access = settings.access.model_copy(update={"hosts": (*settings.access.hosts, host)})
    checked_settings = check_settings(settings.model_copy(update={"access": access}))
    if is_local:
        prepare_model(checked_settings.model, settings)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        with (
            ExitStack() as outer_stack,
            connect_cluster(address, _system_config=_INLINE_FRAMES_CONFIG),
        ):
            if not is_local and ((status := serve.status()).proxies or status.applications):
                # `serve.shutdown` would stop the cluster's other applications too.
                raise UsageError("Serve already runs on that cluster. Use `serve deploy` there.")
            try:
                serve.start(proxy_location="Disabled", logging_config=LOGGING_CONFIG)
                ingress = _deploy_application(
                    bind_application(checked_settings, token, (host, port))
                )
                try:
                    yield
                finally:
                    with suppress(RayError, RayServeException, TimeoutError):
                        ingress.submit_call(Ingress.close).result(timeout_s=SHUTDOWN_TIMEOUT_S)
            finally:
                # Ray prints the shutdown of the actors as errors.
                outer_stack.enter_context(redirect_stdout(StringIO()))
                serve.shutdown()  # Otherwise Serve's threads in this process outlive the cluster.
    finally:
        if is_local and checked_settings.settings.record.out:
            # Commit any rows that a killed gateway left in the spool.
            Recorder(checked_settings.settings.record.out).close()


def _deploy_application(application: serve.Application) -> DeploymentClient[Ingress]:
    """Deploy `application`, wait until a model replica is ready, and return the ingress client."""
    try:
        ingress = DeploymentClient[Ingress](serve.run(application, name="uvos"))
    except RuntimeError as error:
        raise UvosError(f"The server could not start. {error}") from error
    while not ingress.submit_call(Ingress.is_ready).result():
        time.sleep(0.1)
    return ingress


def _check_port(host: str, port: int) -> None:
    try:
        create_listener(host, port).close()
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise UsageError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
