"""What rules do to a worker, always within its abilities and budgets."""

import itertools
import json
import secrets
import time
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from baton.conformance.launcher import Launcher
from baton.conformance.results import NotApplicable, Violation
from baton.conformance.scheduler import orders
from baton.conformance.scheduler.listener import Listener
from baton.conformance.scheduler.prompts import make_prompt
from baton.conformance.scheduler.session import HEARTBEAT_S, Session
from baton.conformance.settings import ConformanceSettings
from baton.conformance.state.attempt import (
    FINISHED,
    KIND_NAMES,
    PAUSED,
    RELEASED,
    SWAPPED_OUT,
    Attempt,
    Kind,
)
from baton.hashing import block_hashes
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

ANSWER_TOKENS = 12
SPARE_TOKENS = 4  # that a grant may reach past an answer's end
_LONG_ANSWER_TOKENS = 1024


class Harness(Session):
    def __init__(
        self, settings: ConformanceSettings, listener: Listener, launcher: Launcher | None
    ) -> None:
        super().__init__(settings, listener, launcher)
        self._seeds = itertools.count()
        self._reference: list[int] = []

    @cached_property
    def prompt(self) -> list[int]:
        """The usual one. If there is room, its answer crosses from its third block to a fourth."""
        model, budgets = self.hello.model, self.hello.budgets
        room = min(model.context_tokens, budgets.kv_blocks // 2 * model.block_tokens)
        wanted = max(3 * model.block_tokens - 3, 21)
        return self.new_prompt(max(8, min(wanted, room - ANSWER_TOKENS - SPARE_TOKENS)))

    @property
    def longest_answer(self) -> int:
        model = self.hello.model
        room = min(model.context_tokens, self.hello.budgets.kv_blocks * model.block_tokens)
        return min(_LONG_ANSWER_TOKENS, room - len(self.prompt) - SPARE_TOKENS)

    def new_prompt(self, tokens: int) -> list[int]:
        return make_prompt(next(self._seeds), tokens, self.codec, self.hello.model.vocab_size)

    def attempt(
        self,
        prompt: Sequence[int] = (),
        *,
        answer: Sequence[int] = (),
        max_tokens: int = ANSWER_TOKENS,
        salt: str = "",
        passthrough: bool = False,
        plain: bool = False,
        ignore_eos: bool = True,
        **sampling: Any,
    ) -> Attempt:
        """Makes one up. Only with a salt has it block hashes, and it shares by that salt.

        Its tokens are packed for a worker that reads those, unless it is `plain`.
        """
        prompt, id = prompt or self.prompt, next(self.ids)
        place = pb.Place(
            attempt=id,
            prompt_tokens=len(prompt),
            sampling=common_pb2.Sampling(
                max_tokens=max_tokens, seed=7, ignore_eos=ignore_eos, **sampling
            ),
            kv_secret=secrets.token_bytes(16),
            request_id=f"conformance-{id}",
        )
        if passthrough or self.hello.abilities.no_tokens:
            place.passthrough.CopyFrom(self._passthrough(max_tokens))
        else:
            place.token_ids.extend([*prompt, *answer])
        if salt:
            size = self.hello.model.block_tokens
            place.block_hashes.extend(block_hashes(array("i", prompt), size, salt))
        self.attempts[id] = Attempt(place, packed=self.hello.abilities.packed_tokens and not plain)
        return self.attempts[id]

    def place(self, attempt: Attempt, *more: pb.Order) -> None:
        """Places it, with more orders in the same message. Raises NotApplicable."""
        if lack := self.lack_of_room(attempt):
            raise NotApplicable(lack)
        self.order(orders.place(attempt), *more)

    def lack_of_room(self, attempt: Attempt) -> str | None:
        live, budgets = [*self.epoch.live(), attempt], self.hello.budgets
        running = sum(a.state not in (PAUSED, SWAPPED_OUT) for a in live)
        if running > budgets.max_sequences:
            return f"it needs budgets.max_sequences of {running}"
        ahead = sum(a.length for a in live[:-1] if not (a.has_output or a.updates))
        if self.hello.abilities.self_paced and ahead >= 2 * budgets.batch_tokens:
            return f"it needs budgets.batch_tokens of {ahead // 2 + 1}"
        blocks = sum(self.blocks_for(a.limit + SPARE_TOKENS) for a in live)
        return f"it needs budgets.kv_blocks of {blocks}" if blocks > budgets.kv_blocks else None

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.hello.model.block_tokens)

    async def batches(self, count: int = 1) -> list[pb.BatchDone]:
        """Waits for all that are outstanding, and returns the last ones."""
        what = "a BatchDone; each Batch is reported, even if nothing is left of it"
        await self.until(lambda: not self.epoch.batches, what)
        return self.epoch.batches_done[-count:]

    async def chunk(self, attempt: Attempt, start: int, end: int) -> int:
        """Has a range computed, in as many batches as it takes. Returns the fresh tokens."""
        size = self.hello.budgets.batch_tokens if self.hello.abilities.chunk else end - start
        fresh, length = 0, attempt.length
        for first in range(start, end, size):
            last = min(first + size, end)
            done = await self._compute(attempt, first, last)
            self.check_not_lost(attempt)
            if not (attempt.ended or last <= done.computed[0] <= length):
                raise Violation(
                    f"After the chunk {first}:{last} it reported `computed` as {done.computed[0]}. "
                    "That counts all the tokens of KV that the sequence has, from its start."
                )
            fresh += done.fresh[0]
        if end == length == attempt.length:
            raise Violation(
                f"The chunk that reached the end of {attempt} gave no token. Sample one, grant or "
                "no grant, and report it with that BatchDone."
            )
        return fresh

    async def _compute(self, attempt: Attempt, start: int, end: int) -> pb.BatchDone:
        """While a grammar is not ready, the last token is left out, and has to be ordered again."""
        may_wait = attempt.place.sampling.HasField("grammar") and end == attempt.length
        deadline_s = time.monotonic() + self.settings.patience_s
        while True:
            self.order(orders.batch((attempt, start, end)))
            (done,) = await self.batches()
            if not may_wait or attempt.ended or done.computed[0] != end - 1:
                return done
            self._check_deadline(deadline_s, f"the grammar of {attempt} to be ready")
            start = end - 1

    async def begin(self, attempt: Attempt) -> Attempt:
        """Places it and waits for its first output."""
        self.place(attempt)
        if self.hello.abilities.self_paced:
            await self.output(attempt)
        else:
            await self.chunk(attempt, 0, attempt.length)
        return attempt

    async def output(self, attempt: Attempt) -> None:
        await self.until(lambda: attempt.has_output or attempt.ended, f"output of {attempt}")
        self.check_not_lost(attempt)

    async def advance(self, attempt: Attempt, tokens: int) -> None:
        """Grants exactly so many more tokens, and waits for them."""
        position = attempt.length - 1 + tokens
        self.order(orders.grant(attempt, position))
        await self.reach(attempt, position)

    async def reach(self, attempt: Attempt, position: int) -> None:
        what = (
            f"{attempt} to use its grant of {position}; it steps while it holds fewer tokens of "
            "KV than that, and its newest token has no KV yet; tokens that it holds back are due "
            "once no step follows"
        )
        await self.until(lambda: attempt.length > position or attempt.ended, what)
        self.check_not_lost(attempt)

    async def finish(self, attempt: Attempt) -> Attempt:
        if not (self.hello.abilities.self_paced or attempt.ended):
            self.order(orders.grant(attempt))
            await self.reach(attempt, attempt.limit - 1)
        await self.expect(attempt, FINISHED)
        return attempt

    async def run(self, attempt: Attempt) -> Attempt:
        return await self.finish(await self.begin(attempt))

    async def expect(self, attempt: Attempt, *kinds: Kind) -> pb.Update:
        """Waits for the answer to the attempt's last order, which must be of one of the kinds."""
        wanted = " or ".join(KIND_NAMES[kind] for kind in kinds)
        asked = attempt.awaits is not None and not attempt.releasing
        seen = len(attempt.updates)
        await self.until(
            lambda: attempt.ended or (asked and not attempt.awaits), f"{wanted} of {attempt}"
        )
        update = attempt.updates[seen if asked and seen < len(attempt.updates) else -1]
        if update.kind not in kinds:
            raise Violation(f"It reported {_describe(update)} for {attempt}, in place of {wanted}.")
        return update

    async def release(self, attempt: Attempt) -> None:
        self.order(orders.release(attempt))
        crossing = [FINISHED] * self.hello.abilities.self_paced
        await self.expect(attempt, RELEASED, *crossing)

    async def settle(self) -> None:
        """Gives the worker time to do what it should not: a few steps, if there is room for any."""
        can_take = self.hello.abilities.passthrough or not self.hello.abilities.no_tokens
        bystander = self.attempt(self.new_prompt(8), max_tokens=4)
        if can_take and not self.lack_of_room(bystander):
            await self.run(bystander)
        else:
            await self.listen(2 * HEARTBEAT_S)

    async def reference(self) -> list[int]:
        """The usual prompt's answer, undisturbed. Ask for it while nothing is placed."""
        if not self._reference:
            self._reference = (await self.run(self.attempt())).answer
        return self._reference

    def compare(self, attempt: Attempt, expected: list[int], when: str, advice: str) -> None:
        if self.settings.exact and attempt.answer != expected:
            raise Violation(
                f"It answered {attempt.answer} {when}, and otherwise {expected}. {advice} If only "
                "rounding differs, pass --no-exact."
            )

    def check_not_lost(self, attempt: Attempt) -> None:
        if attempt.ended and attempt.state != FINISHED:
            raise Violation(
                f"It reported {_describe(attempt.updates[-1])} for {attempt}, although the "
                "request is valid and within its budgets."
            )

    def _passthrough(self, max_tokens: int) -> common_pb2.Passthrough:
        body = {
            "model": self.hello.model.name,
            "prompt": "one two three",
            "max_tokens": max_tokens,
            "stream": True,
        }
        return common_pb2.Passthrough(path="/v1/completions", body=json.dumps(body).encode())


def _describe(update: pb.Update) -> str:
    return KIND_NAMES[update.kind] + (f" ({update.error[:300]})" if update.error else "")
