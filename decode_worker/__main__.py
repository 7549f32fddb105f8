from baton.cli.program import run_command
from decode_worker.service import run

run_command(run, "python -m decode_worker")
