"""Output tokens a second on the CPU: a real `baton up` against transformers' batched `generate`.

Baton runs once with each `--model-impl`. All sides get the same prompts, cores and number type, and
their repeats alternate, so that a change in the machine's load falls on all. Flags that this script
does not know go to `baton up`.
"""

import argparse
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import psutil
import torch
import transformers

from baton.client import Client

Prompts = list[list[int]]
Side = Callable[[Prompts, int], Prompts]  # takes the prompts, and the length of their answers

BASELINE = "transformers' generate"


@contextlib.contextmanager
def cluster(flags: list[str]) -> Iterator[Client]:
    command = [sys.executable, "-m", "baton_cli", "up", "--port=0", "--http-port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            assert up.stdout
            if not (ready := re.search(r"gRPC on (\S+),", up.stdout.readline())):
                sys.exit("the cluster did not start")
            with Client(ready[1], credit_tokens=0) as client:
                yield client
        finally:
            up.terminate()


def through_baton(client: Client) -> Side:
    def answer(prompts: Prompts, output_tokens: int) -> Prompts:
        streams = [client.generate(p, max_tokens=output_tokens, ignore_eos=True) for p in prompts]
        return [stream.result().token_ids for stream in streams]

    return answer


def through_transformers(name: str) -> Side:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None

    def answer(prompts: Prompts, output_tokens: int) -> Prompts:
        ids = torch.tensor(prompts)
        with torch.inference_mode():
            out = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=output_tokens,
                do_sample=False,
            )
        return out[:, ids.shape[1] :].tolist()

    return answer


def cpu_s() -> float:
    """Of this process and the clusters. Other load on the machine changes it little."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--input-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--model-impl", nargs="+", default=["baton", "transformers"])
    args, up_flags = parser.parse_known_args()
    flags = [f"--model={args.model}", "--device=cpu", "--dtype=float32", "--log-level=warning"]

    rng = random.Random(0)
    with contextlib.ExitStack() as clusters:
        sides = {BASELINE: through_transformers(args.model)}
        for impl in args.model_impl:
            client = clusters.enter_context(cluster([*flags, f"--model-impl={impl}", *up_flags]))
            sides[f"--model-impl {impl}"] = through_baton(client)
        vocab_size = client.cluster().models[0].vocab_size
        rates: dict[str, list[float]] = {name: [] for name in sides}
        cpu_rates: dict[str, list[float]] = {name: [] for name in sides}
        equal = 0
        for repeat in range(args.repeats + 1):  # the first warms them up
            # New prompts each time, so that the prefix cache gives Baton nothing.
            prompts = [
                rng.choices(range(vocab_size), k=args.input_tokens) for _ in range(args.requests)
            ]
            answers = {}
            for name in sorted(sides, reverse=repeat % 2 == 1):
                started_s, started_cpu_s = time.perf_counter(), cpu_s()
                answers[name] = sides[name](prompts, args.output_tokens if repeat else 2)
                tokens = sum(map(len, answers[name]))
                rates[name].append(tokens / (time.perf_counter() - started_s))
                cpu_rates[name].append(tokens / (cpu_s() - started_cpu_s))
            equal += sum(
                len(set(map(tuple, each))) == 1 for each in zip(*answers.values(), strict=True)
            )

    print(
        f"{args.model}, float32, {args.requests} requests of {args.input_tokens} tokens in and "
        f"{args.output_tokens} out, {os.cpu_count()} CPUs"
    )
    for name, (_, *timed) in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(timed, rates[BASELINE][1:], strict=True)]
        print(
            f"{name:<27}{statistics.median(timed):7.1f} tokens a second ({min(timed):.1f} to "
            f"{max(timed):.1f}), {statistics.median(ratios):.2f} times generate's, "
            f"{statistics.median(cpu_rates[name][1:]):.1f} a CPU second"
        )
    print(f"{equal} of {args.requests * (args.repeats + 1)} answers were the same on all sides")


if __name__ == "__main__":
    main()
