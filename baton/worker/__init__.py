"""The worker SDK: subclass `Engine`, pass it to `serve`, and it joins a scheduler."""

from baton.worker.engine import (
    Commit,
    Engine,
    InvalidRequest,
    Output,
    SequenceError,
    Work,
    shape_of,
)
from baton.worker.sequence import Sequence
from baton.worker.serving import serve
from baton.worker.tiers import BlockCopy, CacheTiers

__all__ = [
    "BlockCopy",
    "CacheTiers",
    "Commit",
    "Engine",
    "InvalidRequest",
    "Output",
    "Sequence",
    "SequenceError",
    "Work",
    "serve",
    "shape_of",
]
