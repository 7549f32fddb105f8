"""What one call's request has cost its tenant so far."""

from dataclasses import dataclass

from baton.v1.scheduler_pb2 import RateLimits
from scheduler_svc.server.rates.accounts import MINUTE_S, Account
from scheduler_svc.server.rates.receipts import Receipt
from scheduler_svc.server.rates.turns import Cost

_NOTHING = Cost()


@dataclass(slots=True, eq=False)
class Charge:
    account: Account
    batch_id: str  # empty if it is no line of a batch
    fingerprint: int
    began_s: float
    receipt: Receipt | None  # of the call that this one resumes
    resumes: int = 0  # that were admitted on a receipt, even if they then wrote another answer
    paid: Cost = _NOTHING
    reserved_tokens: int = 0
    prompt_tokens: int = 0  # as it was admitted, which may be an estimate
    output_tokens: int = 0  # as last charged
    was_cut_off: bool = False
    rate_limits: RateLimits | None = None  # as they were once it was admitted

    @property
    def is_batch(self) -> bool:
        return bool(self.batch_id)

    @property
    def paid_tokens(self) -> int:
        """With those of the calls that it resumes."""
        return self.paid.tokens + (self.receipt.paid_tokens if self.receipt else 0)

    def admit(self, prompt_tokens: int, answer_tokens: int, now_s: float) -> None:
        """Pays for the prompt and the output so far, and reserves `answer_tokens` more.

        It may be called again with a better count. Raises Refusal, and has then cost nothing.
        """
        self.prompt_tokens, tokens = prompt_tokens, prompt_tokens + self.output_tokens
        if max(self._unpaid(tokens)) > 0:
            self.refund(now_s)
            self.reserve(0)
            self.began_s, due = now_s, self._unpaid(tokens)
            self.account.check(Cost(due.requests, due.tokens + answer_tokens), self.batch_id, now_s)
        self.settle(tokens, now_s)
        self.reserve(answer_tokens)
        self.rate_limits = self.account.report(self.is_batch, now_s)

    def advance(self, output_tokens: int, now_s: float) -> None:
        """Pays for an answer that has grown to that length."""
        self.reserve(max(0, self.reserved_tokens - (output_tokens - self.output_tokens)))
        self.output_tokens = output_tokens
        self.settle(self.prompt_tokens + output_tokens, now_s)

    def settle(self, tokens: int, now_s: float) -> None:
        """Pays for `tokens` in all, whether or not there is room."""
        self._pay(self._unpaid(tokens), now_s)

    def refund(self, now_s: float) -> None:
        self._pay(Cost(-self.paid.requests, -self.paid.tokens), now_s)

    def reserve(self, tokens: int) -> None:
        self.account.reserve_for_batch(self.batch_id, tokens - self.reserved_tokens)
        self.reserved_tokens = tokens

    def _unpaid(self, tokens: int) -> Cost:
        due = (
            Cost(0, max(0, tokens - self.receipt.paid_tokens)) if self.receipt else Cost(1, tokens)
        )
        return Cost(due.requests - self.paid.requests, due.tokens - self.paid.tokens)

    def _pay(self, more: Cost, now_s: float) -> None:
        self.paid = Cost(self.paid.requests + more.requests, self.paid.tokens + more.tokens)
        if now_s - self.began_s > MINUTE_S:
            # What was paid has drained by now, so a refund would come out of newer requests' use.
            more = Cost(max(0, more.requests), max(0, more.tokens))
        self.account.add(more, self.is_batch, now_s)
