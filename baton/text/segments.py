"""Cuts a text into segments whose token ids, end to end, are exactly those of the whole text.

A conversation's next turn repeats most segments of the last, so only the new ones need tokenizing.
A tokenizer first splits a text at its added tokens, then normalizes each part, splits it into
words, and encodes each word alone. So there are two kinds of place where it is sure to split:

- before a *marker*, an added token such as `<|im_start|>` that always matches where it is spelled;
- between a letter and the space before the next word, if it is known to split words there.

A tokenizer that is not known to have either is given the text whole.
"""

import json
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

# Shorter segments would cost more to look up, and longer ones to tokenize again as they grow.
MIN_CHARS = 512
# How far a marker is sought before a word will do. Cuts at markers fall in the same places again
# after a template has rewritten an earlier turn. It also bounds how long a search holds the GIL.
WINDOW_CHARS = 2048

_MAX_MARKERS = 64
_NOT_IN_WORDS = frozenset(string.punctuation) - {"_"}
_WORD_GAP = re.compile("(?<=[A-Za-z]) (?=[A-Za-z])")
_NOWHERE = re.compile("(?!)")

# These never look behind, and never match or look past a space that follows a letter.
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3_WORDS = (
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
QWEN_2_WORDS = LLAMA_3_WORDS.replace("{1,3}", "")
O200K_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
    rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


class Segmenter:
    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        """Only added tokens in `template_text` serve as markers, since there may be thousands."""
        added = list(tokenizer.get_added_tokens_decoder().values())
        raw = [token for token in added if not token.normalized]  # these are matched first
        used = [token.content for token in raw if token.content in template_text]
        markers = [each for each in used[:_MAX_MARKERS] if _always_matches(each, raw)]
        self._marker = re.compile("|".join(map(re.escape, markers))) if markers else _NOWHERE
        self._gap = _WORD_GAP if _splits_at_gaps(tokenizer, added) else _NOWHERE

    def split(self, text: str) -> list[str]:
        starts = [0, *self._cuts(text)]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]

    def _cuts(self, text: str) -> Iterator[int]:
        """Each follows from the last and the text just after it, so adding text moves few."""
        at = MIN_CHARS
        while at < len(text):
            end = at + WINDOW_CHARS
            found = self._marker.search(text, at, end)
            if found := found or self._gap.search(text, end, end + WINDOW_CHARS):
                yield found.start()
            at = found.start() + MIN_CHARS if found else end


def special_affixes(tokenizer: Tokenizer) -> tuple[list[int], list[int]] | None:
    """The ids that it puts before and after a text, such as BOS. None: it does more than that."""
    before: list[int] = []
    after: list[int] = []
    steps = _steps(tokenizer.post_processor, "processors")
    steps = [step for step in steps if step["type"] != "ByteLevel"]  # which only moves offsets
    if not steps:
        return before, after
    if len(steps) > 1 or steps[0]["type"] != "TemplateProcessing":
        return None
    pieces, texts = steps[0]["single"], 0
    for piece in pieces:
        if "Sequence" in piece:
            texts += 1
        else:
            token_ids = steps[0]["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
            (after if texts else before).extend(token_ids)
    return (before, after) if texts == 1 else None


def _always_matches(marker: str, tokens: Iterable[AddedToken]) -> bool:
    """Whether an added token begins wherever this is spelled, whatever comes before it.

    The cut goes before it, as Metaspace may treat a text's first word specially.
    """
    # After punctuation or at the end of a text, a `single_word` or `rstrip` token does the same.
    if marker[:1] not in _NOT_IN_WORDS:
        return False
    for token in tokens:
        content = token.content
        # It may be this one that matches: the longest does.
        if _overlap(content, marker) and (token.lstrip or token.single_word):
            return False
        inner = (at for at in range(1, len(content)) if content[at] == marker[0])
        if any(_overlap(content[at:], marker) for at in inner):  # it could run across the cut
            return False
    return True


def _overlap(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


def _splits_at_gaps(tokenizer: Tokenizer, added: Sequence[AddedToken]) -> bool:
    if any(map(_could_take_a_gap, added)):
        return False
    # NFC changes neither a space nor what comes before one. Others may strip, prepend or replace.
    if any(step["type"] != "NFC" for step in _steps(tokenizer.normalizer, "normalizers")):
        return False
    steps = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    steps = [step for step in steps if step["type"] != "Digits"]  # a gap has no digit beside it
    # Later steps see one word at a time. Metaspace would ask whether it is the first.
    local = all(step["type"] in ("ByteLevel", "Split") for step in steps[1:])
    return bool(steps) and local and _splits_words(steps[0])


def _could_take_a_gap(token: AddedToken) -> bool:
    content = token.content
    spans_it = " " in content and (content == " " or not content.isspace())
    return spans_it or (token.rstrip and content[-1:].isalpha())


def _splits_words(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "ByteLevel", "use_regex": True} | {"type": "Metaspace", "split": True}:
            return True
        case {
            "type": "Split",
            "behavior": "Isolated",
            "invert": False,
            "pattern": {"Regex": words},
        }:
            return words in (LLAMA_3_WORDS, QWEN_2_WORDS, O200K_WORDS)
    return False


def _steps(stage: Any, list_name: str) -> list[dict[str, Any]]:
    """The settings of each step of one stage of a tokenizer, which the library gives as JSON."""
    if stage is None:
        return []
    settings = json.loads(stage.__getstate__())
    return list(settings[list_name]) if settings["type"] == "Sequence" else [settings]
