"""Weighted fair queueing within priorities."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sortedcontainers import SortedKeyList

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's requests at one priority. Within that, the least `served` flow goes first."""

    urgency: int
    serial: int
    served: float = 0.0  # the work that was done for it, over its weight


@dataclass(slots=True, eq=False)
class FlowQueue(Generic[T]):
    flow: Flow
    served: float  # the flow's, when this was last sorted
    items: "SortedKeyList[T, Any]"

    def rank(self) -> tuple[int, float, int]:
        return (self.flow.urgency, self.served, self.flow.serial)


class FairQueue(Generic[T]):
    """An item's `key`, its place within its flow, must not change while it is in here.

    A flow's `served` does change, with every token. It only grows, so it is enough to sort a flow
    again when it is met near the front with a stale one.
    """

    def __init__(self, key: Callable[[T], Any]) -> None:
        self.by_flow: dict[Flow, FlowQueue[T]] = {}
        self.in_order = SortedKeyList[FlowQueue[T], tuple[int, float, int]](key=FlowQueue.rank)
        self._key = key

    def __bool__(self) -> bool:
        return bool(self.by_flow)

    def __iter__(self) -> Iterator[T]:
        return (item for queue in self.in_order for item in queue.items)

    def add(self, flow: Flow, item: T) -> None:
        if flow not in self.by_flow:
            self.by_flow[flow] = FlowQueue(flow, flow.served, SortedKeyList(key=self._key))
            self.in_order.add(self.by_flow[flow])
        self.by_flow[flow].items.add(item)

    def remove(self, flow: Flow, item: T) -> None:
        queue = self.by_flow[flow]
        queue.items.remove(item)
        if not queue.items:
            self.in_order.remove(self.by_flow.pop(flow))

    def first(
        self, passed: Container[T] = (), blocks: Callable[[T], bool] | None = None
    ) -> T | None:
        """Leaves out the `passed` items, and the rest of a flow behind one that `blocks` it."""
        queues, index = self.in_order, 0
        while index < len(self.by_flow):
            queue = queues[index]
            if queue.served != queue.flow.served:
                del queues[index]
                queue.served = queue.flow.served
                queues.add(queue)
                continue
            for item in queue.items:
                if blocks and blocks(item):
                    break
                if item not in passed:
                    return item
            index += 1
        return None
