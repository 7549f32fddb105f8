"""A request's states, and the one table of its legal transitions."""

from enum import StrEnum, auto


class State(StrEnum):
    QUEUED = auto()  # holds nothing on any worker
    PREFILLING = auto()
    PREFILLED = auto()  # has its KV on a prefill worker, and needs a place to decode
    TRANSFERRING = auto()
    DECODING = auto()
    YIELDING = auto()  # ordered out, and its worker has not yet confirmed
    PAUSED = auto()  # has its KV and no slot
    SWAPPED = auto()  # has its KV in host memory, or its engine keeps it without
    RESTORING = auto()
    ENDED = auto()


# Besides these, any live request may end, or lose its KV and be queued again.
TRANSITIONS: dict[State, dict[State, str]] = {
    State.QUEUED: {State.PREFILLING: "placed"},
    State.PREFILLING: {
        State.PREFILLED: "first token",
        State.DECODING: "first token, in place",
        State.YIELDING: "preempted",
    },
    State.PREFILLED: {
        State.TRANSFERRING: "handed off",
        State.DECODING: "worker lent",
        State.YIELDING: "preempted",
    },
    State.TRANSFERRING: {State.DECODING: "pulled", State.PAUSED: "destination lost"},
    State.DECODING: {State.YIELDING: "preempted"},
    State.YIELDING: {
        State.PAUSED: "pause or move",
        State.SWAPPED: "swap",
        State.QUEUED: "recompute",
    },
    State.PAUSED: {
        State.PREFILLING: "resumed",
        State.DECODING: "resumed",
        State.TRANSFERRING: "moved",
        State.YIELDING: "KV needed",
    },
    State.SWAPPED: {State.RESTORING: "resumed"},
    State.RESTORING: {State.DECODING: "restored"},
}

# The states in which a request needs room before it can go on.
WAITING = frozenset({State.QUEUED, State.PREFILLED, State.PAUSED, State.SWAPPED})


def is_legal(old: State, new: State) -> bool:
    return old in TRANSITIONS and (new in TRANSITIONS[old] or new in (State.QUEUED, State.ENDED))


def diagram() -> str:
    """The table in Mermaid, for the docs."""
    edges = [
        f"    {old} --> {new}: {label}"
        for old, targets in TRANSITIONS.items()
        for new, label in targets.items()
    ]
    first, last = f"    [*] --> {State.QUEUED}", f"    {State.DECODING} --> {State.ENDED}: finished"
    return "\n".join(["stateDiagram-v2", first, *edges, last])
