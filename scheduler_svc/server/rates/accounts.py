"""One tenant's use of `requests_per_minute` and `tokens_per_minute`."""

from math import ceil, floor
from typing import NamedTuple

from grpc import StatusCode

from baton.v1.scheduler_pb2 import RateLimit, RateLimits
from scheduler_svc.core.settings import TenantSettings
from scheduler_svc.server import limits
from scheduler_svc.server.errors import Refusal, Status, invalid
from scheduler_svc.server.rates.turns import BatchTurns, Cost

MINUTE_S = 60.0

_ROUNDING = 1e-6
_HIGHEST_LIMIT = 2**53  # a float counts exactly up to here, and no tenant gets near it


class Bucket:
    """A leaky bucket: what was used drains at the limit's rate. It may be over its limit."""

    __slots__ = ("_at_s", "_per_minute", "_used", "limit", "reserved")

    def __init__(self) -> None:
        self.limit: int | None = None
        self.reserved = 0  # for answers that are still to be written. It does not drain.
        self._per_minute = 0  # the last limit, so that it drains while there is none
        self._used = self._at_s = 0.0

    def used(self, now_s: float) -> float:
        return max(0.0, self._used - (now_s - self._at_s) * self._per_minute / MINUTE_S)

    def add(self, amount: int, now_s: float) -> None:
        if amount and self.limit:
            self._used, self._at_s = max(0.0, self.used(now_s) + amount), now_s

    def set_limit(self, limit: int | None, now_s: float) -> None:
        limit = limit and min(limit, _HIGHEST_LIMIT)
        self._used, self._at_s, self.limit = self.used(now_s), now_s, limit
        if limit:
            if self._used:  # or a minute's use of a high limit would take hours at a low one
                self._used = min(self._used, limit * max(1.0, self._used / self._per_minute))
            self._per_minute = limit

    def wait_s(self, amount: int, ahead: int, now_s: float) -> float:
        """Until it has room beside `ahead` more. An amount over the limit needs an empty bucket."""
        if not (amount and self.limit):
            return 0.0
        excess = self.used(now_s) + self.reserved + ahead + min(amount, self.limit) - self.limit
        return excess * MINUTE_S / self.limit if excess > _ROUNDING else 0.0

    def report(self, now_s: float) -> RateLimit | None:
        if not self.limit:
            return None
        used = self.used(now_s) + self.reserved
        remaining = min(max(0, floor(self.limit - used + _ROUNDING)), self.limit)
        reset_ms = used * MINUTE_S * 1000 / self.limit
        return RateLimit(limit=self.limit, remaining=remaining, reset_ms=reset_ms)


class Buckets(NamedTuple):
    requests: Bucket
    tokens: Bucket


class Account:
    """A batch's lines must fit beside all that the tenant has used, and its other requests only
    beside each other. So a batch gets what they leave, and never causes their refusal.
    """

    def __init__(self, tenant: str) -> None:
        self.turns = BatchTurns()
        self._tenant = tenant
        self._all = Buckets(Bucket(), Bucket())
        self._others = Buckets(Bucket(), Bucket())

    @property
    def is_limited(self) -> bool:
        return bool(self._all.requests.limit or self._all.tokens.limit)

    @property
    def tokens_per_minute(self) -> int | None:
        return self._all.tokens.limit

    def is_empty(self, now_s: float) -> bool:
        return not any(bucket.used(now_s) for bucket in self._all)

    def set_limits(self, settings: TenantSettings, now_s: float) -> None:
        for requests, tokens in (self._all, self._others):
            requests.set_limit(settings.requests_per_minute, now_s)
            tokens.set_limit(settings.tokens_per_minute, now_s)

    def add(self, cost: Cost, is_batch: bool, now_s: float) -> None:
        """A negative cost is a refund."""
        for requests, tokens in (self._all,) if is_batch else (self._all, self._others):
            requests.add(cost.requests, now_s)
            tokens.add(cost.tokens, now_s)

    def reserve_for_batch(self, batch_id: str, tokens: int) -> None:
        if tokens:
            self._all.tokens.reserved += tokens
            self.turns.reserve(batch_id, tokens)

    def check_choices_can_fit(self, cost: Cost) -> None:
        """Raises Refusal if no wait would make room for them."""
        for name, bucket, amount in zip(Cost._fields, self._all, cost, strict=True):
            if bucket.limit and amount > bucket.limit:
                raise invalid(
                    f"the {cost.requests:,} choices need {amount:,} {name}, and tenant "
                    f"{self._tenant!r} has a {name}_per_minute of {bucket.limit:,}; ask for fewer"
                )

    def check(self, cost: Cost, batch_id: str, now_s: float) -> None:
        """Raises Refusal if there is no room for it now."""
        buckets = self._all if batch_id else self._others
        ahead = self.turns.ahead_of(batch_id, now_s) if batch_id else Cost()
        waits_s = [bucket.wait_s(cost[at], ahead[at], now_s) for at, bucket in enumerate(buckets)]
        if not (wait_s := max(waits_s)):
            return
        at = waits_s.index(wait_s)
        if batch_id:
            wait_s = min(wait_s, limits.MAX_BATCH_RETRY_S)  # those ahead of it may never come back
            self.turns.wait(batch_id, cost, buckets.tokens.limit or 0, now_s + wait_s)
        wait_ms = ceil(wait_s * 1000)
        message = (
            f"tenant {self._tenant!r} has reached its {Cost._fields[at]}_per_minute of "
            f"{buckets[at].limit:,}, and this needs {cost[at]:,}; retry in {wait_ms / 1000:g} s"
        )
        code, report = StatusCode.RESOURCE_EXHAUSTED, self.report(bool(batch_id), now_s)
        raise Refusal(Status(code, message, retry_after_ms=wait_ms, rate_limits=report))

    def report(self, is_batch: bool, now_s: float) -> RateLimits:
        requests, tokens = self._all if is_batch else self._others
        return RateLimits(requests=requests.report(now_s), tokens=tokens.report(now_s))
