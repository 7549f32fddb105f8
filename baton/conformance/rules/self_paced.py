"""What only a worker that makes its own batches does."""

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import PLACEABLE, Need, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.session import HEARTBEAT_S
from baton.conformance.state.attempt import FAILED, FINISHED, PREFILLED, PULLED, RELEASED, Attempt
from baton.net.protocol import EVENT_STREAM
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

_TICKETS = (able("self_paced"), able("transfer"), PLACEABLE)
_PREFILLS = Need(lambda hello: hello.role != common_pb2.ROLE_DECODE, "the worker only decodes")
_DOES_BOTH = Need(
    lambda hello: hello.role == common_pb2.ROLE_MIXED,
    "it needs ROLE_MIXED, as a ticket must come from the same worker",
)


@rule(able("passthrough"))
async def passthrough(t: Harness) -> None:
    """A Passthrough gets the server's reply, with its status and type first, and then FINISHED."""
    reply = (await t.run(t.attempt(passthrough=True))).reply
    body = b"".join(piece.data for piece in reply)
    if reply[0].status != 200:
        raise Violation(
            f"A plain streamed completion got the status {reply[0].status}: {body[:300]!r}"
        )
    if not reply[0].content_type.startswith(EVENT_STREAM):
        found = reply[0].content_type[:80]
        raise Violation(
            f"A streamed completion has the content_type {found!r}. Relay the server's."
        )
    if b"data:" not in body or not body.endswith((b"\n\n", b"\r\n\r\n")):
        raise Violation(
            f"The reply to a streamed completion ends in {body[-40:]!r}, which is no whole event. "
            "Relay every byte as it is, before FINISHED."
        )


@rule(able("passthrough"))
async def passthrough_error(t: Harness) -> None:
    """A body that the server refuses gets its error's reply, or FAILED with `invalid`."""
    attempt = t.attempt(passthrough=True)
    attempt.place.passthrough.body = b'{"model": 1, "prompt": {}, "max_tokens": "many"}'
    t.place(attempt)
    update = await t.expect(attempt, FINISHED, FAILED, RELEASED)
    if update.kind == RELEASED:  # as a worker may, when its server breaks down
        raise NotApplicable(f"it gave the request back: {update.error[:300] or 'evicted'}")
    if update.kind == FAILED and not update.invalid:
        raise Violation(
            "It reported FAILED without `invalid` for a malformed body, which blames the worker. "
            "Relay the server's refusal as a reply."
        )
    if update.kind == FINISHED and attempt.reply[0].status < 400:
        status = attempt.reply[0].status
        raise Violation(f"A malformed body got the status {status}. Relay the server's own status.")
    await t.settle()


async def _hand_off(t: Harness) -> tuple[Attempt, bytes]:
    source = t.attempt()
    source.place.hand_off = True
    t.place(source)
    return source, (await t.expect(source, PREFILLED)).ticket


@rule(*_TICKETS, _PREFILLS)
async def hand_off(t: Harness) -> None:
    """With `hand_off` it gives no output, reports PREFILLED, and waits to be released."""
    source, _ = await _hand_off(t)
    await t.settle()
    t.check_not_lost(source)
    await t.release(source)


@rule(*_TICKETS, _DOES_BOTH)
async def ticket(t: Harness) -> None:
    """A sequence that is given a ticket is reported PULLED, and then gives the same answer."""
    reference = [] if t.hello.abilities.no_tokens else await t.reference()
    _, ticket = await _hand_off(t)
    attempt = t.attempt()
    attempt.place.awaits_pull = True
    t.place(attempt, orders.redeem(attempt, ticket))
    await t.expect(attempt, PULLED)
    await t.finish(attempt)
    t.compare(attempt, reference, "from a ticket", "It must start from all of the source's KV.")


@rule(able("self_paced"))
async def own_requests(t: Harness) -> None:
    """A request of its own grows after `run`, and stands still after `evict` and STOPPED."""
    await t.listen(HEARTBEAT_S)
    if not (request := next(iter(t.epoch.own.live.values()), None)):
        raise NotApplicable("it announced none; give the engine a long request beforehand")
    handle, tokens = request.handle, request.output_tokens
    t.order(pb.Order(run=handle))
    what = f"own request {handle} to grow after `run`"
    await t.until(lambda: request.output_tokens > tokens or request.ended, what)
    events = len(request.events)
    t.order(pb.Order(evict=handle))
    await t.until(
        lambda: request.ended or pb.OWN_EVENT_KIND_STOPPED in request.events[events:],
        f"STOPPED of own request {handle} after `evict`",
    )
    tokens = request.output_tokens
    await t.listen(2 * HEARTBEAT_S)
    stopped = request.events[-1] == pb.OWN_EVENT_KIND_STOPPED
    if request.output_tokens > tokens and stopped and not request.observed:
        raise Violation(
            f"Own request {handle} grew after STOPPED. Hold it until `run`, or report STARTED."
        )
    t.order(pb.Order(run=handle))
