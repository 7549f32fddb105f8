"""Runs `baton`, and profiles it from one SIGUSR1 to the next: profiled.py FILE ARGUMENT ...

It is run by its path, so that it also works on the release's tree.
"""

import cProfile
import signal
import sys

from baton_cli.main import main

_profiler = cProfile.Profile()


def _begin(*_: object) -> None:
    signal.signal(signal.SIGUSR1, lambda *_: _profiler.dump_stats(sys.argv[1]))
    _profiler.enable()


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, _begin)
    main(sys.argv[2:])
