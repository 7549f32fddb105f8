"""Compiles grammars in other processes, to see whether they can be compiled.

llguidance recurses once for each reference in a chain, so a small schema can overflow its stack and
kill the process. Nor can it be interrupted. This file is also the child's program, and so imports
nothing of Baton's.
"""

import atexit
import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple

_MAX_IDLE = 2
# A worker's threads have several times as much, so what compiles here does not crash there.
_STACK_BYTES = 2**20

_idle: list[subprocess.Popen[bytes]] = []


class Outcome(NamedTuple):
    error: str  # empty: it compiled
    cpu_s: float


class TooDeep(Exception):
    pass


class TooSlow(Exception):
    pass


def compile_lark(source: str, cpu_s: float) -> Outcome:
    """Blocks, and is safe to call from any thread. Raises TooDeep and TooSlow."""
    child = _take_child()
    assert child.stdin and child.stdout
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(json.dumps([source, cpu_s]).encode() + b"\n")
        child.stdin.flush()
    reply = child.stdout.readline()
    if reply and len(_idle) < _MAX_IDLE:
        _idle.append(child)
    else:
        _close(child)
    if reply:
        return Outcome(*json.loads(reply))
    if child.returncode == -signal.SIGPROF:
        raise TooSlow
    if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        raise TooDeep
    raise RuntimeError(f"the process that checks grammars ended with status {child.returncode}")


def _take_child() -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _close(child)
        return child
    # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # a panic may quote the grammar
        start_new_session=True,
    )


def _close(child: subprocess.Popen[bytes]) -> None:
    child.communicate()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _close(_idle.pop())


def _serve() -> None:
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    for line in sys.stdin.buffer:
        source, cpu_s = json.loads(line)
        start_s = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, cpu_s)  # which kills the process
        try:
            grammar = LLMatcher.grammar_from_lark(source)
            failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
        except BaseException as error:  # a panic in Rust is no Exception
            failed, messages = True, [str(error) or type(error).__name__]
        signal.setitimer(signal.ITIMER_PROF, 0)
        outcome = Outcome(messages[0] if failed else "", time.process_time() - start_s)
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
