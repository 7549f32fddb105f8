"""A gateway in the test's own process, and callers of it."""

import contextlib
import json
from dataclasses import dataclass, fields

import aiohttp
import openai

from baton.gateway import ApiSettings, GatewaySettings
from baton.gateway.app import running

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "hi"}]


@dataclass
class Got:
    status: int
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        lines = self.data.decode().splitlines()
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return [each if each == "[DONE]" else json.loads(each) for each in data]


class Caller:
    def __init__(self, url, session):
        self.url, self.session = url, session
        self._sdk = None

    @property
    def sdk(self) -> openai.AsyncOpenAI:
        self._sdk = self._sdk or openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0
        )
        return self._sdk

    async def get(self, path, **options) -> Got:
        return await self._request("GET", path, **options)

    async def post(self, path, body, headers=None, **options) -> Got:
        """A dict is sent as JSON, and anything else as it is."""
        data = json.dumps(body) if isinstance(body, dict) else body
        return await self._request("POST", path, data=data, headers=headers, **options)

    async def delete(self, path, headers=None) -> Got:
        return await self._request("DELETE", path, headers=headers)

    async def close(self):
        if self._sdk:
            await self._sdk.close()

    async def _request(self, method, path, **options):
        async with self.session.request(method, self.url + path, **options) as response:
            return Got(response.status, response.headers, await response.read())


@contextlib.asynccontextmanager
async def gateway(scheduler, *, needs_keys=False, source=None, **values):
    """Takes an address or a list of cells, and the fields of GatewaySettings and ApiSettings."""
    api = {each.name: values.pop(each.name) for each in fields(ApiSettings) if each.name in values}
    usual = {"scheduler": scheduler} if isinstance(scheduler, str) else {"cell": tuple(scheduler)}
    usual |= {"http_port": 0, "drain_timeout_s": 0}
    settings = GatewaySettings(**usual | values)
    scheme = "https" if settings.https_cert else "http"
    async with (
        aiohttp.ClientSession() as session,
        running(settings, ApiSettings(**api), needs_keys=needs_keys, source=source) as port,
    ):
        caller = Caller(f"{scheme}://127.0.0.1:{port}", session)
        try:
            yield caller
        finally:
            await caller.close()
