"""Tests of which worker errors count against a shard's retry budget."""

from uvos_stream.job.retries import RetryBudget, WorkerError

CRASH_ERROR = WorkerError("model", "the model crashed")


def create_node_error(node):
    return WorkerError("node", "its node was lost", node)


def test_retry_budget_is_per_shard_and_excludes_node_loss():
    budget = RetryBudget(max_retries=1)
    assert all(budget.record_failure(0, create_node_error("a")) for _ in range(5))
    assert [budget.record_failure(0, CRASH_ERROR) for _ in range(2)] == [True, False]
    assert budget.record_failure(1, CRASH_ERROR)


def test_hung_decoder_is_not_retried():
    assert not RetryBudget(max_retries=3).record_failure(0, WorkerError("hang", "no progress"))


def test_lost_nodes_are_counted_per_shard():
    budget = RetryBudget(max_retries=0)
    assert all(
        budget.record_failure(shard_index, create_node_error(str(shard_index)))
        for shard_index in range(10)
    )
    assert not budget.is_suspect(0)
    assert budget.record_failure(0, create_node_error("a"))
    assert budget.is_suspect(0)
    assert not budget.record_failure(0, create_node_error("b"))
