"""The slow text work before a request is queued: tokenizing it, and replaying a resumed answer."""

from array import array
from typing import NamedTuple

from baton.text.cache import SegmentCache, TenantCache
from baton.text.detokenizer import Detokenizer
from baton.text.prompts import Tokenized, check_grammar, field_of, tokenize
from baton.v1.common_pb2 import Grammar
from scheduler_svc.server import checks, limits
from scheduler_svc.server.errors import LENGTH, STOP, Status, invalid
from scheduler_svc.server.requests.params import Passthrough, Prompt, RequestParams, Resume
from scheduler_svc.server.requests.parts import AnswerParser, Parts
from scheduler_svc.server.requests.vocabulary import Vocabulary


class Prepared(NamedTuple):
    token_ids: "array[int]"
    grammar: Grammar | None
    parser: AnswerParser | None
    detokenizer: Detokenizer | None = None  # of a resumed answer, where it left off
    late_text: str = ""  # of the tokens that its client already has
    status: Status | None = None  # if those tokens were all of it


def prepare(
    vocabulary: Vocabulary, params: RequestParams, prompt: Prompt, cache: SegmentCache
) -> Prepared:
    """Not for the loop. Raises Refusal."""
    token_ids, grammar, output = _tokenize(vocabulary, params, prompt, cache.of(params.tenant))
    vocabulary.check(params, token_ids)
    parser = AnswerParser(output, params.request_id) if output else None
    prepared = Prepared(token_ids, grammar, parser)
    if params.resume is None or not params.resume.token_ids:
        return prepared
    return _replay(vocabulary, params, prepared, params.resume)


def _tokenize(
    vocabulary: Vocabulary, params: RequestParams, prompt: Prompt, cache: TenantCache
) -> Tokenized:
    assert not isinstance(prompt, Passthrough), "it goes straight to the core"
    if isinstance(prompt, array):
        if params.grammar and not params.grammar_checked:
            checks.refusing(check_grammar)(params.grammar)
        return Tokenized(prompt, params.grammar)
    if (codec := vocabulary.codec) is None:
        field = field_of(prompt)
        raise invalid(f"{field} needs a tokenizer, and the model has none; send prompt_token_ids")
    sizes = (vocabulary.context_tokens, vocabulary.size)
    return checks.refusing(tokenize)(codec, prompt, *sizes, cache, params.grammar)


def _replay(
    vocabulary: Vocabulary, params: RequestParams, prepared: Prepared, resume: Resume
) -> Prepared:
    prompt, parser, received = prepared.token_ids, prepared.parser, resume.token_ids
    checks.in_vocabulary("resume.token_ids", received, vocabulary.size)
    length = len(prompt) + len(received)
    checks.count("resume with its prompt", length, vocabulary.context_tokens, "tokens")
    detokenizer = vocabulary.detokenizer(params, prompt, parser)
    text, count = detokenizer.push_many(received)
    if count < len(received):
        raise invalid(f"resume.token_ids goes on after the answer stopped, at {count} tokens")
    full = len(received) == params.max_tokens or length == vocabulary.context_tokens
    status = STOP if detokenizer.stopped else LENGTH if full else None
    text += detokenizer.flush() if status else ""
    if parser is None:
        late_text = _after(text, resume.text_bytes, "text")
        return prepared._replace(detokenizer=detokenizer, late_text=late_text, status=status)
    parser.put_back(_unreceived(parser.take(text, last=status is not None), resume))
    return prepared._replace(detokenizer=detokenizer, status=status)


def _unreceived(parts: Parts, resume: Resume) -> Parts:
    checks.number("resume.tool_calls", resume.tool_calls, 0, len(parts.tool_calls))
    return Parts(
        _after(parts.text, resume.text_bytes, "text"),
        _after(parts.reasoning, resume.reasoning_bytes, "reasoning"),
        parts.tool_calls[resume.tool_calls :],
    )


def _after(text: str, received_bytes: int, kind: str) -> str:
    data, field = text.encode(), f"resume.{kind}_bytes"
    checks.number(field, received_bytes, 0, len(data))
    try:
        rest = data[received_bytes:].decode()
    except UnicodeDecodeError:
        raise invalid(f"{field} is {received_bytes}, inside a character") from None
    checks.count(f"the {kind} after {field}", len(rest), limits.MAX_UNSENT_TEXT_CHARS, "characters")
    return rest
