"""One module a command, each with a function `run`. See `baton.cli.flags` for its parameters."""

import importlib
from collections.abc import Callable

# The summaries are here so that `baton --help` imports no command.
_FOLDERS = {
    "local": {
        "up": "Run a whole cluster on this machine.",
        "demo": "Watch an urgent request displace background work, which then resumes.",
        "doctor": "Say what this machine can run, and check each fast path against plain torch.",
    },
    "services": {
        "scheduler": "Run the scheduler.",
        "prefill": "Run a prefill worker.",
        "decode": "Run a decode worker.",
        "pair": "Run a prefill and a decode worker in one process, on one split GPU.",
        "engine": "Attach an OpenAI-compatible server, such as vLLM, as a worker.",
        "gateway": "Serve the OpenAI API in front of a scheduler.",
    },
    "operate": {
        "generate": "Send a prompt and stream the answer.",
        "status": "Show the models, their workers and their requests.",
        "top": "Watch the queues, the workers and the latencies, live.",
        "explain": "Say why a request took as long as it did.",
        "batch": "Send a file of requests as a batch, and save the results.",
        "drain": "Move a worker's sequences away, so that it can be stopped.",
        "usage": "Show requests and tokens by tenant, model and day.",
    },
    "measure": {
        "simulate": "Play a trace against a simulated cluster, with no GPU.",
        "bench": "Send a trace, or requests of one size, to a live cluster.",
        "profile": "Measure a live worker's step times, for the simulator.",
        "conformance": "Check a worker, in any language, against the protocol.",
    },
}
SUMMARIES = {name: summary for folder in _FOLDERS.values() for name, summary in folder.items()}


def load(name: str) -> Callable[..., None]:
    (folder,) = (folder for folder, names in _FOLDERS.items() if name in names)
    run: Callable[..., None] = importlib.import_module(f"{__name__}.{folder}.{name}").run
    return run
