"""One module a command, each with a function `run`. See `baton_cli.flags` for its parameters."""

import importlib
from collections.abc import Callable

# The summaries are here so that `baton --help` imports no command.
SUMMARIES = {
    "up": "Run a whole cluster on this machine.",
    "demo": "Watch an urgent request displace background work, which then resumes.",
    "scheduler": "Run the scheduler.",
    "prefill": "Run a prefill worker.",
    "decode": "Run a decode worker.",
    "generate": "Send a prompt and stream the answer.",
    "simulate": "Play a trace against a simulated cluster, with no GPU.",
    "bench": "Send a trace, or requests of one size, to a live cluster.",
    "profile": "Measure a live worker's step times, for the simulator.",
    "status": "Show the models, their workers and their requests.",
    "drain": "Move a worker's sequences away, so that it can be stopped.",
}


def load(name: str) -> Callable[..., None]:
    run: Callable[..., None] = importlib.import_module(f"{__name__}.{name}").run
    return run
