"""What narrows the choice of a token: grammars, biases and min-p."""

import re

from baton.conformance.results import NotApplicable, Violation
from baton.conformance.rules.rule import STEPPED, TOKENS, able, need_exact, rule
from baton.conformance.scheduler.harness import Harness
from baton.conformance.state.attempt import FAILED, Attempt
from baton.v1.common_pb2 import Choices, Grammar

_CODE = "[0-9][a-f]-[0-9][g-k]"  # each character's place decides what it may be
# Each with a pattern for what it allows. No text is longer than an answer, even in single bytes.
_GRAMMARS = (
    (Grammar(regex=_CODE), _CODE),
    (Grammar(choices=Choices(texts=["red", "green"])), "red|green"),
    (Grammar(json_schema='{"enum": ["yes", "no"]}'), r'\s*"(yes|no)"\s*'),
    (Grammar(lark='start: "<" N ">"\nN: /[1-9]/'), "<[1-9]>"),
)


@rule(STEPPED, able("grammar"))
async def grammar(t: Harness) -> None:
    """An answer fits its grammar from the first token, and then ends."""
    for each, pattern in _GRAMMARS:
        attempt = await t.run(_with_grammar(t, each))
        _check_fit(t, attempt, pattern, "Allow only tokens that fit, and an end only once it does.")


@rule(STEPPED, able("grammar"))
async def grammar_resume(t: Harness) -> None:
    """Placed with its answer so far, a request goes on from there in its grammar."""
    first = await t.run(_with_grammar(t, Grammar(regex=_CODE)))
    for placed in (1, len(first.answer) - 1):
        again = await t.run(_with_grammar(t, Grammar(regex=_CODE), first.answer[:placed]))
        _check_fit(t, again, _CODE, "Give the grammar all the tokens after `prompt_tokens` first.")


@rule(STEPPED, able("grammar"))
async def invalid_grammar(t: Harness) -> None:
    """A grammar that cannot be compiled is FAILED and `invalid`, with the cause."""
    attempt = _with_grammar(t, Grammar(regex="(unclosed"))
    t.place(attempt)
    try:
        await t.chunk(attempt, 0, attempt.length)
    except Violation:
        if attempt.state != FAILED:
            raise
    if attempt.state != FAILED or not (attempt.updates[-1].invalid and attempt.updates[-1].error):
        raise Violation(
            f"It did not refuse the regex `(unclosed` of {attempt} as the request's fault. Report "
            "FAILED with `invalid` and an `error`, or it is tried again on other workers."
        )


@rule(TOKENS, able("logit_filters"))
async def logit_bias(t: Harness) -> None:
    """A `logit_bias` of 100 forces a token, and one of -100 bans it."""
    first = (await t.reference())[0]
    other = next(token for token in t.prompt if token != first)
    forced = await t.run(t.attempt(logit_bias={other: 100}, max_tokens=3))
    banned = await t.run(t.attempt(logit_bias={first: -100}, max_tokens=3))
    if set(forced.answer) != {other} or first in banned.answer:
        raise Violation(
            f"It answered {forced.answer} with a bias of 100 for {other}, and {banned.answer} with "
            f"-100 for {first}. Add each bias to its token's logit, in every step."
        )


@rule(TOKENS, able("logit_filters"), able("logprobs"))
async def min_p(t: Harness) -> None:
    """With a `min_p` of 1, only the likeliest token is left at any temperature."""
    need_exact(t)
    attempt = await t.run(t.attempt(temperature=2, min_p=1, logprobs=1))
    if any(found.chosen.logprob < found.top[0].logprob for found in attempt.logprobs if found.top):
        raise Violation(
            "With a `min_p` of 1 it chose a token that by its own logprobs is not the likeliest. "
            "Drop those that are less than `min_p` times as likely as that one."
        )


def _with_grammar(t: Harness, grammar: Grammar, answer: list[int] | None = None) -> Attempt:
    if not (t.codec and (ends := t.hello.model.eos_token_ids)):
        raise NotApplicable("it needs a tokenizer and model.eos_token_ids")
    return t.attempt(
        t.new_prompt(8), answer=answer or (), grammar=grammar, ignore_eos=False, stop_token_ids=ends
    )


def _check_fit(t: Harness, attempt: Attempt, pattern: str, advice: str) -> None:
    assert t.codec is not None, "an attempt with a grammar needs one"
    *tokens, last = attempt.answer
    text = b"".join(map(t.codec.piece, tokens)).decode(errors="replace")
    if not (re.fullmatch(pattern, text) and last in t.hello.model.eos_token_ids):
        kind = attempt.place.sampling.grammar.WhichOneof("kind")
        raise Violation(
            f"It answered {text!r} and then the token {last}, where its {kind} allows only "
            f"`{pattern}` and then an end token. {advice}"
        )
