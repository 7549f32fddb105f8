"""Runs the doctor, the GPU tests and the workers' benchmarks, most important first.

    python benchmarks/gpu.py                       # Llama 3 8B's shape, on a GPU of 80 GB
    python benchmarks/gpu.py --only doctor mixed   # some parts
    python benchmarks/gpu.py --tiny                # a tiny model on the CPU, to show that it runs

It needs no network. A part ends within 8 minutes, and one that fails or hangs leaves the others'
figures standing. Each result is written to the folder --out as it comes.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu import report
from benchmarks.gpu.job import Job
from benchmarks.gpu.processes import run_python
from benchmarks.gpu.results import Results

ROOT = Path(__file__).resolve().parents[2]
PART_LIMIT_S = 460  # with the wait for a stuck job's last words, that is under 8 minutes
# A part has the jobs of its baselines too. A job that several parts have runs once.
PARTS = {
    "doctor": ("doctor",),
    "mixed": ("mixed", "generate"),
    "tests": ("tests",),
    "reference": ("logits", "generate"),
    "steps": ("steps", "plain"),
    "host": ("host",),
    "split": ("split", "mixed"),
    "split-variants": ("split", "split-sm-target", "split-connections"),
    "cpu": ("cpu",),
}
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


def share_time(names: Sequence[str], limit_s: float) -> Iterator[tuple[str, float]]:
    """Each with its limit. One that hangs leaves each later one half of an equal share."""
    deadline_s = time.monotonic() + limit_s
    for done, name in enumerate(names, 1):
        kept_s = (len(names) - done) * limit_s / len(names) / 2
        yield name, deadline_s - kept_s - time.monotonic()


def run_parts(parts: Sequence[str], template: Job, limit_s: float) -> dict[str, bool]:
    """Returns whether each job succeeded."""
    succeeded: dict[str, bool] = {}
    for part, part_s in share_time(parts, limit_s):
        names = [name for name in PARTS[part] if name not in succeeded]
        for name, job_s in share_time(names, min(part_s, PART_LIMIT_S)):
            succeeded[name] = run_job(template._replace(name=name), job_s)
    return succeeded


def run_job(job: Job, limit_s: float) -> bool:
    began_s = time.monotonic()
    job.record(status="started", model="tiny" if job.is_tiny else job.model, device=job.device)
    with job.results.log.open("a") as log:
        heading = f"\n## {job.name}, for at most {limit_s:.0f} s\n"
        for file in (log, sys.stdout):
            print(heading, file=file, flush=True)
        status = run_python(["-m", "benchmarks.gpu.job", json.dumps(job)], limit_s, log)
    outcome = {0: "done", None: "out of time"}.get(status, f"failed with status {status}")
    job.record(status=outcome, took_s=time.monotonic() - began_s)
    return status == 0


def install_wheels(wheels: Path, target: Path) -> None:
    files = sorted(wheels.glob("*.whl"))
    if not files:
        sys.exit(f"{wheels} has no wheels; `make gpu-wheels` gathers them")
    flags = ["--quiet", "--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
    if subprocess.call([sys.executable, "-m", "pip", "install", *flags, "-t", target, *files]):
        sys.exit(f"pip could not install the wheels in {wheels}")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python benchmarks/gpu.py",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=[*PARTS], metavar="PART", help=" ".join(PARTS))
    add("--out", type=Path, default=ROOT / "build/gpu-results", help="the folder for the results")
    add("--limit-s", type=float, help="for all the parts together")
    add("--wheels", type=Path, help="a folder from `make gpu-wheels`, to use for this run only")
    add("--fast-paths", default="auto", help="as for a worker, to leave out one that is broken")
    add("--model", default="llama3-8b", help="or a folder whose config.json has a Llama's shape")
    add("--device", choices=("cpu", "cuda"), help="by default cuda, or with --tiny cpu")
    add("--tiny", action="store_true", help="use a tiny model and tiny requests")
    add("--shrink", type=int, choices=(32, 64, 128), default=32, help="divides --tiny's requests")
    flags = parser.parse_args()
    if flags.limit_s is not None and not 0 < flags.limit_s < math.inf:
        parser.error(f"--limit-s must be a number of seconds above 0, not {flags.limit_s:g}")
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        Results(flags.out).log.touch()
    except OSError as error:
        parser.error(f"cannot write to --out {flags.out}: {error.strerror}")
    return flags


def main() -> None:
    flags = parse_flags()
    parts = list(dict.fromkeys(flags.only))
    with tempfile.TemporaryDirectory() as scratch:
        path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
        if flags.wheels:
            install_wheels(flags.wheels, Path(scratch, "packages"))
            path.append(f"{scratch}/packages")
        os.environ.update(PYTHONPATH=os.pathsep.join(path), HF_HUB_OFFLINE="1")
        if flags.tiny:
            Path(scratch, "config.json").write_text(json.dumps(TINY))
        template = Job(
            name="",
            run=time.time(),
            folder=str(flags.out.resolve()),
            model=scratch if flags.tiny else flags.model,
            device=flags.device or ("cpu" if flags.tiny else "cuda"),
            shrink=flags.shrink if flags.tiny else 1,
            fast_paths=flags.fast_paths,
        )
        # As an exception, so that the job under way is ended too, and lets go of the GPU.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        succeeded = run_parts(parts, template, flags.limit_s or len(parts) * PART_LIMIT_S)
    print("\n" + report.render({template.run: template.results.read()[template.run]}))
    print(f"The results are in {flags.out}")
    if failed := [name for name in succeeded if not succeeded[name]]:
        sys.exit(f"these jobs did not succeed: {', '.join(failed)}")
