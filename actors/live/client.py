"""Type-checked calls to Ray Serve deployments."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any, Concatenate, Protocol

from ray.serve.handle import DeploymentHandle


class DeploymentResponse[T](Protocol):
    """Serve's `DeploymentResponse` for a method that returns `T`."""

    def __await__(self) -> Generator[Any, None, T]: ...

    def result(self, *, timeout_s: float | None = None) -> T: ...


class BroadcastResponse[T](Protocol):
    """Serve's response to a call that it sends to every replica of a deployment."""

    async def results_async(
        self, *, timeout_s: float, return_exceptions: bool
    ) -> list[T | Exception]: ...


class DeploymentClient[D]:
    """A Serve handle whose calls mypy checks against the deployment's class, `D`."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    def bind_method[**P, R](
        self, method: Callable[Concatenate[D, P], Awaitable[R]], **handle_options: object
    ) -> Callable[P, DeploymentResponse[R]]:
        """Return a function that calls `method` remotely through a handle with `handle_options`."""
        return self._handle.options(method_name=method.__name__, **handle_options).remote

    def submit_call[**P, R](
        self, method: Callable[Concatenate[D, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs
    ) -> DeploymentResponse[R]:
        """Call `method` on one replica, and return its pending response."""
        return self.bind_method(method)(*args, **kwargs)

    def broadcast_call[**P, R](
        self, method: Callable[Concatenate[D, P], Awaitable[R]], *args: P.args, **kwargs: P.kwargs
    ) -> BroadcastResponse[R]:
        """Call `method` on every replica, and return their pending responses."""
        return self._handle.broadcast(method.__name__, *args, **kwargs)
