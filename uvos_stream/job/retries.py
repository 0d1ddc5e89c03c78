"""The retry policy for worker failures."""

from collections import Counter, defaultdict

MAX_LOST_NODES = 3


class WorkerError(Exception):
    """A possibly transient failure of a worker call. `kind` is its label in the metrics."""

    def __init__(self, kind: str, cause: str, node: str | None = None) -> None:
        super().__init__(kind, cause, node)
        self.kind = kind
        self.cause = cause
        self.node = node

    def __str__(self) -> str:
        return self.cause


class RetryBudget:
    """The failure counts of one video, by shard index."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._failure_counts = Counter[int]()
        self._lost_nodes = defaultdict[int, set[str | None]](set)

    def record_failure(self, shard_index: int, error: WorkerError) -> bool:
        """Count `error` against the shard at `shard_index`, and return True if it may be retried.

        >>> budget = RetryBudget(max_retries=0)
        >>> budget.record_failure(0, WorkerError("node", "its node was lost", "7f3a"))
        True
        """
        if error.kind == "node":
            self._lost_nodes[shard_index].add(error.node)
            return len(self._lost_nodes[shard_index]) < MAX_LOST_NODES
        self._failure_counts[shard_index] += 1
        return error.kind != "hang" and self._failure_counts[shard_index] <= self._max_retries

    def is_suspect(self, shard_index: int) -> bool:
        """Return True if one more lost node on the shard at `shard_index` would fail the video."""
        return len(self._lost_nodes[shard_index]) >= MAX_LOST_NODES - 1
