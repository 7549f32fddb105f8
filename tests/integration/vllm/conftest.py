from contextlib import closing

import pytest

from tests.support.rigs.vllm_cluster import KV_EVENTS, PARSERS, nixl, start_vllm


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """It has all but the plug-in. Most tests share it, as it takes half a minute to start."""
    flags = {"enable_scale_out": True, "kv_transfer_config": nixl("kv_both")} | PARSERS
    flags["kv_events_config"] = KV_EVENTS
    with closing(start_vllm(tmp_path_factory.mktemp("vllm"), **flags)) as server:
        yield server.wait_ready()
