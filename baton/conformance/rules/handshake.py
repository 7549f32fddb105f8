"""The handshake, and heartbeats."""

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import STEPPED, rule
from baton.conformance.scheduler.harness import Harness
from baton.conformance.scheduler.session import HEARTBEAT_S


@rule(essential=True)
async def hello(t: Harness) -> None:
    """The first message is a complete Hello whose abilities fit together."""
    await t.receive_hello()


@rule(essential=True)
async def tokenizer(t: Harness) -> None:
    """When asked, it sends the Tokenizer that its Hello named."""
    await t.welcome()
    if not t.codec:
        raise NotApplicable("it needs model.tokenizer_digest")


@rule()
async def heartbeats(t: Harness) -> None:
    """While idle, it sends a Report as often as Welcome says."""
    what = "heartbeats; send a Report, if only an empty one, every `heartbeat_ms`"
    await t.until(lambda: len(t.arrivals) >= 4, what)
    # The shortest gap, so that a busy machine fails nobody.
    if (gap_s := min(arrival.silence_s for arrival in t.arrivals[1:])) > 1.5 * HEARTBEAT_S:
        raise Violation(
            f"Its reports came at least {gap_s * 1000:.0f} ms apart, and Welcome asked for one "
            f"every {HEARTBEAT_S * 1000:.0f} ms. Take the interval from `heartbeat_ms`."
        )


@rule(STEPPED)
async def heartbeats_in_steps(t: Harness) -> None:
    """Heartbeats go on during a long step."""
    if len(t.long_steps) < 2:  # one may be the machine's fault
        raise NotApplicable("its steps were too short to tell")
    if all(b.step and b.silence_s * 1000 > 0.9 * b.step.duration_ms for b in t.long_steps):
        raise Violation(
            f"It was silent throughout each of its {len(t.long_steps)} long steps. Send "
            "heartbeats from a thread that the model does not block."
        )
