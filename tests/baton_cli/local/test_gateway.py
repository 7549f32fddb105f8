from types import SimpleNamespace

import aiohttp
import pytest

from baton.gateway import ApiSettings
from baton_cli.local import gateway
from scheduler_svc.server.settings import ServerSettings
from tests.support.rigs.secured import Authority, tls_flags
from tests.support.rigs.server_rig import serving


@pytest.mark.parametrize(("insecure", "status"), [(False, 403), (True, 200)])
async def test_https_is_no_way_round_a_client_certificate(tmp_path, monkeypatch, insecure, status):
    monkeypatch.setattr(gateway, "tune_interpreter", lambda: None)
    values = tls_flags(Authority(tmp_path).issue())
    values |= {"tls_require_client_cert": True, "insecure": insecure, "http_port": 0}
    async with serving(**values) as rig, aiohttp.ClientSession() as session:
        cluster = SimpleNamespace(
            address=f"127.0.0.1:{rig.port}", http_url=f"https://127.0.0.1:{rig.http_port}"
        )
        port = gateway.LocalGateway(cluster, ServerSettings(**values), ApiSettings())
        async with port.serving():
            paths = ("/v1/models", "/healthz", "/readyz")
            replies = [await session.get(port.url + path, ssl=False) for path in paths]
            assert [reply.status for reply in replies] == [status, 200, 503]
            assert await replies[-1].text() == "not ready\n"  # the scheduler's own words
