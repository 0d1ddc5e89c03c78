"""Dynamic batching: calls from many threads are grouped into batches that one thread runs."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import Any, NamedTuple

BatchFunction = Callable[[list[Any]], list[Any]]


class _QueueKey(NamedTuple):
    function: BatchFunction
    shape: Hashable
    is_expensive: bool


class _PendingCall(NamedTuple):
    item: Any
    future: Future[Any]
    waits_for_batch: bool
    """Whether the caller is a task of `map_batched`."""


class DynamicBatcher:
    """A scheduler that batches concurrent calls with the same function and input shape.

    A call from a `map_batched` task is delayed until every such task is blocked or finished. Any
    other call, such as a live stream's, runs without waiting for its batch to fill.
    """

    def __init__(self, max_batch_size: int) -> None:
        self.max_batch_size = max_batch_size
        self.queues: dict[_QueueKey, list[_PendingCall]] = {}
        self._condition = threading.Condition()
        self._thread_state = threading.local()
        self._running_task_count = 0
        """The number of `map_batched` tasks that are neither finished nor waiting for a batch."""
        threading.Thread(target=self._run_dispatch_loop, name="launcher", daemon=True).start()

    def map_batched[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield `function(item)` for `items` in order, running `max_batch_size` threads at once."""

        def run_task(item: T) -> R:
            self._thread_state.waits_for_batch = True
            try:
                return function(item)
            finally:
                self._add_running_tasks(-1)

        for chunk in batched(items, self.max_batch_size, strict=False):
            self._add_running_tasks(len(chunk))
            with ThreadPoolExecutor(len(chunk)) as pool:
                futures = [pool.submit(run_task, item) for item in chunk]
            yield from (future.result() for future in futures)

    def call_batched(
        self, function: BatchFunction, shape: Hashable, item: Any, *, is_expensive: bool = False
    ) -> Any:
        """Return `function([item])[0]`, possibly batched with other items of the same `shape`.

        Calls with `is_expensive` are dispatched last, so that their batches are as full as
        possible.
        """
        call = _PendingCall(item, Future(), getattr(self._thread_state, "waits_for_batch", False))
        with self._condition:
            self.queues.setdefault(_QueueKey(function, shape, is_expensive), []).append(call)
            self._add_running_tasks(-call.waits_for_batch)
        return call.future.result()

    def _add_running_tasks(self, delta: int) -> None:
        with self._condition:
            self._running_task_count += delta
            self._condition.notify()

    def _find_ready_queue(self) -> _QueueKey | None:
        """Return the key of the queue to dispatch next, or None if all queues should wait."""
        for key, calls in self.queues.items():
            if not all(call.waits_for_batch for call in calls):
                return key
        ready_keys = [] if self._running_task_count else self.queues
        return min(
            ready_keys, key=lambda key: (key.is_expensive, -len(self.queues[key])), default=None
        )

    def _run_dispatch_loop(self) -> None:
        while True:
            with self._condition:
                while not (key := self._find_ready_queue()):
                    self._condition.wait()
                queue = self.queues.pop(key)
                if remaining_calls := queue[self.max_batch_size :]:
                    self.queues[key] = remaining_calls
            self._run_batch(key.function, queue[: self.max_batch_size])

    def _run_batch(self, function: BatchFunction, calls: list[_PendingCall]) -> None:
        self._add_running_tasks(sum(call.waits_for_batch for call in calls))
        try:
            outputs = function([call.item for call in calls])
        except Exception as error:
            for call in calls:
                call.future.set_exception(error)
        else:
            for call, output in zip(calls, outputs, strict=True):
                call.future.set_result(output)
