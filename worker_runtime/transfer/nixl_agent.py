"""Starts a nixl agent. nixl is an extra, so it is imported only here, and only when wanted."""

import importlib
import importlib.util
import os
import secrets
import sys
from typing import Any

from baton.errors import StartupError
from baton.net.security import is_loopback
from baton.v1 import kv_pb2
from worker_runtime.backend import Extent

_PROGRESS_DELAY_US = 100_000


def start_agent(extents: list[Extent], kv_host: str) -> Any:
    if is_loopback(kv_host):
        os.environ.setdefault("UCX_NET_DEVICES", "lo")  # or UCX listens on every interface
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    try:
        agent = _new_agent(f"baton-{secrets.token_hex(8)}")
        for extent in extents:
            region = (extent.address, extent.size_bytes, extent.gpu or 0, "")
            agent.register_memory([region], memory_kind(extent))
    except Exception as error:
        raise StartupError(
            f"cannot start nixl ({error}); check its installation and the UCX_* variables, or "
            "use --kv-transport grpc"
        ) from error
    return agent


def _new_agent(name: str) -> Any:
    nixl = _import_nixl()
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    # nixl's own settings make its progress thread spin on a core for good. With a delay, which only
    # the bindings take, the thread sleeps until UCX has an event.
    config = nixl._bindings.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _PROGRESS_DELAY_US
    agent.agent = nixl._bindings.nixlAgent(name, config)
    agent.create_backend("UCX")
    return agent


def _import_nixl() -> Any:
    """The package `nixl` imports torch to choose among its builds. The toy model can use any."""
    any_will_do = "torch" not in sys.modules and importlib.util.find_spec("nixl_cu12")
    return importlib.import_module("nixl_cu12" if any_will_do else "nixl")


def offer_of(agent: Any, extent: Extent, blocks: int) -> kv_pb2.NixlPool:
    return kv_pb2.NixlPool(
        name=agent.name,
        agent=agent.get_agent_metadata(),
        address=extent.address,
        blocks=blocks,
        gpu=extent.gpu,
    )


def memory_kind(extent: Extent) -> str:
    return "DRAM" if extent.gpu is None else "VRAM"
