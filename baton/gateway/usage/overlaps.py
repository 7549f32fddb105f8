"""Finds what schedulers have counted more than once. The order of collecting does not matter.

A scheduler counts each call in full, whatever its caller claims. Only what another counted part
shows to be the same is taken off, so no claim can make a token free.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from baton.gateway.usage.records import Part

#: By day, tenant, model and the name of a count.
Overlaps = Counter[tuple[str, str, str, str]]

_Answer = list[Part]  # in order, so the last is the one whose usage its client was told


def find_overlaps(parts: Iterable[Part]) -> Overlaps:
    """Among the parts of one prompt."""
    overlaps: Overlaps = Counter()

    def take_off(part: Part, **counts: int) -> None:
        for name, count in counts.items():
            overlaps[part.day, part.tenant, part.model, name] += count

    def take_off_prompt(part: Part, cached_tokens: int) -> None:
        take_off(part, requests=1, prompt_tokens=part.prompt_tokens, cached_tokens=cached_tokens)

    answers = _join(parts)
    for answer in answers:
        for later, part in enumerate(answer[:-1], 1):
            take_off_prompt(part, part.cached_tokens)
            take_off(part, output_tokens=max(_shared(part, other) for other in answer[later:]))
        take_off(answer[-1], cached_tokens=answer[-1].cached_tokens - _cached_tokens(answer))
    for answer in _further_choices(answers):
        take_off_prompt(answer[-1], _cached_tokens(answer))
    return overlaps


def _join(parts: Iterable[Part]) -> list[_Answer]:
    """A resume goes on from one answer that has not reached its client whole, or from none."""
    answers: dict[bytes, list[_Answer]] = defaultdict(list)
    for part in sorted(parts, key=_joining_order):
        same = answers[part.answer_digest]
        if answer := next((each for each in same if _continues(part, each)), None):
            answer.append(part)
        else:
            same.append([part])
    return [sorted(answer, key=_order) for same in answers.values() for answer in same]


def _joining_order(part: Part) -> tuple[object, ...]:
    """Each part comes after the one that wrote the tokens which it brings."""
    return _closes(part), part.resumed_tokens or 0, _order(part)


def _order(part: Part) -> tuple[object, ...]:
    """Time comes late in it, since a scheduler that was frozen ends the first part last."""
    return _closes(part), part.resumed_tokens is not None, part.complete, part.ended_s, part.id


def _closes(part: Part) -> bool:
    return part.complete and not part.in_doubt


def _continues(part: Part, answer: _Answer) -> bool:
    """It may bring more than they have only at another scheduler, as one may have been killed.

    Otherwise a caller could put any question after a prompt that it has paid for once.
    """
    if (brought := part.resumed_tokens) is None or _closes(answer[-1]):
        return False
    if any(each.instance == part.instance for each in answer):
        return any(_shared(part, each) >= brought for each in answer)
    return any(_shared(part, each) >= min(brought, each.output_tokens) for each in answer)


def _shared(one: Part, other: Part) -> int:
    """The number of first tokens in which they agree."""
    size = min(len(one.fingerprint), len(other.fingerprint))
    difference = int.from_bytes(one.fingerprint[:size]) ^ int.from_bytes(other.fingerprint[:size])
    return size - (difference.bit_length() + 7) // 8


def _cached_tokens(answer: _Answer) -> int:
    """A part may have found what an earlier one left in the same scheduler's caches."""
    return min(part.cached_tokens for part in answer if part.instance == answer[-1].instance)


def _further_choices(answers: Iterable[_Answer]) -> Iterable[_Answer]:
    """The lowest choice pays for the prompt. An index that comes again belongs to a new request."""
    times_seen: Counter[int] = Counter()
    requests = 0
    for answer in sorted(answers, key=lambda each: (each[-1].choice or 0, each[-1].ended_s)):
        if (index := answer[-1].choice) is not None:
            times_seen[index] += 1
            if times_seen[index] > requests:
                requests += 1
            else:
                yield answer
