"""Accepts requests, and refuses those that can never finish or for which the queue is too long."""

from collections.abc import Iterator
from itertools import islice
from math import ceil, inf

from scheduler_svc.core.books import Books
from scheduler_svc.core.messages import Feature
from scheduler_svc.core.reasons import Cause, Wait
from scheduler_svc.core.request import Outcome, Request
from scheduler_svc.core.settings import Targets
from scheduler_svc.core.states import State
from scheduler_svc.core.tenants import Backlog, Tenant

# After a restart workers join one by one. A request that came before them, and is too large for
# the first, waits this long for a larger one.
JOIN_GRACE_S = 3.0

_NO_TARGETS = Targets()
_SHELF_SEARCH = 64
_FIELDS = {
    Feature.TOKENS: "prompt, prompt_token_ids or messages",
    Feature.PASSTHROUGH: "a passthrough",
    Feature.LOGPROBS: "sampling.logprobs",
    Feature.PENALTIES: "presence_penalty, frequency_penalty or repetition_penalty",
}


def submit(books: Books, request: Request) -> None:
    settings = books.settings
    targets = settings.priorities.get(request.priority, _NO_TARGETS)
    request.ttft_slo_ms = request.ttft_slo_ms or targets.ttft_slo_ms
    request.tpot_slo_ms = request.tpot_slo_ms or targets.tpot_slo_ms
    if not settings.prefix_cache:
        request.hash_blocks = None

    # A resumed answer fitted a worker once, which may not have rejoined yet.
    judged = not (request.resumed or request.home) and sizes_known(books)
    if judged and (why := _too_large(books, request)):
        _refuse(books, request, Outcome.TOO_LARGE, why)
    elif not request.home and (why := _make_way(books, request)):
        _refuse(books, request, Outcome.OVERLOADED, why)
    else:
        books.accept(request)
        _check(books, request)


def worker_joined(books: Books, first: bool) -> None:
    """`first` says that with this worker the limits became known."""
    for request in list(books.shelf):
        with books.reordering(request):
            del books.shelf[request]
        _check(books, request)
    if first and sizes_known(books):
        for request in list(books.requests):
            _check(books, request)


def shelve(books: Books, request: Request) -> None:
    patience_s = books.settings.max_wait_s if request.limit else JOIN_GRACE_S
    with books.reordering(request):
        books.lane.discard(request)
        _ask_again(books, request, patience_s)
    books.note_wait(request, Wait(Cause.NO_WORKER))


def _ask_again(books: Books, request: Request, after_s: float) -> None:
    """On a whole second, so that the shelf is gone through at most once a second."""
    books.shelf[request] = due_s = ceil(books.now_s + after_s)
    books.shelf_due_s = min(books.shelf_due_s, due_s)


def expire_shelf(books: Books) -> None:
    if books.now_s < books.shelf_due_s:
        return
    for request in [request for request, at_s in books.shelf.items() if at_s <= books.now_s]:
        if not request.limit:
            books.end(request, Outcome.TOO_LARGE, _too_large(books, request))
        elif books.fleet.only_other_weights_fit(request):
            why = f"no worker has the weights that began this answer ({request.weights})"
            books.end(request, Outcome.WEIGHTS_GONE, f"{why}: send it again from the start")
        elif request.weights:
            _ask_again(books, request, max(books.settings.max_wait_s, JOIN_GRACE_S))
        else:
            books.shelf[request] = inf  # a worker that could serve it was here, and may return
    books.shelf_due_s = min(books.shelf.values(), default=inf)


def sizes_known(books: Books) -> bool:
    return all(books.fleet.reach())


def _check(books: Books, request: Request) -> None:
    """Fixes how long it may grow, once there are workers to measure it against."""
    if request.limit:
        return
    if request.home:
        quota = books.settings.tenant(request.tenant).kv_quota_tokens or request.home.max_length
        _cut_to_size(books, request, min(request.home.max_length, max(quota, request.length + 1)))
        return
    if not sizes_known(books):
        return
    longest = min(most for most, _ in _sequence_limits(books, request))
    if request.max_tokens is None and request.output and request.length == longest:
        request.limit = longest
        books.end(request, Outcome.FINISHED)  # it was resumed after its last token
    elif _too_large(books, request):
        shelve(books, request)
    elif request.opaque:
        longest = min(longest, books.fleet.reach(request.needs).prompt)
        able = (worker.max_length for worker in books.fleet if worker.serves(request))
        _cut_to_size(books, request, min([longest, *able]) if request.adapter else longest)
    else:
        wanted = request.max_tokens
        request.limit = longest if wanted is None else request.prompt_tokens + wanted
        if request.length >= request.limit:
            books.end(request, Outcome.FINISHED)


