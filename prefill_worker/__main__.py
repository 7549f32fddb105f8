from baton.cli.program import run_command
from prefill_worker.service import run

run_command(run, "python -m prefill_worker")
