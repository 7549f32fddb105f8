import os
import sys

from tests.support.pretended_cuda import environment

os.execve(sys.executable, [sys.executable, "-m", *sys.argv[1:]], environment())
