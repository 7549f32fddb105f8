"""What has been ordered in one epoch, and so what the worker may report."""

from collections import deque
from collections.abc import Sequence

from baton.conformance.results import Violation
from baton.conformance.state.attempt import (
    KIND_NAMES,
    PAUSED,
    PREFILLED,
    PULLED,
    SWAPPED_IN,
    SWAPPED_OUT,
    Attempt,
)
from baton.conformance.state.cache import Copies, ServerCache
from baton.conformance.state.own_requests import OwnRequests
from baton.v1 import worker_pb2 as pb

_ANSWERS = {"pause": PAUSED, "swap_out": SWAPPED_OUT, "swap_in": SWAPPED_IN}


class EpochState:
    def __init__(self, hello: pb.Hello, known: dict[int, Attempt]) -> None:
        """`known` has every attempt that has been made up, also for earlier epochs."""
        self.hello = hello
        self.report_steps = 0  # as Welcome said
        self.placed: dict[int, Attempt] = {}
        self.batches: deque[pb.Batch] = deque()  # not yet reported
        self.batches_done: list[pb.BatchDone] = []
        self.own = OwnRequests()
        self.copies = Copies()
        self.server_cache = ServerCache()
        self._known = known

    def live(self) -> list[Attempt]:
        return [attempt for attempt in self.placed.values() if not attempt.ended]

    def apply_orders(self, orders: Sequence[pb.Order]) -> None:
        """The orders of one message apply together, so only each attempt's last grant counts."""
        grants: dict[int, int] = {}
        for order in orders:
            match kind := order.WhichOneof("order"):
                case "place":
                    attempt = self.placed[order.place.attempt] = self._known[order.place.attempt]
                    attempt.awaits = PREFILLED if order.place.hand_off else None
                case "batch":
                    self.batches.append(order.batch)
                case "grants":
                    for id, position in zip(
                        order.grants.attempts, order.grants.positions, strict=True
                    ):
                        grants[id] = position
                        self._known[id].revoked_by = "" if position else "a grant of 0"
                case "pull":
                    self._known[order.pull.attempt].awaits = PULLED
                case "pause" | "swap_out" | "swap_in":
                    attempt = self._known[getattr(order, kind)]
                    attempt.awaits = _ANSWERS[kind]
                    if kind != "swap_in":
                        grants[attempt.id], attempt.revoked_by = 0, kind
                case "release":
                    self._known[order.release].releasing = True
                case "copy_blocks":
                    self.copies.ordered[order.copy_blocks.id] = order.copy_blocks
        for id, position in grants.items():
            self._known[id].grant = max(self._known[id].grant, position)

    def find(self, id: int, what: str) -> Attempt:
        """The live attempt for which `what` is reported. Raises Violation."""
        attempt = self.placed.get(id)
        if attempt and not attempt.ended:
            return attempt
        if attempt:
            ending = KIND_NAMES[attempt.updates[-1].kind]
            raise Violation(
                f"It reported {what} for {attempt} after {ending}. Nothing follows an attempt's "
                "ending, and orders that cross it are ignored."
            )
        if id in self._known:
            raise Violation(
                f"It reported {what} for attempt {id}, which is of an earlier stream. When a "
                "stream ends, drop every sequence and every report not yet sent."
            )
        rounded = any(float(known) == float(id) for known in self.placed)
        hint = " It looks rounded: an attempt needs all 64 bits, which a double lacks." * rounded
        raise Violation(f"It reported {what} for attempt {id}, which was never placed.{hint}")
