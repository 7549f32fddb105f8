"""Exits with 0 if the worker whose KV port is given has loaded its model and is not frozen.

A worker binds that port before it loads, so a TCP probe would pass too early. It accepts calls only
afterwards, and then hangs up on a caller that says nothing, with TLS or without.
"""

import socket
import sys

TIMEOUT_S = 3

try:
    with socket.create_connection(("127.0.0.1", int(sys.argv[1])), TIMEOUT_S) as worker:
        worker.shutdown(socket.SHUT_WR)
        worker.recv(1)
except ConnectionResetError:
    pass
except OSError as error:
    sys.exit(f"the worker does not answer ({error}); it may still be loading its model")
