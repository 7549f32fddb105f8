"""Builds Chat messages and codecs, and reads what a parser or a grammar makes of an answer."""

import json
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.text import Codec
from baton.text.cache import SegmentCache
from baton.text.parts import Reasoning
from baton.text.prompts import check_chat, tokenize
from baton.v1 import worker_pb2
from baton.v1.scheduler_pb2 import Chat, ChatMessage, Tool, ToolCall

END = "</s>"
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": END}
QUESTION = [{"role": "user", "content": "Go on."}]


class Parsed(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: tuple = ()  # of names and arguments


def function(name, parameters=None, description=None, strict=None):
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def called(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_of(messages=QUESTION, tools=(), **fields):
    """From the dicts that transformers takes."""
    chat = Chat(**fields)
    for message in messages:
        calls = [
            ToolCall(id=c["id"], name=c["function"]["name"], arguments_json=_json(c["function"]))
            for c in message.get("tool_calls", ())
        ]
        plain = {key: message.get(key) for key in ("role", "content", "tool_call_id", "name")}
        reasoning = message.get("reasoning_content")
        chat.messages.append(ChatMessage(**plain, reasoning=reasoning, tool_calls=calls))
    for tool in tools:
        given = dict(tool["function"])
        schema = json.dumps(given.pop("parameters")) if "parameters" in given else ""
        chat.tools.append(Tool(**given, parameters_json=schema))
    return chat


def _json(call):
    arguments = call["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def parse(output, pieces, request_id="r"):
    parser = output.parser(request_id)
    parts = [*(part for piece in pieces for part in parser.push(piece)), *parser.flush()]
    return Parsed(
        "".join(part for part in parts if isinstance(part, str)),
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        tuple((p.name, json.loads(p.arguments_json)) for p in parts if isinstance(p, ToolCall)),
    )


class Model:
    """A template with a tokenizer of single bytes, and of these added tokens."""

    def __init__(self, template, special=(), added=(), **fields):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens([END, *special])
        self.tokenizer.add_tokens(list(added))
        self.end_id = self.tokenizer.token_to_id(END)
        source = self.tokenizer.to_str()
        self.codec = Codec(
            worker_pb2.Tokenizer(
                tokenizer_json=source,
                chat_template=template,
                special_tokens=SPECIAL_TOKENS,
                **fields,
            )
        )
        self._vocabulary = LLTokenizer(source, eos_token=self.end_id)

    def tokenize(self, chat, grammar=None, cache=None):
        check_chat(chat)
        return tokenize(self.codec, chat, 2**22, 2**20, (cache or SegmentCache()).of(""), grammar)

    def render(self, chat):
        return self.tokenizer.decode(self.tokenize(chat).token_ids, skip_special_tokens=False)

    def read(self, tokenized, answer):
        """An answer's text or tokens, decoded and parsed as a reader of its stream would."""
        token_ids = self.codec.encode(answer) if isinstance(answer, str) else answer
        decoder = self.codec.decoder(tokenized.token_ids, tokenized.output)
        return parse(tokenized.output, [*map(decoder.push, token_ids), decoder.flush()])

    def allows(self, tokenized, answer):
        matcher, token_ids = self._matcher(tokenized), list(self.codec.encode(answer))
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def sample(self, tokenized, rng, most_tokens=1500):
        """A random answer of the grammar, drawn to what ends a part. None: it is too long."""
        matcher, token_ids = self._matcher(tokenized), []
        closers = set(self.codec.encode('"}]\n</>,parameter_think'))
        while len(token_ids) < most_tokens:
            allowed = [i for i, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            weights = [200 if i >= self.end_id else 20 if i in closers else 1 for i in allowed]
            (token_id,) = rng.choices(allowed, weights)
            if token_id == self.end_id:
                return token_ids
            spelled = [token_id]
            if len(allowed) > 100 and rng.random() < 0.3:  # free text would never get to these
                spelled = list(self.codec.encode(rng.choice(["\n</parameter>", "</think>"])))
            token_ids += spelled[: matcher.try_consume_tokens(spelled)]
        return None

    def _matcher(self, tokenized):
        source = LLMatcher.grammar_from_lark(tokenized.grammar.lark)
        matcher = LLMatcher(self._vocabulary, source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher
