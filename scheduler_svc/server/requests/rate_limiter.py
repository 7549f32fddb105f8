"""Holds tenants' requests to their rate limits, over all models. See docs/rate-limits.md."""

import asyncio
from array import array
from time import monotonic

from grpc import StatusCode

from baton.text.lanes import BYTES_PER_TOKEN
from baton.v1.scheduler_pb2 import Chat
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server import limits
from scheduler_svc.server.errors import Refusal, Status, invalid
from scheduler_svc.server.rates.accounts import Account
from scheduler_svc.server.rates.charge import Charge
from scheduler_svc.server.rates.groups import Group
from scheduler_svc.server.rates.receipts import Receipt, Receipts
from scheduler_svc.server.rates.turns import Cost
from scheduler_svc.server.requests.params import Passthrough, Prompt, prompt_bytes
from scheduler_svc.server.requests.pending import End
from scheduler_svc.server.requests.request import ServerRequest

SETTLE_EVERY_S = 0.5

_SLICE_REQUESTS = 2048  # that are settled before everything else on the loop gets a turn
_LEAST_BATCH_LINES = 4  # whose answers fit a small limit together


class RateLimiter:
    def __init__(self, settings: CoreSettings, end: End) -> None:
        self.accounts: dict[str, Account] = {}  # only of tenants that a configuration has limited
        self._end = end
        self._live: dict[ServerRequest, Charge] = {}
        self._receipts = Receipts()
        self.reconfigure(settings)

    def reconfigure(self, settings: CoreSettings) -> None:
        now_s = monotonic()
        for tenant in {*self.accounts, *settings.tenants}:
            account = self.accounts.pop(tenant, None) or Account(tenant)
            account.set_limits(settings.tenant(tenant), now_s)
            if account.is_limited or not account.is_empty(now_s):
                self.accounts[tenant] = account

    def admit(self, request: ServerRequest) -> None:
        """For a request whose tenant has an account. Raises Refusal."""
        params, prompt = request.params, request.prompt
        if not (account := self.accounts[params.tenant]).is_limited:
            return
        fingerprint, receipt = _fingerprint(request), None
        if params.resume:
            receipt = self._receipts.find(request.key, fingerprint, params.resume.token_ids)
        charge = Charge(account, params.batch_id, fingerprint, monotonic(), receipt)
        charge.resumes = receipt.resumes + 1 if receipt else 0
        if request.group:
            _check_group(request, charge, request.group)
        if isinstance(prompt, array):
            _admit_counted(request, charge, len(prompt))
        elif isinstance(prompt, Passthrough):
            _admit_estimated(request, charge, prompt.prompt_tokens)
            _end_turn(request, charge)
        else:
            _admit_estimated(request, charge, prompt_bytes(prompt) // BYTES_PER_TOKEN + 1)
            request.readmit = self._readmit
        request.charge = self._live[request] = charge

    def ended(self, request: ServerRequest, status: Status) -> None:
        """For a request that has a charge, while it still has its prompt."""
        charge = self._live.pop(request)
        charge.reserve(0)
        if _was_served(request, status):
            self._receipts.discard(request.key)
            if charge.receipt and not charge.receipt.agrees_with(_answer_of(request)):
                charge.receipt = None  # it was another answer after all
            output_tokens = max(request.output_tokens, charge.output_tokens)
            charge.settle(request.prompt_tokens + output_tokens, monotonic())
        elif not charge.was_cut_off:
            charge.refund(monotonic())

    def keep_receipt(self, request: ServerRequest, charge: Charge) -> None:
        """For a request that has ended, and whose client may not know. One that is unpaid, or
        whose output could not be told from another answer's, gets none.
        """
        earlier, answer = charge.receipt, _answer_of(request)
        is_opaque = request.reply is not None and not request.reply.resumable
        if not (earlier or charge.paid.requests) or (is_opaque and request.output_tokens):
            return
        if earlier:
            answer = max(answer, earlier.token_ids, key=len)
        receipt = Receipt(charge.fingerprint, answer, charge.paid_tokens, charge.resumes)
        self._receipts.keep(request.key, receipt, monotonic())

    def charge_output(self, request: ServerRequest) -> None:
        """Charges what has been written so far, if the request is live and limited."""
        charge = self._live.get(request)
        if charge and request.output_tokens > charge.output_tokens:
            charge.advance(request.output_tokens, monotonic())

    async def keep_settled(self) -> None:
        """Charges answers as they are written, with no work for each token."""
        while True:
            await asyncio.sleep(SETTLE_EVERY_S)
            self._receipts.expire(monotonic())
            for number, request in enumerate(list(self._live), 1):
                self.charge_output(request)
                if number % _SLICE_REQUESTS == 0:
                    await asyncio.sleep(0)

    def _readmit(self, request: ServerRequest) -> bool:
        try:
            _admit_counted(request, self._live[request], request.prompt_tokens)
        except Refusal as refused:
            self._end(request, refused.status)
        return request.status is None


def _admit_counted(request: ServerRequest, charge: Charge, prompt_tokens: int) -> None:
    limit = charge.account.tokens_per_minute
    if limit and prompt_tokens > max(limit, charge.receipt.paid_tokens if charge.receipt else 0):
        raise invalid(
            f"the prompt has {prompt_tokens:,} tokens, and tenant {request.params.tenant!r} has a "
            f"tokens_per_minute of {limit:,}; send a shorter prompt, or have the limit raised"
        )
    _admit(request, charge, prompt_tokens)
    _end_turn(request, charge)


def _admit_estimated(request: ServerRequest, charge: Charge, prompt_tokens: int) -> None:
    """An estimate never refuses a request for good, nor one that has been paid for."""
    limit = charge.account.tokens_per_minute or prompt_tokens
    _admit(request, charge, 0 if charge.receipt else min(prompt_tokens, limit))


def _admit(request: ServerRequest, charge: Charge, prompt_tokens: int) -> None:
    charge.output_tokens = request.output_tokens  # those that it was resumed with
    charge.admit(prompt_tokens, _reserved_tokens(request, charge), monotonic())


def _end_turn(request: ServerRequest, charge: Charge) -> None:
    """A batch keeps its turn until no choice of the line can be refused any more."""
    if group := request.group:
        group.admitted += 1
    if not group or group.admitted == group.requests:
        charge.account.turns.end_turn(charge.batch_id)


def _check_group(request: ServerRequest, charge: Charge, group: Group) -> None:
    """Otherwise each retry would be charged for the choices that fit, and fail on the rest."""
    if not group.is_checked:
        group.is_checked = True
        reserved_tokens = group.requests * _reserved_tokens(request, charge)
        cost = Cost(group.requests, group.prompt_tokens + reserved_tokens)
        try:
            charge.account.check_choices_can_fit(cost)
            charge.account.check(cost, charge.batch_id, monotonic())
        except Refusal as refused:
            group.refusal = refused.status
    if group.refusal:
        raise Refusal(group.refusal)


def _reserved_tokens(request: ServerRequest, charge: Charge) -> int:
    """A batch has lines enough to overrun any limit with their answers, so they reserve some."""
    if not (charge.is_batch and (limit := charge.account.tokens_per_minute)):
        return 0
    most = min(limits.MAX_RESERVED_ANSWER_TOKENS, limit // _LEAST_BATCH_LINES)
    if group := request.group:
        most = min(most, max(0, limit - group.prompt_tokens) // group.requests)
    return min(request.params.max_tokens or most, most)


def _was_served(request: ServerRequest, status: Status) -> bool:
    """Whether a worker took it on, and did not refuse it."""
    if request.core_request is None or not request.core_request.started:
        return False
    if request.reply is not None and request.reply.is_error:
        return False
    resumed_tokens = len(request.params.resume.token_ids) if request.params.resume else 0
    return status.code is not StatusCode.INVALID_ARGUMENT or request.output_tokens > resumed_tokens


def _answer_of(request: ServerRequest) -> "array[int]":
    """Empty for a passthrough that is not resumable."""
    if request.reply is not None:
        return request.reply.token_ids
    if request.core_request:
        return request.core_request.output
    return request.params.resume.token_ids if request.params.resume else array("i")


def _fingerprint(request: ServerRequest) -> int:
    """Python's hash has a secret key in each process, so a caller cannot aim at a collision."""
    params = request.params
    asked = (params.model, params.batch_id, params.max_tokens, params.encoder_spans)
    return hash((_hashable(request.prompt), asked))


def _hashable(prompt: Prompt) -> object:
    if isinstance(prompt, array):
        return prompt.tobytes()
    return prompt.SerializeToString() if isinstance(prompt, Chat) else prompt
