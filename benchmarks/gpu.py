"""Every figure that needs a GPU, each beside its floor or baseline, in under ten minutes.

    python benchmarks/gpu.py            # Llama 3 8B's shape with random weights, on an 80 GB GPU
    python benchmarks/gpu.py --tiny     # a tiny model on the CPU, only to show that this works

It needs no network. Each part runs in a process of its own, so it has the whole GPU, and one that
fails or hangs leaves the others' figures standing. `steps` and `reference` run without
OpenTelemetry, Typer and gRPC's health and reflection packages. The rest need all that Baton does.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("steps", "reference", "mixed", "split")
LAST_WORDS_S = 5
TINY = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 65536,
}


def run_part(part: str, flags: list[str], figures: Path, limit_s: float) -> bool:
    arguments = {
        "steps": ["benchmarks.step_times"],
        "reference": ["benchmarks.gpu_reference", str(figures)],
    }.get(part, ["benchmarks.gpu_serving", str(figures), part])
    print(f"\n## {part}\n", flush=True)
    return run_python(["-m", *arguments, *flags], limit_s)


def run_python(arguments: list[str], limit_s: float) -> bool:
    """One that overruns is interrupted first, so it shows where it was and its workers' logs."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", *arguments],
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
        # The children of a background job would ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return not process.wait(limit_s)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(LAST_WORDS_S)
        process.kill()
    print("out of time: run this part alone with --only, or raise --limit-s", file=sys.stderr)
    return False


def run_parts(parts: list[str], flags: list[str], figures: Path, limit_s: float) -> list[str]:
    """Returns those that failed. One that hangs leaves each later one half of an equal share."""
    deadline_s, kept_s = time.monotonic() + limit_s, limit_s / len(parts) / 2
    return [
        part
        for done, part in enumerate(parts, 1)
        if not run_part(
            part, flags, figures, deadline_s - (len(parts) - done) * kept_s - time.monotonic()
        )
    ]


def summarize(figures: list[dict]) -> None:
    layouts = [figure for figure in figures if "layout" in figure]
    baseline = next((f["tokens_per_s"] for f in figures if "layout" not in f), None)
    if not layouts:
        return
    print("\n## through the scheduler\n")
    print(
        "| layout | output tokens a second | times transformers (target 4) "
        "| busy in decode (target 97%) | p99 gap alone, ms | under long prompts, ms "
        "| times alone (target 2) | their first token, ms |\n" + "|---" * 8 + "|"
    )
    for row in layouts:
        rate, alone_ms, loaded_ms = row["tokens_per_s"], row["alone_ms"], row["loaded_ms"]
        times = f"{rate / baseline:.2f}" if baseline else "not measured"
        print(
            f"| {row['layout']} | {rate:.0f} | {times} | {row['busy_percent']:.1f}% "
            f"| {alone_ms:.1f} | {loaded_ms:.1f} | {loaded_ms / alone_ms:.2f} "
            f"| {row['ttft_ms']:.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--limit-s", type=float, default=570, help="for all the parts together")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags, figures = ["--model=llama3-8b", "--device=cuda"], Path(folder, "figures.jsonl")
        figures.touch()
        if args.tiny:
            Path(folder, "config.json").write_text(json.dumps(TINY))
            flags = [f"--model={folder}", "--device=cpu", "--shrink=32"]
        failed = run_parts(args.only, flags, figures, args.limit_s)
        summarize([json.loads(line) for line in figures.read_text().splitlines()])
    if failed:
        sys.exit(f"not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
