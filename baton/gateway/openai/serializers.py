"""The JSON of answers, for chats and for plain completions."""

import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, ClassVar

from baton.client import Logprobs
from baton.gateway.http.sse import dumps, event
from baton.gateway.pipeline.api import Outcome, Serializer, SerializerArgs
from baton.gateway.reading import custom_tools
from baton.gateway.reading.logprobs import CompletionLogprobs, chat_logprobs
from baton.text.parts import Part, Reasoning
from baton.v1.scheduler_pb2 import Chat, ToolCall

WriteLogprobs = Callable[[Sequence[Logprobs]], dict[str, Any]]


class _ChoicesSerializer(Serializer):
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _TEXT: ClassVar[str]  # a choice's field for new text, which goes in place of the %s
    _NO_TEXT: ClassVar[str]

    def __init__(self, args: SerializerArgs, **more: str) -> None:
        assert args.request is not None
        self._request = args.request
        self._form = args.request.form
        self._head = {"id": args.request_id, "created": int(time.time()), "model": args.model}
        self._head |= more
        head = self._head | {"object": self._CHUNK_OBJECT}
        # An event is joined from strings, which is much quicker than encoding it whole.
        self._start = (
            "data: " + dumps(head | {"usage": None} if args.request.include_usage else head)[:-1]
        )

    @abstractmethod
    def _write_logprobs(self, index: int) -> WriteLogprobs: ...

    @abstractmethod
    def _content(self, index: int, parts: Sequence[Part]) -> dict[str, Any]: ...

    def full_response(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        has_logprobs = self._request.options.get("logprobs") is not None
        choices = [
            {
                "index": index,
                **self._content(index, outcome.parts),
                "logprobs": self._write_logprobs(index)(outcome.logprobs) if has_logprobs else None,
                "finish_reason": self._finish_reason(outcome),
            }
            for index, outcome in enumerate(outcomes)
        ]
        return self._head | {
            "object": self._OBJECT,
            "choices": choices,
            "usage": self._usage(outcomes),
        }

    def around_text(self, index: int) -> tuple[str, str]:
        before, _, after = self._event(index, self._TEXT % '""').rpartition('""')
        return before, after

    def last_event(self, index: int, outcome: Outcome) -> str:
        return self._event(index, self._NO_TEXT, (), quoted(self._finish_reason(outcome)))

    def closing_events(self, outcomes: Sequence[Outcome]) -> str:
        if not self._request.include_usage:
            return "data: [DONE]\n\n"
        last = {"object": self._CHUNK_OBJECT, "choices": [], "usage": self._usage(outcomes)}
        return event(self._head | last) + "data: [DONE]\n\n"

    def _finish_reason(self, outcome: Outcome) -> str:
        is_legacy = self._form.legacy_calls and outcome.finish_reason == "tool_calls"
        return "function_call" if is_legacy else outcome.finish_reason

    def _event(
        self, index: int, content: str, logprobs: Sequence[Logprobs] = (), finish: str = "null"
    ) -> str:
        written = dumps(self._write_logprobs(index)(logprobs)) if logprobs else "null"
        return (
            f'{self._start},"choices":[{{"index":{index},{content},'
            f'"logprobs":{written},"finish_reason":{finish}}}]}}\n\n'
        )

    def _usage(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        prompts = [outcome.usage for outcome in outcomes[:: self._request.n]]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        output_tokens = sum(outcome.usage.output_tokens for outcome in outcomes)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
        }
        if reasoning_tokens := sum(outcome.reasoning_tokens for outcome in outcomes):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


class ChatSerializer(_ChoicesSerializer):
    _OBJECT, _CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"
    _TEXT, _NO_TEXT = '"delta":{"content":%s}', '"delta":{}'

    def __init__(self, args: SerializerArgs) -> None:
        super().__init__(args, service_tier=args.service_tier)
        self._calls_sent: Counter[int] = Counter()  # by choice

    def first_event(self, index: int, prompt_tokens: int) -> str:
        return self._event(
            index, f'"delta":{{"role":"assistant","content":{quoted(self._echo())}}}'
        )

    def part_events(self, index: int, parts: Sequence[Part], logprobs: Sequence[Logprobs]) -> str:
        """Each part has its own event, since some clients read only one field of a delta."""
        deltas = [delta for part in parts if (delta := self._delta(index, part))]
        if logprobs and not deltas:
            deltas = [self._TEXT % '""']
        return "".join(self._event(index, d, () if at else logprobs) for at, d in enumerate(deltas))

    def _write_logprobs(self, index: int) -> WriteLogprobs:
        return chat_logprobs

    def _delta(self, index: int, part: Part) -> str:
        if isinstance(part, str):
            return self._TEXT % quoted(part)
        if isinstance(part, Reasoning):
            delta = self._reasoning(part.text)
        elif self._form.legacy_calls:
            delta = {"function_call": _function(part)}
        else:
            delta = {"tool_calls": [{"index": self._calls_sent[index]} | self._call(part)]}
            self._calls_sent[index] += 1
        return f'"delta":{dumps(delta)}' if delta else ""

    def _content(self, index: int, parts: Sequence[Part]) -> dict[str, Any]:
        text = self._echo() + "".join(part for part in parts if isinstance(part, str))
        calls = [part for part in parts if isinstance(part, ToolCall)]
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        message |= self._reasoning("".join(p.text for p in parts if isinstance(p, Reasoning)))
        if calls and self._form.legacy_calls:
            message |= {"content": text or None, "function_call": _function(calls[0])}
        elif calls:
            message |= {"content": text or None, "tool_calls": [*map(self._call, calls)]}
        return {"message": message}

    def _reasoning(self, text: str) -> dict[str, Any]:
        """Clients of DeepSeek and llama.cpp read the first name, and those of vLLM the second."""
        is_shown = text and not self._form.hides_reasoning
        return {"reasoning_content": text, "reasoning": text} if is_shown else {}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if call.name in self._form.custom_tools:
            custom = {"name": call.name, "input": custom_tools.to_input(call.arguments_json)}
            return {"id": call.id, "type": "custom", "custom": custom}
        return {"id": call.id, "type": "function", "function": _function(call)}

    def _echo(self) -> str:
        """As in vLLM: the last message, if it is the assistant's."""
        chat = self._request.prompts[0]
        if self._form.echo and isinstance(chat, Chat) and chat.messages[-1].role == "assistant":
            return chat.messages[-1].content
        return ""


class CompletionSerializer(_ChoicesSerializer):
    _OBJECT = _CHUNK_OBJECT = "text_completion"
    _TEXT, _NO_TEXT = '"text":%s', '"text":""'

    def __init__(self, args: SerializerArgs) -> None:
        super().__init__(args)
        self._logprobs: dict[int, CompletionLogprobs] = defaultdict(CompletionLogprobs)

    def first_event(self, index: int, prompt_tokens: int) -> str:
        return self._event(index, self._TEXT % quoted(self._echo(index))) if self._form.echo else ""

    def part_events(self, index: int, parts: Sequence[Part], logprobs: Sequence[Logprobs]) -> str:
        return self._event(index, self._TEXT % quoted("".join(map(str, parts))), logprobs)

    def _write_logprobs(self, index: int) -> WriteLogprobs:
        return self._logprobs[index]

    def _content(self, index: int, parts: Sequence[Part]) -> dict[str, Any]:
        return {"text": self._echo(index) + "".join(map(str, parts))}

    def _echo(self, index: int) -> str:
        return str(self._request.prompts[index // self._request.n]) if self._form.echo else ""


def _function(call: ToolCall) -> dict[str, str]:
    return {"name": call.name, "arguments": call.arguments_json}
