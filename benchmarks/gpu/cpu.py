"""`benchmarks.cpu_throughput` on two cores, with random weights so that it needs no download."""

import os
import statistics
import tempfile
import time

import torch
import transformers

from benchmarks.cpu_throughput import cluster, through_baton, through_transformers
from benchmarks.gpu.job import Job

SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
CORES = 2
REPEATS = 3


def throughput(job: Job) -> None:
    """8 requests at once, of 64 tokens in and 64 out. The two sides take turns."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    torch.set_num_threads(CORES)
    job.record(hardware=f"{len(os.sched_getaffinity(0))} CPU cores")
    config = transformers.AutoConfig.for_model(**job.config() if job.is_tiny else SMOLLM2_135M)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        flags = [f"--model={folder}", "--device=cpu", "--dtype=float32", "--kv-tokens=4096"]
        with cluster(flags) as client:
            sides = {
                "tokens_per_s": through_baton(client),
                "transformers_tokens_per_s": through_transformers(folder),
            }
            rates: dict[str, list[float]] = {name: [] for name in sides}
            for answer in sides.values():
                answer(job.prompts(config.vocab_size, 8, 64), 2)  # to warm up
            for _ in range(job.size(REPEATS)):
                prompts = job.prompts(config.vocab_size, 8, 64)
                for name, answer in sides.items():
                    began_s = time.perf_counter()
                    tokens = sum(map(len, answer(prompts, job.size(64))))
                    rates[name].append(tokens / (time.perf_counter() - began_s))
                job.record(**{name: statistics.median(rates[name]) for name in sides})
