"""Assignment of streams to model replicas, and fair scheduling of their frames."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

from uvos_stream.live.request import FrameRequest, FrameResponse

POLL_INTERVAL_S = 1.0


class ReplicaLostError(Exception):
    """The replica died or was scaled down before it responded."""


class ReplicaPool(Protocol):
    """The interface to the model replicas, local or remote. Each has a `StreamSegmenter`."""

    async def poll_replicas(self, tracker_ids: set[str]) -> dict[str, int]:
        """Make all replicas retain only `tracker_ids`, and return their slot counts by name.

        Raises `TimeoutError` if a replica does not respond in time.
        """

    async def process_frame(
        self, replica: str, tracker_id: str, request: FrameRequest
    ) -> FrameResponse:
        """Process `request` with the tracker `tracker_id` on `replica`, and return the response."""


@dataclass(eq=False)
class Assignment:
    """The binding of a stream to a replica. Each assignment has a new tracker."""

    replica: str
    semaphore: asyncio.Semaphore
    tracker_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class StreamScheduler:
    """A scheduler that assigns each stream to one replica and serves their frames round-robin."""

    def __init__(self, replicas: ReplicaPool) -> None:
        self._replicas = replicas
        self._semaphores: dict[str, asyncio.Semaphore] = {}
        """One semaphore per responsive replica, with one permit per worker slot."""
        self._assignments: dict[str, Assignment] = {}
        self._poll_event = asyncio.Event()

    def __len__(self) -> int:
        """Return the number of responsive replicas."""
        return len(self._semaphores)

    async def watch_replicas(self) -> None:
        """Poll the pool for added and removed replicas until cancelled."""
        while True:
            with contextlib.suppress(TimeoutError):
                tracker_ids = {assignment.tracker_id for assignment in self._assignments.values()}
                slot_counts = await self._replicas.poll_replicas(tracker_ids)
                self._semaphores = {
                    name: self._semaphores.get(name) or asyncio.Semaphore(slot_count)
                    for name, slot_count in slot_counts.items()
                }
                self._poll_event.set()
            await asyncio.sleep(POLL_INTERVAL_S if self._semaphores else POLL_INTERVAL_S / 5)

    @contextlib.asynccontextmanager
    async def acquire_slot(self, video: str, can_migrate: bool) -> AsyncIterator[Assignment]:
        """Wait for a worker slot for one frame of `video`, and yield the stream's assignment.

        Migration discards the tracker's attention window, so the stream moves to a less loaded
        replica only if `can_migrate` is true.
        """
        while not self._semaphores:
            self._poll_event.clear()
            await self._poll_event.wait()
        assignment = self._assignments.get(video)
        target_replica = min(self._semaphores, key=self._count_streams)
        if (
            assignment is None
            or assignment.replica not in self._semaphores
            or (
                can_migrate
                and self._count_streams(assignment.replica)
                > self._count_streams(target_replica) + 1
            )
        ):
            assignment = self._assignments[video] = Assignment(
                target_replica, self._semaphores[target_replica]
            )
        async with assignment.semaphore:  # Waiters acquire it in FIFO order.
            yield assignment

    async def process_frame(self, assignment: Assignment, request: FrameRequest) -> FrameResponse:
        """Return the assigned replica's response to `request`. Call it inside `acquire_slot`."""
        if assignment.replica not in self._semaphores:
            raise ReplicaLostError
        try:
            return await self._replicas.process_frame(
                assignment.replica, assignment.tracker_id, request
            )
        except ReplicaLostError:
            self._semaphores.pop(assignment.replica, None)
            raise

    def remove_stream(self, video: str) -> None:
        """Remove the assignment of `video`. The next poll releases its tracker."""
        self._assignments.pop(video, None)

    def _count_streams(self, replica: str) -> int:
        return sum(assignment.replica == replica for assignment in self._assignments.values())
