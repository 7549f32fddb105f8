"""Usage that waits to be collected: totals, and parts of answers. See usage.proto."""

import heapq
import logging
import secrets
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from baton.v1 import usage_pb2 as pb
from scheduler_svc.server import limits
from scheduler_svc.server.usage.identity import Identity

log = logging.getLogger(__name__)

OTHER = "(other)"  # the tenant and the model of what finds no room among the totals

_PAGE_ENTRIES = 1024
_PAGE_BYTES = 2**20
_PART_BYTES = 512  # roughly what one takes beside its fingerprint


class Key(NamedTuple):
    day: str
    tenant: str
    model: str


@dataclass(slots=True)
class Total:
    key: Key
    cursor: int = 0  # of its last change
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def message(self) -> pb.UsageTotal:
        return pb.UsageTotal(
            **self.key._asdict(),
            requests=self.requests,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            output_tokens=self.output_tokens,
        )


@dataclass(slots=True)
class Part:
    """One call's part of an answer, which is usually all of it."""

    identity: Identity
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    low_bytes: bytes
    resumed_tokens: int | None
    choice: int | None
    complete: bool
    in_doubt: bool = False
    # These are set when it is counted.
    number: int = 0
    ended_s: float = 0.0
    total: Total | None = None

    @property
    def size_bytes(self) -> int:
        return _PART_BYTES + len(self.low_bytes)

    def message(self) -> pb.AnswerPart:
        assert self.total is not None
        tokens = (self.prompt_tokens, self.cached_tokens, self.output_tokens)
        return pb.AnswerPart(
            number=self.number,
            prompt_digest=self.identity.prompt_digest,
            answer_digest=self.identity.answer_digest,
            usage=Total(self.total.key, 0, 1, *tokens).message(),
            fingerprint=self.identity.fingerprint(self.low_bytes),
            resumed_tokens=self.resumed_tokens,
            choice=self.choice,
            complete=self.complete,
            in_doubt=self.in_doubt,
            ended_unix_ms=int(self.ended_s * 1000),
        )


class _Listed(NamedTuple):
    cursor: int
    part: Part


class UsageLog:
    """Each change moves the cursor on, so a collector can ask for what it has not seen."""

    def __init__(self) -> None:
        self.instance = secrets.token_hex(12)
        self.cursor = 0
        self._totals: OrderedDict[Key, Total] = OrderedDict()  # by their last change
        self._listed: deque[_Listed] = deque()
        self._listed_bytes = 0
        self._open: dict[Identity, Part] = {}  # the latest listed part that another may continue

    def count(self, tenant: str, model: str, part: Part, now_s: float) -> None:
        key = Key(_day(int(now_s // 86_400)), tenant, model)
        total = self._totals.get(key) or self._new_total(key)
        total.requests += 1
        total.prompt_tokens += part.prompt_tokens
        total.cached_tokens += part.cached_tokens
        total.output_tokens += part.output_tokens
        self.cursor = total.cursor = self.cursor + 1
        self._totals.move_to_end(total.key)
        part.number, part.ended_s, part.total = self.cursor, now_s, total

    def list_part(self, part: Part) -> None:
        """Tells collectors of a part that has been counted, and may be counted again."""
        self.cursor += 1
        self._listed.append(_Listed(self.cursor, part))
        self._listed_bytes += part.size_bytes
        if part.in_doubt or not part.complete:
            self._open[part.identity] = part
        while self._listed_bytes > limits.MAX_USAGE_PARTS_BYTES:
            oldest = self._listed.popleft().part
            self._listed_bytes -= oldest.size_bytes
            if self._open.get(oldest.identity) is oldest:
                del self._open[oldest.identity]

    def count_listed(self) -> int:
        return len(self._listed)

    def find_open(self, identity: Identity) -> Part | None:
        return self._open.get(identity)

    def since(self, cursor: int) -> pb.CollectUsageResponse:
        """The first page of changes. A part comes with its total, which it must never exceed."""

        def is_new(entry: Total | _Listed) -> bool:
            return entry.cursor > cursor

        totals = [*takewhile(is_new, reversed(self._totals.values()))]
        listed = [*takewhile(is_new, reversed(self._listed))]
        page = pb.CollectUsageResponse(instance=self.instance, cursor=self.cursor)
        changed: dict[Key, Total] = {}
        size_bytes = 0
        entries = heapq.merge(reversed(totals), reversed(listed), key=attrgetter("cursor"))
        for count, entry in enumerate(entries):
            assert isinstance(entry, Total | _Listed)
            if count == _PAGE_ENTRIES or size_bytes > _PAGE_BYTES:
                page.more, page.cursor = True, entry.cursor - 1
                break
            if isinstance(entry, _Listed):
                page.parts.append(entry.part.message())
                size_bytes += entry.part.size_bytes
            total = entry.part.total if isinstance(entry, _Listed) else entry
            assert total is not None
            changed[total.key] = total
        page.totals.extend(total.message() for total in changed.values())
        return page

    def _new_total(self, key: Key) -> Total:
        """A total of an earlier day can give way, since it will not change again."""
        if len(self._totals) >= limits.MAX_USAGE_TOTALS:
            if (oldest := next(iter(self._totals))).day < key.day:
                del self._totals[oldest]
            elif (key := Key(key.day, OTHER, OTHER)) not in self._totals:
                log.warning("too many tenants and models today, so more count as %s", OTHER)
        return self._totals.setdefault(key, Total(key))


@lru_cache(maxsize=2)
def _day(days_since_1970: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(days_since_1970 * 86_400))
