"""Everything that needs a GPU, in one command. It needs no installed Baton. See `--help`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from benchmarks.gpu.main import main

    main()
