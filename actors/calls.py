"""Type-checked remote calls to Ray actors, with hang detection and error translation."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Concatenate, Literal, Protocol, cast

import ray
from ray.exceptions import RayError, RayTaskError

from uvos_stream.errors import UvosError
from uvos_stream.job.retries import WorkerError
from uvos_stream.storage import heartbeat
from uvos_stream.storage.store import OutageError

type ActorRole = Literal["decoder", "model", "CRF"]

_COMPUTE_TIMEOUT_FACTOR = 10
"""The hang timeout of model and CRF actors, as a multiple of `workers.hang_s`."""


class ObjectRef[T](Protocol):
    """A `ray.ObjectRef` to a value of type `T`. Ray's own types are `Any`, as mypy skips Ray."""

    def __await__(self) -> Generator[Any, None, T]: ...


class HeartbeatActor(Protocol):
    """An actor that reports whether its running calls are making progress."""

    def get_heartbeat_age(self, slot_index: int) -> float: ...


class ActorClient[A]:
    """A Ray actor handle whose calls mypy checks against the actor's class, `A`."""

    def __init__(self, handle: ray.actor.ActorHandle) -> None:
        self.handle = handle

    def submit_call[**P, R](
        self, method: Callable[Concatenate[A, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> ObjectRef[R]:
        """Submit a call of `method`, such as `DecodeActor.read_chunk`, and return its reference."""
        return getattr(self.handle, method.__name__).remote(*args, **kwargs)


def put_object[T](value: T) -> ObjectRef[T]:
    """Copy `value` to Ray's object store, and return its reference."""
    return ray.put(value)


def to_call_argument[T](reference: ObjectRef[T]) -> T:
    """Return `reference` typed as its value, for use as an argument of a remote call.

    Ray replaces a reference with its value before it invokes the method.
    """
    return cast(T, reference)


def create_crash_error(role: ActorRole) -> WorkerError:
    return WorkerError(role, f"the {role} crashed, or ran out of memory")


async def wait_for_result[T](
    role: ActorRole,
    actor: ActorClient[HeartbeatActor],
    result_ref: ObjectRef[T],
    hang_s: float,
    slot_index: int = 0,
) -> T:
    """Return the value of `result_ref`, waiting for as long as `actor` records heartbeats.

    An actor that hangs or raises an unexpected exception is killed so that Ray restarts it, because
    some CUDA errors leave the GPU unusable for the rest of the process's lifetime.

    Raises:
        UvosError: The actor raised it.
        WorkerError: The call failed for any other reason, or a bucket is unavailable.
    """
    timeout_s = hang_s if role == "decoder" else _COMPUTE_TIMEOUT_FACTOR * hang_s
    future = asyncio.ensure_future(result_ref)
    try:
        while not (await asyncio.wait([future], timeout=hang_s / 2))[0]:
            # A model actor that is waiting for its decoder or CRF actor is not hung.
            heartbeat.record_heartbeat()
            try:
                age_ref = actor.submit_call(HeartbeatActor.get_heartbeat_age, slot_index)
                heartbeat_age_s = await asyncio.wait_for(age_ref, timeout_s)
            except TimeoutError:
                heartbeat_age_s = timeout_s
            if heartbeat_age_s >= timeout_s and not future.done():
                ray.kill(actor.handle, no_restart=False)
                kind = "hang" if role == "decoder" else role
                raise WorkerError(kind, f"the {role} made no progress for {timeout_s:g} s")
        return future.result()
    except RayTaskError as error:
        if isinstance(error.cause, OutageError):
            raise WorkerError("bucket", str(error.cause)) from error
        if isinstance(error.cause, UvosError | WorkerError):
            raise error.cause from None
        ray.kill(actor.handle, no_restart=False)
        first_line = f"{type(error.cause).__name__}: {error.cause}".partition("\n")[0]
        raise WorkerError("error", f"the {role} raised {first_line}") from error
    except RayError as error:
        raise create_crash_error(role) from error
    finally:
        future.cancel()
