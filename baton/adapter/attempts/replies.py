"""Reads the reply to a Passthrough, and takes out what its caller must not see."""

import json
from contextlib import suppress

from baton.adapter.dialects.base import cached_tokens_in
from baton.adapter.http.client import encode
from baton.adapter.http.errors import ServerError
from baton.adapter.http.sse import EventReader, Json, data_of, error_in, raise_if_cut_short
from baton.net.protocol import INT32_MAX

# llama-server's, each of which shows how much of the prompt it computed.
_CACHE_FIELDS = ("timings", "tokens_cached", "prompt_progress", "__verbose")


class ReplyReader:
    """Counts an event with output as one token, unless the server gives better."""

    def __init__(self, hide_cached_tokens: bool) -> None:
        self.output_tokens = self.prompt_tokens = 0
        self.cached_tokens: object = None
        self.has_output = self.is_complete = False
        self.error: ServerError | None = None
        self._hide_cached_tokens = hide_cached_tokens

    def read_whole(self, data: bytes) -> bytes:
        """Returns what the caller gets."""
        message = self._read(data)
        return encode(message) if self._hide(message) else data

    def _read(self, text: str | bytes) -> Json:
        """A reply that makes no sense here may still make sense to its caller."""
        message: Json = {}
        with suppress(ValueError, AttributeError, TypeError, RecursionError):
            message = {**json.loads(text)}
            self.error = self.error or error_in(message)
            for choice in message.get("choices") or ():
                self._read_choice(choice)
            self._read_usage(message)
        return message

    def _read_choice(self, choice: Json) -> None:
        delta, finish = choice.get("delta") or {}, choice.get("finish_reason")
        wrote = choice.get("text") or any(delta[key] for key in delta if key != "role")
        self.output_tokens += len(choice.get("token_ids") or ()) or bool(wrote)
        try:
            raise_if_cut_short(finish)
        except ServerError as error:
            self.error = self.error or error
        else:
            self.has_output |= bool(wrote or finish)
            self.is_complete |= bool(finish)

    def _read_usage(self, message: Json) -> None:
        if usage := message.get("usage"):
            prompt, output = usage.get("prompt_tokens"), usage.get("completion_tokens")
        elif timings := message.get("timings"):  # llama-server's, which it sends unasked
            prompt = timings.get("prompt_n", 0) + timings.get("cache_n", 0)
            output = timings.get("predicted_n")
        else:
            return
        self.output_tokens = _count(output) or self.output_tokens
        self.prompt_tokens = _count(prompt) or self.prompt_tokens
        self.cached_tokens = cached_tokens_in(message)

    def _hide(self, message: Json) -> bool:
        """Returns whether it changed the message."""
        if not self._hide_cached_tokens:
            return False
        found = [message.pop(name) for name in _CACHE_FIELDS if name in message]
        with suppress(LookupError, TypeError):
            details = message["usage"]["prompt_tokens_details"]
            if details["cached_tokens"]:
                details["cached_tokens"] = 0
                return True
        return bool(found)


class StreamReader(ReplyReader):
    """Passes on whole events, byte for byte unless they have something to hide."""

    def __init__(self, hide_cached_tokens: bool, hide_usage: bool) -> None:
        super().__init__(hide_cached_tokens)
        self._hide_usage = hide_usage
        self._events = EventReader()
        self._last_choice = b""  # held until the usage that follows it

    def feed(self, chunk: bytes) -> bytes:
        """Returns what the caller gets."""
        return b"".join(map(self._pass_on, self._events.split(chunk)))

    def flush(self) -> bytes:
        last = self._pass_on(bytes(self._events.rest))
        return last + self._last_choice

    def _pass_on(self, event: bytes) -> bytes:
        text = data_of(event)
        self.is_complete |= text == "[DONE]"
        message = self._read(text)
        if self._hide(message):
            event = _event(message)
        if not self._hide_usage:
            return event
        held, self._last_choice = self._last_choice, b""
        if message.get("usage") and not message.get("choices") and not self.error:
            return _with_fingerprint(held, message.get("system_fingerprint"))
        if self.is_complete and message.get("choices") and not self.error:
            self._last_choice, event = event, b""
        return held + event


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    """vLLM puts it in a stream's last event, which would have been this one."""
    if not (event and fingerprint) or b'"system_fingerprint"' in event:
        return event
    return _event(json.loads(data_of(event)) | {"system_fingerprint": fingerprint})


def _event(message: Json) -> bytes:
    return b"data: %s\n\n" % encode(message)


def _count(value: object) -> int:
    return value if isinstance(value, int) and 0 < value <= INT32_MAX else 0
