"""Recognises a conversation that has no id by its opening, which each of its turns repeats.

The opening is all that comes before the first answer. Nothing is checked here: a body that makes no
sense has no opening, and is refused later.
"""

from collections.abc import Iterator

from xxhash import xxh3_64

from baton.gateway.http.fields import Json, is_list_of
from baton.gateway.http.sessions import Session
from baton.text.lanes import BYTES_PER_TOKEN

# A plain prompt does not say where its turns end, so this much of it stands for its opening.
PROMPT_OPENING_TOKENS = 256

_SYSTEM_ROLES = ("system", "developer")
_SYSTEM_FIELDS = ("system", "instructions")  # of Messages, and of Responses


def recognise(session: Session, body: Json) -> Session:
    """With a key for its cell, if its body has an opening."""
    items = body.get("messages") or body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if isinstance(items, list):
        contents, is_first_turn = _before_first_answer(items)
    else:
        contents, is_first_turn = _start_of_prompt(body.get("prompt")), True
    if not contents:
        return session
    digest = xxh3_64()
    for content in (*map(body.get, _SYSTEM_FIELDS), *contents):
        for text in _texts(content):
            digest.update(text.encode(errors="surrogatepass"))
    key = f"opening-{digest.hexdigest()}"
    return session._replace(cell_key=key, may_be_shared=True, is_first_turn=is_first_turn)


def _before_first_answer(items: list[object]) -> tuple[list[object], bool]:
    """The contents up to the end of the user's first messages, and whether no answer follows."""
    contents: list[object] = []
    has_user = False
    for at, item in enumerate(items):
        if not isinstance(item, dict):
            break
        if has_user and item.get("role") != "user":
            return contents, all(map(_is_system, items[at:]))
        has_user = item.get("role") == "user"
        contents.append(item.get("content"))
    return contents if has_user else [], True


def _is_system(item: object) -> bool:
    return isinstance(item, dict) and item.get("role") in _SYSTEM_ROLES


def _start_of_prompt(prompt: object) -> list[object]:
    if isinstance(prompt, str) and len(prompt) >= (
        chars := PROMPT_OPENING_TOKENS * BYTES_PER_TOKEN
    ):
        return [prompt[:chars]]
    if isinstance(prompt, list) and len(prompt) >= PROMPT_OPENING_TOKENS:
        start = prompt[:PROMPT_OPENING_TOKENS]
        return [str(start)] if is_list_of(int, start) else []
    return []


def _texts(content: object) -> Iterator[str]:
    """Clients move their cache marks from turn to turn, and turn a string into a part for one."""
    if isinstance(content, str):
        yield content
    for part in content if isinstance(content, list) else ():
        for name, value in part.items() if isinstance(part, dict) else ():
            if name not in ("type", "cache_control", "prompt_cache_breakpoint"):
                values = value.values() if isinstance(value, dict) else (value,)
                yield from (each for each in values if isinstance(each, str))
