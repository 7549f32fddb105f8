"""How a stream ends, and what is left afterwards."""

from grpc import StatusCode

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.prefix_cache import expect_hit, new_salt
from baton.conformance.rules.rule import PLACEABLE, STEPPED, able, rule
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.harness import ANSWER_TOKENS, Harness
from baton.conformance.scheduler.session import HEARTBEAT_S
from baton.v1 import worker_pb2 as pb


@rule()
async def reattach(t: Harness) -> None:
    """However its stream ends after Welcome, it attaches again as the same worker."""
    before = t.hello
    for code in (StatusCode.UNAVAILABLE, StatusCode.INVALID_ARGUMENT, StatusCode.OK):
        t.arrivals.clear()
        await t.until(lambda: t.arrivals, "a first report after Welcome")
        await t.reconnect(code)
        if (t.hello.name, t.hello.instance) != (before.name, before.instance):
            raise Violation(
                "It attached again with another `name` or `instance`. Choose both once for the "
                "process, so that a reconnect is not taken for a restart."
            )


@rule(PLACEABLE)
async def new_epoch(t: Harness) -> None:
    """When its stream ends, it drops every sequence."""
    self_paced = t.hello.abilities.self_paced
    old = await t.begin(t.attempt(max_tokens=t.longest_answer if self_paced else ANSWER_TOKENS))
    await t.reconnect()
    if not self_paced:
        t.order(orders.grant(old))
        await t.settle()
    t.order(orders.release(old))
    await t.settle()


@rule(STEPPED, able("prefix_cache"))
async def cache_kept(t: Harness) -> None:
    """Its prefix cache outlasts its stream, and its next Hello lists it."""
    salt = new_salt(t)
    first = await t.run(t.attempt(salt=salt))
    await t.reconnect()
    if not set(first.place.block_hashes) <= set(t.hello.cached_blocks):
        raise Violation(
            "Its new Hello lacks the hashes of a prompt that it had just computed. Keep the cache "
            "when a stream ends, and list it in `cached_blocks`."
        )
    again = t.attempt(salt=salt)
    t.place(again)
    await expect_hit(t, again, "blocks that its Hello listed", "List only what is really cached.")


@rule(PLACEABLE)
async def leaving(t: Harness) -> None:
    """Once it has sent Leaving, it goes on working until it is drained."""
    if t.launcher is None:
        raise NotApplicable("it needs a command, to send SIGTERM to")
    attempt = await t.begin(t.attempt())
    t.launcher.terminate()
    await t.until(
        lambda: t.leaving or t.stream.exhausted, "Leaving, or the stream's end, on SIGTERM"
    )
    if not t.leaving:
        await _start_again(t)
        raise NotApplicable("on SIGTERM it stops without sending Leaving")
    try:
        await t.finish(attempt)
        await t.listen(HEARTBEAT_S)
        await t.settle()  # it may have been placed before the scheduler read Leaving
    except Violation as fault:
        raise Violation(
            f"{fault} It had sent Leaving, and must obey orders until Drained."
        ) from None


async def _start_again(t: Harness) -> None:
    assert t.launcher
    await t.launcher.stop()
    await t.launcher.start(t.listener.address)
    if instead := await t.accept(t.settings.wait_s):
        raise Violation(f"It stopped on SIGTERM, and when it was started again it {instead}.")
    await t.receive_hello()
    await t.welcome()


@rule()
async def drain(t: Harness) -> None:
    """On Drained it closes its stream, and neither attaches again nor exits with an error."""
    t.send(pb.AttachResponse(drained=pb.Drained()))
    await t.until(lambda: t.stream.exhausted, "the worker to close its stream after Drained")
    if await t.accept(5 * HEARTBEAT_S) is None:
        raise Violation("It attached again after Drained. A drained worker stays away, or exits.")
    if t.exit_status:
        raise Violation(f"It exited with status {t.exit_status} after Drained, which is no error.")
