"""Compiled grammars, and the cache of those that are not in use."""

import hashlib
import threading
import time

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from baton.text.grammars import GrammarError, Lark
from baton.v1 import common_pb2
from baton.worker import InvalidRequest

CACHED_MATCHERS = 512
# llguidance does not tell a matcher's size, which grows with the CPU time that it has had.
CACHED_CPU_S = 10.0

# A lexer's state takes 1 to 2 kB. A verbose error would quote the answer.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_MAX_CAUSE_CHARS = 200
_QUICK_CONSUME_S = 0.0005
_QUICK_MASK_S = 0.005


class LexerFull(InvalidRequest):
    """A lexer keeps the states of all its masks and answers, so a new one may have room."""


class Matcher:
    """A compiled grammar, and a place in it. Its methods raise InvalidRequest."""

    def __init__(self, vocabulary: LLTokenizer, grammar: common_pb2.Grammar) -> None:
        started_s = time.thread_time()
        source = _source_of(grammar)
        self._vocabulary = vocabulary
        self._inner = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
        self._require("the grammar is invalid")
        self._executor: LLExecutor | None = None  # once it has proved costly
        self.key = _key_of(grammar)
        self.cpu_s = time.thread_time() - started_s

    def consume(self, token_id: int) -> None:
        started_s = time.thread_time()
        if self._executor:
            # Only this call releases the GIL, and only for two matchers or more.
            idle = LLMatcher(self._vocabulary, "", log_level=0)
            self._executor.consume_token_par([(self._inner, token_id), (idle, token_id)])
        else:
            self._inner.consume_token(token_id)
        self._note_cost(started_s, _QUICK_CONSUME_S)
        if "doesn't satisfy the grammar" in self._inner.get_error():  # which quotes the token
            raise InvalidRequest("the answer so far does not fit the grammar")
        self._require("the grammar is too complex")

    def next_mask(self) -> bytes:
        """A bit for each token, from the lowest. A complete answer allows only the end tokens."""
        started_s = time.thread_time()
        mask = self._inner.compute_bitmask()
        self._note_cost(started_s, _QUICK_MASK_S)
        self._require("the grammar is too complex, or cannot be completed")
        return mask

    def reset(self) -> bool:
        """Goes back to the start. False: it cannot be used again."""
        self._executor = None
        return self._inner.reset()

    def _note_cost(self, started_s: float, quick_s: float) -> None:
        took_s = time.thread_time() - started_s
        self.cpu_s += took_s
        if took_s > quick_s and self._executor is None:
            self._executor = LLExecutor(1)

    def _require(self, fault: str) -> None:
        if self._inner.is_error():
            cause = self._inner.get_error().partition("\n")[0]  # the rest quotes the grammar
            kind = LexerFull if "too many states" in cause else InvalidRequest
            raise kind(f"{fault}: {cause[:_MAX_CAUSE_CHARS]}")


class MatcherCache:
    """For any thread. A matcher serves one sequence at a time.

    llguidance's copies would share one lexer, and with it a lock, its limits and its errors.
    """

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._idle: list[Matcher] = []  # the longest idle first
        self._lock = threading.Lock()

    def take(self, grammar: common_pb2.Grammar) -> Matcher:
        """Compiles one if none is idle. Raises InvalidRequest."""
        key = _key_of(grammar)
        with self._lock:
            for matcher in reversed(self._idle):
                if matcher.key == key:
                    self._idle.remove(matcher)
                    return matcher
        return self.compile(grammar)

    def compile(self, grammar: common_pb2.Grammar) -> Matcher:
        return Matcher(self._vocabulary, grammar)

    def give_back(self, matcher: Matcher) -> None:
        if matcher.cpu_s > CACHED_CPU_S / 2 or not matcher.reset():
            return
        with self._lock:
            self._idle.append(matcher)
            cpu_s = sum(each.cpu_s for each in self._idle)
            while len(self._idle) > CACHED_MATCHERS or cpu_s > CACHED_CPU_S:
                cpu_s -= self._idle.pop(0).cpu_s


def _source_of(grammar: common_pb2.Grammar) -> str:
    """The same that the scheduler or the gateway has checked."""
    if grammar.HasField("lark"):
        return LLMatcher.grammar_from_lark(grammar.lark)
    lark = Lark({})
    try:
        return lark.source(lark.embed(grammar))
    except GrammarError as error:
        raise InvalidRequest(f"the grammar is invalid: it {error}") from None


def _key_of(grammar: common_pb2.Grammar) -> bytes:
    return hashlib.sha256(grammar.SerializeToString()).digest()
