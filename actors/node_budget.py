"""The memory budget that limits which worker slots run on a node. It does not call Ray."""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from uvos_stream.actors.node_memory import NodeMemory

_RESTART_FACTOR = 1.5


class BudgetedSlot(Protocol):
    is_started: bool
    """Whether the slot's actors exist."""
    peak_span_bytes: int
    """The size of its largest span since it started. The allocator retains much freed memory."""

    @property
    def model_key(self) -> Hashable:
        """A key that is equal for slots that share a model actor."""


@dataclass(eq=False)
class NodeBudget[S: BudgetedSlot]:
    """The memory accounting for the worker slots on one node.

    `model_bytes` is the memory of an idle model actor, and `slot_bytes` is the memory of a slot's
    idle decode and CRF actors.

    The slots stay within `memory.available_bytes`. A single slot may use `memory.limit_bytes`,
    so that a job makes progress on a node that was busy when it was measured.
    """

    memory: NodeMemory
    model_bytes: int
    slot_bytes: int
    slots: list[S] = field(default_factory=list)

    @property
    def started_slots(self) -> list[S]:
        return [slot for slot in self.slots if slot.is_started]

    def can_fit_span(self, span_bytes: int) -> bool:
        """Return True if a single slot can run a span of `span_bytes`."""
        return self.model_bytes + self.slot_bytes + span_bytes <= self.memory.limit_bytes

    def compute_usage_bytes(self, slots: Collection[S], min_span_bytes: int = 0) -> int:
        """Return the bytes that `slots` use once each has run a span of `min_span_bytes`."""
        model_count = len({slot.model_key for slot in slots})
        span_bytes = sum(max(slot.peak_span_bytes, min_span_bytes) for slot in slots)
        return model_count * self.model_bytes + len(slots) * self.slot_bytes + span_bytes

    def can_start_slot(self, slot: S, span_bytes: int) -> bool:
        """Return True if `slot` and the started slots can all run spans of `span_bytes` at once."""
        slots = [*self.started_slots, slot]
        if len(slots) == 1:
            return self.can_fit_span(span_bytes)
        return self.compute_usage_bytes(slots, span_bytes) <= self.memory.available_bytes

    def plan_evictions(self, slot: S, span_bytes: int, idle_slots: Iterable[S]) -> list[S] | None:
        """Return which of `idle_slots` to stop so that `slot` can run a span of `span_bytes`.

        Return None if stopping all of them would not be enough.
        """
        if not self.can_fit_span(span_bytes):
            return None
        growth_bytes = max(span_bytes - slot.peak_span_bytes, 0)
        remaining_slots = set(self.started_slots)
        candidates = [idle_slot for idle_slot in idle_slots if idle_slot is not slot]
        evicted_slots = list[S]()
        while len(remaining_slots) > 1:
            if (
                self.compute_usage_bytes(remaining_slots) + growth_bytes
                <= self.memory.available_bytes
            ):
                break
            if not candidates:
                return None
            evicted_slots.append(candidates.pop())
            remaining_slots.remove(evicted_slots[-1])
        return evicted_slots

    def is_oversized(self, slot: S, span_bytes: int) -> bool:
        """Return True if `slot` retains far more than `span_bytes` while another slot is stopped.

        Restarting `slot` frees that memory.
        """
        is_large = slot.peak_span_bytes > _RESTART_FACTOR * (self.slot_bytes + span_bytes)
        return is_large and not all(node_slot.is_started for node_slot in self.slots)
