"""Measures the cached tokens that chats get on two real vLLM servers, beside fixed routing.

    python -m benchmarks.engine_caches        after `make tools`

Chats of several turns share a system prompt. With fixed routing each goes straight to one server,
half of them to each. Through Baton they carry no session id, and go in three ways: as tokens with
KV events, as tokens with the scheduler's guess, and as passthroughs. Each way is run with one
request at a time, and with all chats at once. The cached tokens are vLLM's own figures.

It exits with 1 if Baton gets under 95% of what fixed routing gets.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.long_chats import Chats, Totals, hold
from tests.support.models.checkpoints import SMOLLM2
from tests.support.rigs.vllm_cluster import CACHE_WAYS, KV_EVENTS, MODEL, behind_baton
from tests.support.rigs.vllm_server import VllmServer

LEAST_SHARE = 0.95


def measure(name: str, chats: Chats, urls: list[str], servers: list[VllmServer], at_once: bool):
    def answers() -> list[float]:
        return [server.metric("vllm:request_success_total") for server in servers]

    before, start_s = answers(), time.monotonic()
    totals = hold(chats, urls, MODEL, at_once=at_once)
    split = " + ".join(f"{new - old:.0f}" for new, old in zip(answers(), before, strict=True))
    print(
        f"{name:<12} {'at once' if at_once else 'in turn'}: {totals.cached_tokens:>6,} of "
        f"{totals.prompt_tokens:,} prompt tokens cached, {split} turns, "
        f"{time.monotonic() - start_s:.0f} s",
        flush=True,
    )
    return totals


def compare(chats: Chats, servers: list[VllmServer], folder: Path) -> dict[str, float]:
    fixed: dict[bool, Totals] = {
        at_once: measure("fixed", chats, [server.url for server in servers], servers, at_once)
        for at_once in (False, True)
    }
    shares = {}
    for way in CACHE_WAYS:
        with behind_baton(folder / way, servers, way, max_sequences=chats.chats) as cluster:
            for at_once, best in fixed.items():
                got = measure(way, chats, [cluster.gateways[0].url], servers, at_once)
                name = f"{way}, {'at once' if at_once else 'in turn'}"
                shares[name] = got.cached_tokens / best.cached_tokens
    return shares


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=SMOLLM2, help="a Hugging Face name or a folder")
    for name, default in Chats(chats=6, turns=5)._asdict().items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    options = vars(parser.parse_args())
    model, chats = options.pop("model"), Chats(**options)
    flags = {"served_model_name": MODEL, "max_num_seqs": chats.chats, "max_model_len": 2048}
    flags |= {"enable_prompt_tokens_details": True, "kv_events_config": KV_EVENTS}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [
            stack.enter_context(closing(VllmServer(folder / n, model, **flags))) for n in "ab"
        ]
        shares = compare(chats, [server.wait_ready() for server in servers], folder)
    for name, share in shares.items():
        print(f"{name:<22} {share:.1%} of fixed routing's cached tokens")
    return int(min(shares.values()) < LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
