"""What `baton engine` and the vLLM plug-in say to each other, through vLLM's own HTTP API.

The adapter sends a Control in the `vllm_xargs` of a completion. The plug-in ends that request at
once, with an error whose message is its Answer. vLLM keeps such a request out of its statistics.
"""

import hashlib
import hmac
import json
from typing import NamedTuple

# Keys of vllm_xargs.
CONTROL = "baton_control"
SIGNATURE = "baton_signature"
TAG = "baton_tag"  # of a request that the adapter may evict

LEASE_S = 30.0
_ANSWER_PREFIX = "baton engine: "


class Control(NamedTuple):
    """All that one adapter wants, so that a message which is lost or late does no harm."""

    session: str
    serial: int  # a later message has a higher one
    evicted: list[str]  # tags

    def to_xargs(self, worker_key: str | None) -> dict[str, str]:
        text = json.dumps(self._asdict())
        return {CONTROL: text, SIGNATURE: _sign(text, worker_key or "")}

    @classmethod
    def parse(cls, text: object, signature: object, worker_key: str | None) -> "Control":
        """With no key, it needs no signature. Raises ValueError, which quotes nothing."""
        if not isinstance(text, str) or not text.isascii():
            raise ValueError("it is malformed")
        if worker_key and not hmac.compare_digest(ascii(signature), ascii(_sign(text, worker_key))):
            raise ValueError("it was not signed with the plug-in's BATON_WORKER_KEY")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = None
        match fields:
            case {"session": str(session), "serial": int(serial), "evicted": list(tags)}:
                return cls(session, serial, [tag for tag in tags if isinstance(tag, str)])
        raise ValueError("it is malformed")


class Answer(NamedTuple):
    max_sequences: int = 0
    refusal: str = ""

    def to_message(self) -> str:
        return _ANSWER_PREFIX + json.dumps(self._asdict())

    @classmethod
    def parse(cls, message: str) -> "Answer | None":
        """None if the message is not the plug-in's. Raises ValueError and LookupError."""
        if not message.startswith(_ANSWER_PREFIX):
            return None
        fields = json.loads(message.removeprefix(_ANSWER_PREFIX))
        return cls(int(fields["max_sequences"]), str(fields["refusal"]))


def _sign(text: str, key: str) -> str:
    return hmac.new(key.encode(), text.encode(), hashlib.sha256).hexdigest()