def _cut_to_size(books: Books, request: Request, longest: int) -> None:
    """Whether an opaque request really fits is for its engine to say."""
    with books.reordering(request):
        prompt = max(1, min(request.prompt_tokens, longest - 1))
        if prompt < request.prompt_tokens:
            request.hash_blocks = None
        books.tenants.resize(request, prompt)
        request.limit = max(prompt + 1, min(longest, prompt + (request.max_tokens or longest)))
        del request.output[request.limit - prompt - 1 :]


def _sequence_limits(books: Books, request: Request) -> list[tuple[int, str]]:
    fleet = books.fleet
    limits = [
        (fleet.context_tokens, "the model's context"),
        (fleet.reach(request.needs).sequence, "the KV cache of the largest worker (--kv-tokens)"),
    ]
    if quota := books.settings.tenant(request.tenant).kv_quota_tokens:
        limits.append((quota, "the tenant's kv_quota_tokens"))
    return limits


def _too_large(books: Books, request: Request) -> str:
    prompt, fleet = request.prompt_tokens, books.fleet
    reach = fleet.reach(request.needs)
    if not all(reach):
        lacking = [need for need in request.needs if not all(fleet.reach(frozenset({need})))]
        fields = " together with ".join(_FIELDS[need] for need in sorted(lacking or request.needs))
        return f"no worker of this model takes {fields}"
    if request.opaque:
        return ""
    answer = request.max_tokens or len(request.output) + 1
    for most, name in _sequence_limits(books, request):
        if prompt + answer > most:
            asked = f"max_tokens ({answer})" if request.max_tokens else "an answer"
            return (
                f"the prompt ({prompt} tokens) plus {asked} exceeds {name}, which is {most} "
                "tokens: shorten the prompt or lower max_tokens"
            )
    if prompt > reach.prompt:
        return (
            f"the prompt ({prompt} tokens) exceeds the KV cache of the largest prefill worker "
            f"(--kv-tokens), which is {reach.prompt} tokens"
        )
    span = max(map(len, request.encoder_spans), default=0)
    if span > fleet.encoder_tokens:
        return (
            f"encoder_spans has a span of {span} tokens, and the largest encoder budget "
            f"(--encoder-tokens) is {fleet.encoder_tokens}"
        )
    return ""


def _make_way(books: Books, request: Request) -> str:
    """Refuses less urgent requests that have not started, if that makes room. Else says why not."""
    settings = books.settings
    tenant = books.tenants.find(request.tenant)
    scopes: list[tuple[Tenant | None, Backlog, int, int, str]] = [
        (
            tenant,
            tenant.backlog if tenant else Backlog(),
            settings.max_tenant_waiting_requests,
            settings.max_tenant_waiting_tokens,
            "--max-tenant-waiting",
        ),
        (
            None,
            books.tenants.backlog,
            settings.max_waiting_requests,
            settings.max_waiting_tokens,
            "--max-waiting",
        ),
    ]
    urgency = settings.urgency(request.priority)
    own_tokens = Backlog.tokens_of(request)
    refused: dict[Request, str] = {}
    for owner, backlog, most_requests, most_tokens, flag in scopes:
        requests = backlog.requests + 1 - len(refused)
        tokens = backlog.tokens + own_tokens - sum(map(Backlog.tokens_of, refused))
        others = _refusable(books, urgency, owner) if backlog.requests else iter(())
        while requests > most_requests or tokens > most_tokens:
            why = f"{flag}-tokens is {most_tokens}"
            if requests > most_requests:
                why = f"{flag}-requests is {most_requests}"
            other = next((other for other in others if other not in refused), None)
            if other is None or own_tokens > most_tokens:
                return f"the queue is full: {why}"
            refused[other] = f"the queue is full, and a more urgent request took its place: {why}"
            requests -= 1
            tokens -= Backlog.tokens_of(other)
    for other, why in refused.items():
        books.end(other, Outcome.OVERLOADED, why)
    return ""


def _refusable(books: Books, urgency: int, tenant: Tenant | None) -> Iterator[Request]:
    """Less urgent requests that have not started: new ones, and then resumed answers.

    Of each kind, those that no worker can serve go first.
    """
    shelved = [
        other
        for other in islice(reversed(books.shelf), _SHELF_SEARCH)
        if other.urgency > urgency and not other.started and tenant in (None, other.flow.tenant)
    ]
    yield from (other for other in shelved if not other.output)
    yield from books.queue.last_unstarted(urgency, tenant)
    yield from (other for other in shelved if other.output)
    yield from books.restarts.last_unstarted(urgency, tenant)


def _refuse(books: Books, request: Request, outcome: Outcome, why: str) -> None:
    request.state = State.ENDED
    request.record(books.now_s, None)
    books.announce_end(request, outcome, why)
