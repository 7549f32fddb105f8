"""Writes traffic as a trace that `baton simulate` reads: lengths and timing, and no text."""

import contextlib
import json
import logging
import queue
import secrets
import threading
import time
from array import array
from collections import OrderedDict
from hashlib import blake2b

from baton.errors import StartupError
from baton.workload.rows import HASH_BLOCK_TOKENS
from scheduler_svc.server.errors import Status
from scheduler_svc.server.observability.snapshot import CUT_OFF
from scheduler_svc.server.requests.request import ServerRequest

log = logging.getLogger(__name__)

_MAX_UNWRITTEN_LINES = 16_384
_MAX_SESSIONS = 65_536
_ID_BYTES = 6  # so that any JSON reader keeps an id exact


class TraceRecorder:
    def __init__(self, path: str) -> None:
        """Raises StartupError."""
        try:
            self._file = open(path, "a", encoding="utf-8")  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot write --record-trace {path!r}: {error}") from None
        # The key is never stored, so nobody can test a guess at a prompt against the ids.
        self._key = secrets.token_bytes(32)
        # Times are written from the Unix epoch, so a restarted scheduler can go on in one file.
        self._epoch_s = time.monotonic() - time.time()
        self._dropping = False
        self._ended_s: OrderedDict[tuple[str, str], float] = OrderedDict()  # by tenant and session
        self._lines: queue.SimpleQueue[tuple[dict[str, object], array[int]] | None]
        self._lines = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="baton-recorder", daemon=True)
        self._thread.start()

    def record(self, request: ServerRequest, status: Status) -> None:
        """Only a request with some answer has the lengths that a trace needs."""
        params, prompt = request.params, request.prompt
        if not (request.core_request and request.output_tokens) or request.stream is None:
            return
        if status.code in CUT_OFF or not self._has_room():
            return
        ran_to_max = request.core_request.ignore_eos and request.output_tokens == params.max_tokens
        optional = {
            "max_tokens": params.max_tokens,
            "ignore_eos": ran_to_max,
            "priority": params.priority,
            "tenant": params.tenant,
            "ttft_slo_ms": params.ttft_slo_ms,
            "tpot_slo_ms": params.tpot_slo_ms,
            "session_id": params.session_id,
            "ends_session": params.ends_session,
        }
        line: dict[str, object] = {
            "timestamp": round((request.arrival_s - self._epoch_s) * 1000, 3),
            "input_length": request.prompt_tokens,
            "output_length": request.output_tokens,
            **{name: value for name, value in optional.items() if value},
        }
        if params.session_id and (think_ms := self._think_ms(request)) is not None:
            line["think_ms"] = think_ms
        self._lines.put((line, prompt if isinstance(prompt, array) else array("i")))

    def close(self, timeout_s: float) -> None:
        self._lines.put(None)
        self._thread.join(timeout_s)

    def _think_ms(self, request: ServerRequest) -> float | None:
        """Since the last recorded turn of its session ended. This one has ended just now."""
        session = request.params.tenant, request.params.session_id
        before_s = self._ended_s.pop(session, None)
        if not request.params.ends_session:
            self._ended_s[session] = time.monotonic()
        if len(self._ended_s) > _MAX_SESSIONS:
            self._ended_s.popitem(last=False)
        return None if before_s is None else round(max(0.0, request.arrival_s - before_s) * 1e3, 3)

    def _has_room(self) -> bool:
        full = self._lines.qsize() >= _MAX_UNWRITTEN_LINES
        if full and not self._dropping:
            log.warning("--record-trace cannot keep up, and leaves requests out")
        self._dropping = full
        return not full and self._thread.is_alive()

    def _run(self) -> None:
        try:
            while entry := self._lines.get():
                line, prompt = entry
                self._file.write(json.dumps(line | {"hash_ids": self._hash_ids(prompt)}) + "\n")
                if self._lines.empty():
                    self._file.flush()
        except OSError as error:
            log.error("--record-trace has stopped: %s", error)
        finally:
            with contextlib.suppress(OSError):
                self._file.close()

    def _hash_ids(self, prompt: "array[int]") -> list[int]:
        """Each id covers the prompt up to its block's end, so equal ids mean equal prefixes."""
        prefix, ids = blake2b(key=self._key, digest_size=_ID_BYTES), []
        for start in range(0, len(prompt), HASH_BLOCK_TOKENS):
            prefix.update(prompt[start : start + HASH_BLOCK_TOKENS])
            ids.append(int.from_bytes(prefix.digest()))
        return ids
