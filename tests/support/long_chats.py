"""Chats of several turns, and how much of their prompts the servers had cached."""

import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai

_WORDS = "the a plan city visit early spring river museum walk market train and then to of".split()  # noqa: SIM905


class Chats(NamedTuple):
    """All begin with one system prompt. Each turn adds the last answer and a question."""

    chats: int = 4
    turns: int = 4
    system_words: int = 60
    question_words: int = 60
    answer_tokens: int = 8


class Totals(NamedTuple):
    prompt_tokens: int
    cached_tokens: int


def hold(chats: Chats, urls: list[str], model: str, *, at_once: bool, **fields) -> Totals:
    """Each chat keeps to one of the URLs. A new salt makes every call begin with empty caches."""
    fields |= {"cache_salt": secrets.token_hex(8), "ignore_eos": True}
    each = [_turns(chats, n, urls[n % len(urls)], model, fields) for n in range(chats.chats)]
    if at_once:
        with ThreadPoolExecutor(chats.chats) as pool:
            usages = [usage for chat in pool.map(list, each) for usage in chat]
    else:
        usages = []
        for turn in range(chats.turns):  # in a new order each time, or taking turns would do
            usages += map(next, random.Random(turn).sample(each, len(each)))
    details = [usage.prompt_tokens_details for usage in usages]
    return Totals(
        sum(usage.prompt_tokens for usage in usages),
        sum(each.cached_tokens for each in details if each),
    )


def _turns(chats, number, url, model, fields):
    messages = [{"role": "system", "content": _text("system", chats.system_words)}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        for turn in range(chats.turns):
            question = _text(f"{number} {turn}", chats.question_words)
            messages.append({"role": "user", "content": question})
            reply = client.chat.completions.create(
                model=model,
                messages=messages,
                max_tokens=chats.answer_tokens,
                temperature=0,
                extra_body=fields,
            )
            messages.append(
                {"role": "assistant", "content": reply.choices[0].message.content or ""}
            )
            yield reply.usage


def _text(seed, words):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))
