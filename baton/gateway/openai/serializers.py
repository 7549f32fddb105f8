"""The JSON of answers, for chats and for plain completions."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, ClassVar

from baton.client import Answer, Logprobs
from baton.gateway.http.sse import dumps, event
from baton.gateway.openai.logprobs import CompletionLogprobs, chat_logprobs
from baton.gateway.openai.request import CompletionRequest

WriteLogprobs = Callable[[Sequence[Logprobs]], dict[str, Any]]


class Serializer(ABC):
    """Writes the reply to one request, whole or as server-sent events."""

    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _TEXT: ClassVar[str]  # a choice's field for new text, which goes in place of the %s
    _NO_TEXT: ClassVar[str]

    def __init__(self, request_id: str, model: str, request: CompletionRequest) -> None:
        self.has_logprobs = request.options.get("logprobs") is not None
        self._request = request
        self._head = {"id": request_id, "created": int(time.time()), "model": model}
        head = self._head | {"object": self._CHUNK_OBJECT}
        # An event is joined from strings, which is much quicker than encoding it whole.
        self._start = (
            "data: " + dumps(head | {"usage": None} if request.include_usage else head)[:-1]
        )

    @abstractmethod
    def logprobs_writer(self) -> WriteLogprobs:
        """A new one for each choice."""

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    def full_response(self, answers: Sequence[Answer]) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                **self._content(answer.text),
                "logprobs": self.logprobs_writer()(answer.logprobs) if self.has_logprobs else None,
                "finish_reason": answer.finish_reason,
            }
            for index, answer in enumerate(answers)
        ]
        return self._head | {
            "object": self._OBJECT,
            "choices": choices,
            "usage": self._usage(answers),
        }

    def first_event(self, index: int) -> str:
        return ""

    def text_event(self, index: int, text: str, logprobs: str) -> str:
        return self._event(index, self._TEXT % quoted(text), logprobs)

    def around_text(self, index: int) -> tuple[str, str]:
        """What comes before and after the quoted text in a `text_event` with no logprobs."""
        before, _, after = self.text_event(index, "", "null").rpartition('""')
        return before, after

    def last_event(self, index: int, finish_reason: str) -> str:
        return self._event(index, self._NO_TEXT, "null", quoted(finish_reason))

    def closing_events(self, answers: Sequence[Answer]) -> str:
        usage = self._head | {
            "object": self._CHUNK_OBJECT,
            "choices": [],
            "usage": self._usage(answers),
        }
        return (event(usage) if self._request.include_usage else "") + "data: [DONE]\n\n"

    def _event(self, index: int, content: str, logprobs: str, finish_reason: str = "null") -> str:
        return (
            f'{self._start},"choices":[{{"index":{index},{content},'
            f'"logprobs":{logprobs},"finish_reason":{finish_reason}}}]}}\n\n'
        )

    def _usage(self, answers: Sequence[Answer]) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        prompts = [answer.usage for answer in answers[:: self._request.n]]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        output_tokens = sum(answer.usage.output_tokens for answer in answers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }


class ChatSerializer(Serializer):
    _OBJECT, _CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"
    _TEXT, _NO_TEXT = '"delta":{"content":%s}', '"delta":{}'

    def logprobs_writer(self) -> WriteLogprobs:
        return chat_logprobs

    def first_event(self, index: int) -> str:
        return self._event(index, '"delta":{"role":"assistant","content":""}', "null")

    def _content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}


class CompletionSerializer(Serializer):
    _OBJECT = _CHUNK_OBJECT = "text_completion"
    _TEXT, _NO_TEXT = '"text":%s', '"text":""'

    def logprobs_writer(self) -> WriteLogprobs:
        return CompletionLogprobs()

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}
