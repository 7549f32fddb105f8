"""One sequence's place in its grammar. It follows from the answer so far, and so never moves."""

import threading
import time
from collections.abc import Callable

from baton.worker import InvalidRequest, Sequence, SequenceError
from baton.worker.loop.errors import describe_error
from worker_runtime.grammar.matchers import LexerFull, Matcher, MatcherCache

_COSTLY_MASK_S = 0.002
_ALLOWED_S_PER_TOKEN = 0.01
_COST_DECAY = 0.8  # for each token, so that one cold mask is soon forgotten
_MAX_RENEWALS = 4  # of a full lexer. Each reads more of the answer again, and gains less room.


class GrammarState:
    """`work` runs on a thread of its own, and never twice at once."""

    def __init__(
        self,
        sequence: Sequence,
        cache: MatcherCache,
        finish: Callable[[bytes], bytes],
        timeout_s: float,
    ) -> None:
        """`finish` makes the sequence's mask from llguidance's."""
        self.late = False  # a step went on without its mask, so it joins no other without one
        self.error: SequenceError | None = None
        self.asked_s = 0.0  # when the mask that is due was asked for
        self.started_s: float | None = None  # and when work on it began
        self._sequence = sequence
        self._cache = cache
        self._finish = finish
        self._matcher: Matcher | None = None
        self._renewals_left = _MAX_RENEWALS
        self._consumed = sequence.place.prompt_tokens
        self._mask = (-1, b"")  # with the length of the sequence that it follows
        self._cost_s = 0.0  # of its recent masks
        self._timeout_s = timeout_s
        self._spent_s = 0.0  # on all its masks
        self._working = False
        self._closed = False
        self._changed = threading.Condition(threading.Lock())

    @property
    def is_quick(self) -> bool:
        """Whether it has compiled, and its last masks were cheap."""
        return self._mask[0] >= 0 and self._cost_s < _COSTLY_MASK_S

    @property
    def has_mask(self) -> bool:
        return self._mask[0] == len(self._sequence.token_ids)

    def ask(self) -> None:
        """Call it before each `work`."""
        self.asked_s, self.started_s, self._working = time.monotonic(), None, True

    def work(self) -> None:
        """Catches up with the sequence's tokens, and makes the mask for the next."""
        self.started_s = time.monotonic()
        mask, error = self._mask, None
        try:
            if not self._closed:
                mask = self._next_mask()
        except SequenceError as failure:
            error = failure.with_traceback(None)
        except Exception as failure:
            error = SequenceError(describe_error(failure))
        with self._changed:
            self._mask, self.error, self._working = mask, error, False
            closed = self._closed
            self._changed.notify()
        if closed:
            self.give_back()

    def wait_for_mask(self, length: int, deadline_s: float) -> bytes | None:
        """For the token after `length` others. None: it is late, has failed or has ended."""
        if self._mask[0] != length and not self.late:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._mask[0] == length or self.error or self._closed,
                    deadline_s - time.monotonic(),
                )
        found, mask = self._mask
        if found == length:
            return mask
        self.late = True
        return None

    def close(self) -> bool:
        """Whether `give_back` is still to be called. If not, `work` will call it."""
        with self._changed:
            self._closed = True
            self._changed.notify()
            return not self._working

    def give_back(self) -> None:
        if self._matcher:
            self._cache.give_back(self._matcher)

    def _next_mask(self) -> tuple[int, bytes]:
        place = self._sequence.place
        self._matcher = self._matcher or self._cache.take(place.sampling.grammar)
        try:
            return self._catch_up(self._matcher)
        except LexerFull:
            if not self._renewals_left:
                raise
            self._renewals_left -= 1
            self._matcher = self._cache.compile(place.sampling.grammar)
            self._consumed = place.prompt_tokens
        mask = self._catch_up(self._matcher)
        self._note_cost(self._matcher.cpu_s)
        return mask

    def _catch_up(self, matcher: Matcher) -> tuple[int, bytes]:
        for token_id in self._sequence.token_ids[self._consumed :]:
            if self._closed:
                return self._mask
            matcher.consume(token_id)
            self._consumed += 1
        before_s = matcher.cpu_s
        mask = matcher.next_mask()
        self._note_cost(matcher.cpu_s - before_s)
        return self._consumed, self._finish(mask)

    def _note_cost(self, cpu_s: float) -> None:
        """An ambiguous grammar's masks grow ever slower, and could take a core for an hour."""
        self._cost_s = max(cpu_s, self._cost_s * _COST_DECAY)
        self._spent_s += cpu_s
        tokens = self._consumed - self._sequence.place.prompt_tokens
        if self._spent_s > self._timeout_s + tokens * _ALLOWED_S_PER_TOKEN:
            raise InvalidRequest(
                f"the grammar is too complex: it took over {_ALLOWED_S_PER_TOKEN * 1000:g} ms of "
                f"CPU a token, and {self._timeout_s:g} s more (--grammar-timeout-s)"
            )
