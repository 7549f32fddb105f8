"""Asks a real model for answers to varied JSON Schemas, preempts them, and validates each.

It exits with 1 unless all are valid. Run it as `python -m benchmarks.grammar_validity`.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema

from baton.client import Answer, Client
from tests.support.cluster import Cluster, read_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("recompute", "swap", "pause")

_THINGS = ("a person", "a city", "a book", "an order", "a recipe", "a bug report", "a flight")
_NAMES = ("name", "id", "size", "tags", "status", "owner", "notes", "price", "größe", "due date")
_LEAVES = (
    {"type": "string", "maxLength": 24},
    {"type": "string", "minLength": 3, "maxLength": 8},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "minimum": 10, "maximum": 999, "multipleOf": 5},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 100, "multipleOf": 0.25},
    {"type": "boolean"},
    {"type": ["string", "null"], "maxLength": 12},
    {"enum": ["open", "closed", 'say "hi"', 7, None]},
    {"const": {"v": [1, "é"]}},
    {"$ref": "#/$defs/point"},
)
_COORDINATE = {"type": "integer", "minimum": 0, "maximum": 99}
_POINT = {"type": "array", "prefixItems": [_COORDINATE] * 2, "minItems": 2, "items": False}

Schema = dict[str, Any]


_FORMATS = jsonschema.FormatChecker()


@_FORMATS.checks("date")
def _is_date(value: object) -> bool:
    """RFC 3339 has a year 0000, which Python lacks. It is a leap year, as 2000 is."""
    shifted = re.sub("^0000", "2000", value) if isinstance(value, str) else value
    return jsonschema.FormatChecker().conforms(shifted, "date")


def make_schema(seed: int) -> Schema:
    """Strings and arrays have limits, so that a small model's answer ends within `max_tokens`."""
    return _object(random.Random(seed), depth=2) | {"$defs": {"point": _POINT}}


def _object(rng: random.Random, depth: int) -> Schema:
    names = rng.sample(_NAMES, rng.randint(depth + 1, depth + 2))
    return {
        "type": "object",
        "properties": {name: _value(rng, depth - 1) for name in names},
        "required": names[: depth + 1],
        "additionalProperties": False,
    }


def _value(rng: random.Random, depth: int) -> Schema:
    match rng.randrange(8) if depth >= 0 else None:
        case 0:
            return _object(rng, depth)
        case 1:
            return {"type": "array", "items": _value(rng, depth - 1), "minItems": 1, "maxItems": 3}
        case 2:
            return {"anyOf": rng.sample(_LEAVES, 2)}
    return rng.choice(_LEAVES)


def preempted_answers(client: Client, seeds: range) -> list[Answer]:
    """The worker has a slot for each. Once all have begun, urgent requests take every slot."""
    streams = [
        client.generate(
            messages=[{"role": "user", "content": f"Describe {_THINGS[seed % 7]} in JSON."}],
            json_schema=make_schema(seed),
            temperature=0.8 if seed % 2 else 0,
            seed=seed,
            max_tokens=500,
            priority=10,
        )
        for seed in seeds
    ]
    for stream in streams:
        read_tokens(stream, 2)
    urgent = [client.generate("Hi", max_tokens=4, ignore_eos=True, priority=0) for _ in seeds]
    return [stream.result() for stream in urgent + streams][len(urgent) :]


def fault_of(answer: Answer, schema: Schema) -> str | None:
    try:
        jsonschema.validate(json.loads(answer.text), schema, format_checker=_FORMATS)
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).partition("\n")[0]
    return None if answer.finish_reason == "stop" else "it did not end"


def run(
    folder: Path, model: str, count: int, slots: int, **flags: Any
) -> Iterator[tuple[str, Answer, str | None]]:
    """Each answer, with the mode of preemption and its fault, if it has one."""
    with Cluster(folder) as cluster:
        cluster.add(
            "decode", model=model, mixed=True, max_sequences=slots, kv_tokens=640 * slots, **flags
        )
        for wave, first in enumerate(range(0, count, slots)):
            mode, seeds = MODES[wave % len(MODES)], range(first, min(first + slots, count))
            cluster.replace_scheduler(preemption_mode=mode)
            cluster.wait_ready()
            for seed, answer in zip(seeds, preempted_answers(cluster.client, seeds), strict=True):
                yield mode, answer, fault_of(answer, make_schema(seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--answers", type=int, default=100)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = {"device": given.device, "threads": None}
        results = list(run(Path(folder), given.model, given.answers, slots=20, **flags))
    for _, answer, fault in results:
        if fault:
            print(f"invalid: {fault}: {answer.text!r}")
    print("mode       answers  preempted  valid  tokens")
    for mode in MODES:
        own = [(answer, fault) for used, answer, fault in results if used == mode]
        preempted = sum(answer.usage.preemptions > 0 for answer, _ in own)
        valid, tokens = sum(not fault for _, fault in own), sum(len(a.token_ids) for a, _ in own)
        print(f"{mode:9}{len(own):9}{preempted:11}{valid:7}{tokens:8}")
    sys.exit(any(fault for *_, fault in results))


if __name__ == "__main__":
    main()
