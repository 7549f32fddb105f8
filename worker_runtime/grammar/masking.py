"""Makes each step's masks while its forward pass runs.

A mask needs the token before it, which a step launched ahead does not have yet. So a step takes its
masks only when it samples. It goes on without one that is late, and that sequence gets no token.
"""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from llguidance import LLTokenizer

from baton.worker import InvalidRequest, Sequence, SequenceError, Work
from worker_runtime.grammar.matchers import MatcherCache
from worker_runtime.grammar.state import GrammarState

_THREADS = 4  # of each pool
_GRACE_S = 0.003  # the longest that masks can hold up a step


class Grammars:
    """Those of a worker's sequences. Its methods are for the model's thread."""

    def __init__(self, vocabulary: LLTokenizer, vocab_size: int, timeout_s: float) -> None:
        self.states: dict[int, GrammarState] = {}  # by attempt
        self._cache = MatcherCache(vocabulary)
        self._eos_token_id = vocabulary.eos_token
        self._vocab_size = vocab_size
        self._timeout_s = timeout_s
        # Apart, so that a cheap mask never waits behind a compile, a replay or a costly mask.
        self._quick, self._slow = _Pool("grammar-quick"), _Pool("grammar-slow")

    def place(self, sequence: Sequence) -> None:
        stops = sorted(each for each in sequence.stop_token_ids if 0 <= each < self._vocab_size)
        finish = partial(self._finish, [each for each in stops if each != self._eos_token_id])
        self.states[sequence.attempt] = GrammarState(sequence, self._cache, finish, self._timeout_s)
        self.advance(sequence)

    def advance(self, sequence: Sequence) -> None:
        state = self.states[sequence.attempt]
        state.ask()
        (self._quick if state.is_quick else self._slow).submit(state.work)

    def release(self, sequence: Sequence) -> None:
        if (state := self.states.pop(sequence.attempt)).close():
            self._slow.submit(state.give_back)

    def is_ready(self, sequence: Sequence) -> bool:
        """Until its mask has been late, it is expected in time. Raises SequenceError."""
        state = self.states[sequence.attempt]
        if state.error:
            raise state.error
        if state.late and not state.has_mask:
            self._check_time(state)
            return False
        state.late = False
        return True

    def close(self) -> None:
        self._quick.close()
        self._slow.close()

    def _check_time(self, state: GrammarState) -> None:
        now_s, started_s = time.monotonic(), state.started_s
        if now_s - state.asked_s < self._timeout_s:
            return
        limit = f"{self._timeout_s:g} s (--grammar-timeout-s)"
        if started_s is None:
            raise SequenceError(f"the grammar waited behind others for {limit}")
        if now_s - started_s > self._timeout_s / 2:  # so that the wait was not mostly a queue's
            raise InvalidRequest(f"the grammar is too complex: one token took over {limit}")

    def _finish(self, stop_token_ids: list[int], mask: bytes) -> bytes:
        """Fits it to the model's vocabulary. Any stop token may end an answer that is complete."""
        size = -(-self._vocab_size // 8)
        bits = bytearray(mask[:size].ljust(size, b"\0"))
        if bits[self._eos_token_id // 8] >> self._eos_token_id % 8 & 1:
            for token_id in stop_token_ids:
                bits[token_id // 8] |= 1 << token_id % 8
        return bytes(bits)


class StepMasks:
    """The `backend.Masks` of one step."""

    def __init__(self, grammars: Grammars, work: list[Work], forward_s: float) -> None:
        """`forward_s` is how long the device will still be busy when this is called."""
        self.late: list[int] = []  # attempts
        self._forward_s = forward_s
        sampling = enumerate(item for item in work if item.samples)
        self.rows = [
            (row, item, grammars.states[item.sequence.attempt])
            for row, item in sampling
            if item.sequence.has_grammar
        ]

    def __call__(self) -> dict[int, bytes]:
        now_s, masks = time.monotonic(), {}
        # A slow one is waited for only while that leaves time to launch the next step.
        deadlines_s = (now_s + self._forward_s / 2, now_s + self._forward_s + _GRACE_S)
        for row, item, state in reversed(self.rows):  # once the last is there, most others are
            if mask := state.wait_for_mask(item.end, deadlines_s[state.is_quick]):
                masks[row] = mask
            else:
                self.late.append(item.sequence.attempt)
        return masks


class _Pool:
    """Unlike an executor it makes no futures, and a long compile does not hold up the exit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = 0

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._threads < _THREADS:
            self._threads += 1
            threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # or an idle thread would keep a sequence's tokens
