"""Measures the tokens a second of a batch with grammars, in turns with the same batch without.

It goes through a real scheduler and worker. Every request of every round has a schema of its own,
so the time includes compiling. Run it as `python -m benchmarks.grammar_cost`.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from baton.client import Client
from benchmarks.grammar_validity import MODEL, Schema, make_schema
from tests.support.cluster import Cluster


def endless_schema(seed: int) -> Schema:
    """No answer reaches its end, after which masks would cost nothing."""
    item = make_schema(seed)
    return {"$defs": item.pop("$defs"), "type": "array", "items": item, "minItems": 100}


def tokens_per_s(client: Client, schemas: list[Schema | None], tokens: int) -> float:
    started_s = time.perf_counter()
    streams = [
        client.generate(
            "JSON:", json_schema=schema, max_tokens=tokens, ignore_eos=True, temperature=0.8, seed=i
        )
        for i, schema in enumerate(schemas)
    ]
    total = sum(len(stream.result().token_ids) for stream in streams)
    return total / (time.perf_counter() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--toy-step-ms", type=float, help="for --model toy, whose steps overlap")
    given = parser.parse_args()
    batch, tokens, ratios = given.batch, given.tokens, []
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        flags = {"device": given.device, "threads": None, "toy_step_ms": given.toy_step_ms}
        flags |= {"max_sequences": batch, "kv_tokens": batch * (tokens + 64)}
        cluster.add("decode", model=given.model, mixed=True, **flags)
        cluster.wait_ready()
        tokens_per_s(cluster.client, [None, endless_schema(-1)], 4)
        print("tokens a second:  plain  grammars  kept")
        for turn in range(given.rounds):
            schemas = [endless_schema(turn * batch + i) for i in range(batch)]
            sides = [("plain", [None] * batch), ("grammars", schemas)][:: -1 if turn % 2 else 1]
            rates = {name: tokens_per_s(cluster.client, each, tokens) for name, each in sides}
            ratios.append(rates["grammars"] / rates["plain"])
            print(f"{rates['plain']:23.1f}{rates['grammars']:10.1f}{ratios[-1]:6.0%}", flush=True)
    print(f"median kept: {statistics.median(ratios):.0%}")


if __name__ == "__main__":
    main()
