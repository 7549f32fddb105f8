"""Small servers that answer as vLLM, SGLang, llama-server and a plain OpenAI server do.

They share one model, whose tokens are bytes. Each next token depends on all before it, so a token
that is lost or repeated changes the rest of the answer.
"""

import asyncio
import json
import zlib
from typing import NamedTuple

from aiohttp import web

from baton_cli.local.machine import reserve_port

EOS = 256
MODEL = "mock"
CONTEXT_TOKENS = 1024


def next_token(token_ids):
    return ord("a") + zlib.crc32(repr(token_ids).encode()) % 26


def biased(token, logit_bias):
    """The model's own choice leads another letter by 10, and all other tokens by 20."""
    logits = {ord("a") + (token + 1) % 26: 10, token: 20}
    for each, bias in logit_bias.items():
        logits[int(each)] = logits.get(int(each), 0) + bias
    return max(logits, key=logits.get)


def reference(prompt, count):
    token_ids = list(prompt)
    for _ in range(count):
        token_ids.append(next_token(token_ids))
    return token_ids[len(prompt) :]


def likeliest(token_id):
    return [(token_id, -0.5), (1, -1.5), (2, -2.5)]


class Call(NamedTuple):
    path: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


class OpenAi:
    """Knows nothing beyond OpenAI's routes."""

    owner = "someone"
    writes, embeds = True, False
    refusal = 404  # its status for a kind of work that it does not do
    cached = 0  # tokens of every prompt
    max_running = 1000  # further requests wait inside it

    def __init__(self, key=None, tls=None):
        self.port = reserve_port("127.0.0.1", 0)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.key, self._tls = key, tls
        self.calls: list[Call] = []  # for output, but for the adapter's own trials
        self.hits = 0
        self.writing = self.waiting = 0
        self.sent = bytearray()  # every stream's bytes
        self.script = None  # the tokens of every answer, in place of the model's
        self.failures = []  # handlers that take the next calls
        self.broken = None  # a handler that takes every call for output
        self.frozen = False
        self._held = {}
        self._changed = asyncio.Event()

    def hold(self, prompt, after):
        """Answers to this prompt stall once they have this many tokens."""
        self._held[bytes(prompt)] = len(prompt) + after

    def let_go(self):
        self._held.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    def routes(self):
        return {
            "/v1/models": self.models,
            "/v1/completions": self.complete,
            "/v1/chat/completions": self.complete,
            "/v1/embeddings": self.embed,
        }

    def cards(self):
        return [{"id": MODEL, "object": "model", "owned_by": self.owner}]

    async def start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.001, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._tls).start()

    async def stop(self):
        if self._runner.server:
            await self._runner.cleanup()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def models(self, request, body):
        return web.json_response({"object": "list", "data": self.cards()})

    async def health(self, request, body):
        return web.Response()

    async def tokenize(self, request, body):
        return web.json_response({"tokens": list(body["prompt"].encode())})

    async def embed(self, request, body):
        if not self.embeds:
            return await error(self.refusal)(request, body)
        prompt = list(body["input"].encode())
        vector = [token async for token in self.write(prompt, 4)]
        usage = {"prompt_tokens": len(prompt), "total_tokens": len(prompt)}
        return web.json_response({"data": [{"index": 0, "embedding": vector}], "usage": usage})

    def usage(self, prompt, count):
        details = {"prompt_tokens_details": {"cached_tokens": self.cached}} if self.cached else {}
        return {"prompt_tokens": len(prompt), "completion_tokens": count} | details

    def last_chunks(self, body, usage):
        yield {"choices": [{"delta": {}, "finish_reason": "length"}]}
        if body.get("stream_options", {}).get("include_usage"):
            yield {"choices": [], "usage": usage}

    async def complete(self, request, body):
        chat = "messages" in body
        if not (chat or isinstance(body.get("prompt"), str)):
            return await error(400)(request, body)
        prompt = list((body["messages"][-1]["content"] if chat else body["prompt"]).encode())
        tokens = self.write(prompt, body.get("max_tokens", 16))
        if body.get("stream"):
            return await self.stream(request, self._chunks(tokens, body, prompt))
        text = bytes([token async for token in tokens]).decode()
        choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        usage = self.usage(prompt, len(text))
        reply = {"choices": [choice | {"finish_reason": "length"}], "usage": usage}
        return web.json_response(reply | self.extras(body))

    def extras(self, body):
        return {}

    async def write(self, prompt, count, stop_ids=(), sampling=None):
        token_ids = list(prompt)
        await self._wait_for_slot()
        self.writing += 1
        try:
            for index in range(count):
                while self._is_held(token_ids):
                    await self._changed.wait()
                await asyncio.sleep(self.step_s(len(prompt) if index == 0 else 0))
                token = self.script[index] if self.script else next_token(token_ids)
                token_ids.append(biased(token, dict((sampling or {}).get("logit_bias", ()))))
                yield token_ids[-1]
                if token_ids[-1] in stop_ids:
                    return
        finally:
            self.writing -= 1

    def step_s(self, prompt_tokens):
        return 0

    async def _wait_for_slot(self):
        self.waiting += 1
        try:
            while self.writing >= self.max_running:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        finally:
            self.waiting -= 1

    async def stream(self, request, events, done=True):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        try:
            async for event in events:
                await self._send(response, json.dumps(event, ensure_ascii=False))
            if done:
                await self._send(response, "[DONE]")
        except ConnectionError:
            await events.aclose()
        return response

    async def _send(self, response, text):
        self.sent += (data := f"data: {text}\n\n".encode())
        await response.write(data)

    async def _chunks(self, tokens, body, prompt):
        if chat := "messages" in body:
            yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        async for token in tokens:
            piece = {"delta": {"content": chr(token)}} if chat else {"text": chr(token)}
            yield {"choices": [piece | {"finish_reason": None}]}
        for chunk in self.last_chunks(body, self.usage(prompt, body.get("max_tokens", 16))):
            yield chunk

    def _is_held(self, token_ids):
        return any(
            token_ids[: len(prompt)] == list(prompt) and len(token_ids) >= length
            for prompt, length in self._held.items()
        )

    async def _handle(self, request):
        self.hits += 1
        if self.frozen:
            await asyncio.Future()
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if not (handler := self.routes().get(request.path)):
            return web.json_response({"detail": "Not Found"}, status=404)
        raw = await request.read()
        if request.path.endswith(("completions", "/completion", "/generate", "/embeddings")):
            if not (self.writes or request.path.endswith("/embeddings")):
                handler = error(self.refusal)
            if self.broken:
                handler = self.broken
            elif b'"Hi"' not in raw and b":[72,105]," not in raw:
                self.calls.append(Call(request.path, dict(request.headers), raw))
                handler = self.failures.pop(0) if self.failures else handler
        return await handler(request, json.loads(raw) if raw else None)


def error(status, message="no"):
    async def handler(request, body):
        return web.json_response({"error": {"message": message, "code": status}}, status=status)

    return handler


def streams(server, *events):
    async def each():
        for event in events:
            yield event

    return lambda request, body: server.stream(request, each())


class Vllm(OpenAi):
    owner = "vllm"
    connector = True
    returns_token_ids = True
    most_tokens = CONTEXT_TOKENS
    hung = False  # its engine core, behind an HTTP server that still answers

    def routes(self):
        more = {"/health": self.health, "/tokenize": self.tokenize, "/metrics": self.metrics}
        return super().routes() | more | {"/health_generate": self.engine_health}

    async def engine_health(self, request, body):
        if self.hung:
            await asyncio.sleep(float(request.query.get("timeout_s", 20)))
        return web.Response(status=503 if self.hung else 200)

    def last_chunks(self, body, usage):
        *others, last = super().last_chunks(body, usage)
        return [*others, last | {"system_fingerprint": "vllm-0.35"}]

    def cards(self):
        base = {"owned_by": "vllm", "root": f"/models/{self.port}", "parent": None}
        base["max_model_len"] = CONTEXT_TOKENS
        adapter = {"id": "sql", "owned_by": "vllm", "root": "/adapters/sql", "parent": MODEL}
        return [base | {"id": MODEL}, base | {"id": "second-name"}, adapter]

    async def metrics(self, request, body):
        labels = 'block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="128"'
        lines = [f'vllm:cache_config_info{{{labels},engine="{n}"}} 1.0\n' for n in range(2)]
        lines.append(f'vllm:num_requests_running{{engine="0"}} {self.writing}\n')
        lines.append(f'vllm:num_requests_waiting{{engine="0"}} {self.waiting}\n')
        return web.Response(text="# TYPE vllm:cache_config_info gauge\n" + "".join(lines))

    def extras(self, body):
        if not (self.connector and body.get("kv_transfer_params", {}).get("do_remote_decode")):
            return {"kv_transfer_params": None}
        where = {"remote_block_ids": [[len(self.calls)]], "remote_port": self.port}
        return {"kv_transfer_params": {"do_remote_prefill": True} | where}

    async def complete(self, request, body):
        if body.get("stream_options") and not body.get("stream"):
            return await error(400)(request, body)
        if not isinstance(body.get("prompt"), list):
            return await super().complete(request, body)
        if not body["stream"]:
            return await super().complete(request, body | {"prompt": "x"})
        return await self.stream(request, self._token_chunks(body))

    async def _token_chunks(self, body):
        stop_ids = body["stop_token_ids"] + ([] if body["ignore_eos"] else [EOS])
        count, written = min(body["max_tokens"], self.most_tokens), 0
        async for token in self.write(body["prompt"], count, stop_ids, body):
            written += 1
            finish = "stop" if token in stop_ids else "length" if written == count else None
            choice = {"index": 0, "text": "", "finish_reason": finish}
            if body.get("return_token_ids") and self.returns_token_ids:
                choice["token_ids"] = [token]
            if body.get("logprobs") is not None and body.get("return_tokens_as_token_ids"):
                top = likeliest(token)[: body["logprobs"] + 1]
                choice["logprobs"] = {
                    "token_logprobs": [-0.5],
                    "top_logprobs": [{f"token_id:{each}": value for each, value in top}],
                }
            yield {"choices": [choice]}
        if body.get("stream_options", {}).get("include_usage"):
            yield {"choices": [], "usage": self.usage(body["prompt"], written)}


class Sglang(OpenAi):
    owner = "sglang"
    incremental = False
    refusal = 400
    draft_tokens = 0  # of speculation

    def routes(self):
        more = {"/health": self.health, "/tokenize": self.tokenize, "/generate": self.generate}
        return super().routes() | more | {"/server_info": self.info, "/model_info": self.model_info}

    @property
    def max_input_tokens(self):
        return CONTEXT_TOKENS - 6 - self.draft_tokens

    async def model_info(self, request, body):
        return web.json_response({"is_generation": self.writes})

    def cards(self):
        base = {"id": MODEL, "owned_by": "sglang", "root": MODEL, "max_model_len": CONTEXT_TOKENS}
        return [base, {"id": "sql", "owned_by": "sglang", "parent": MODEL}]

    async def info(self, request, body):
        ranks = [{"effective_max_running_requests_per_dp": 24}] * 2
        sizes = {"max_total_num_tokens": 1600, "max_req_len": CONTEXT_TOKENS}
        sizes["max_req_input_len"] = self.max_input_tokens
        if self.draft_tokens:
            sizes["speculative_algorithm"] = "EAGLE"
            sizes["speculative_num_draft_tokens"] = self.draft_tokens
        return web.json_response(sizes | {"max_running_requests": None, "internal_states": ranks})

    async def generate(self, request, body):
        prompt_tokens, count = len(body["input_ids"]), body["sampling_params"]["max_new_tokens"]
        too_long = prompt_tokens + self.draft_tokens + count > CONTEXT_TOKENS
        if too_long or prompt_tokens > self.max_input_tokens:
            return await error(400, "exceeds the maximum context length")(request, body)
        return await self.stream(request, self._outputs(body))

    async def _outputs(self, body):
        sampling, answer = body["sampling_params"], []
        assert sampling["top_k"] != 0
        stop_ids = sampling["stop_token_ids"] + ([] if sampling["ignore_eos"] else [EOS])
        count, sent = sampling["max_new_tokens"], 0
        async for token in self.write(body["input_ids"], count, stop_ids, sampling):
            answer.append(token)
            finish = "stop" if token in stop_ids else "length" if len(answer) == count else None
            if len(answer) % 3 == 2 and not finish:
                continue  # it merges events when its reader lags
            shown, sent = answer[sent if self.incremental else 0 :], len(answer)
            meta = {"completion_tokens": sent, "finish_reason": finish and {"type": finish}}
            meta["cached_tokens"] = self.cached
            if body.get("return_logprob"):
                meta["output_token_logprobs"] = [[-0.5, each, None] for each in shown]
                if top := body["top_logprobs_num"]:
                    meta["output_top_logprobs"] = [
                        [[value, each, None] for each, value in likeliest(t)[:top]] for t in shown
                    ]
            yield {"text": "", "output_ids": shown, "meta_info": meta}


class IncrementalSglang(Sglang):
    incremental = True


class Llama(OpenAi):
    owner = "llamacpp"
    slots = 2
    refusal = 500

    def extras(self, body):
        return {"timings": {"cache_n": self.cached}}

    def last_chunks(self, body, usage):
        *others, last = super().last_chunks(body, usage)
        timings = {"cache_n": self.cached, "predicted_n": usage["completion_tokens"]}
        timings["prompt_n"] = usage["prompt_tokens"] - self.cached
        return [*others, last | {"timings": timings}]

    def routes(self):
        more = {"/health": self.health, "/tokenize": self.tokenize, "/completion": self.generate}
        return super().routes() | more | {"/props": self.props}

    def cards(self):
        return [super().cards()[0] | {"meta": {"n_vocab": EOS + 1, "n_params": 1, "size": 2}}]

    async def props(self, request, body):
        settings = {"n_ctx": CONTEXT_TOKENS}
        return web.json_response(
            {"default_generation_settings": settings, "total_slots": self.slots}
        )

    async def tokenize(self, request, body):
        return web.json_response({"tokens": list(body["content"].encode())})

    async def generate(self, request, body):
        if body["stream"]:
            return await self.stream(request, self._partials(body), done=False)
        stop_ids = [] if body["ignore_eos"] else [EOS]
        tokens = [token async for token in self.write(body["prompt"], body["n_predict"], stop_ids)]
        stop_type = "eos" if tokens[-1] in stop_ids else "limit"
        return web.json_response({"tokens": tokens, "stop": True, "stop_type": stop_type})

    async def _partials(self, body):
        """It has no stop tokens but the model's, and skips a token inside a character."""
        stop_ids, unsent, count = [] if body["ignore_eos"] else [EOS], b"", 0
        if body.get("return_progress"):
            progress = {"prompt_progress": {"cache": self.cached}}
            yield {"content": "", "tokens": [0], "stop": False, "tokens_predicted": 0} | progress
        async for token in self.write(body["prompt"], body["n_predict"], stop_ids, body):
            unsent, count = unsent + bytes([token] if token < EOS else []), count + 1
            try:
                content, unsent = unsent.decode(), b""
            except UnicodeDecodeError:
                continue
            yield {"content": content, "tokens": [token], "stop": False, "tokens_predicted": count}
        stop_type = "eos" if token in stop_ids else "limit"
        yield {"tokens": [], "stop": True, "stop_type": stop_type, "tokens_predicted": count}


class LlamaRouter(Llama):
    """llama-server --models-dir, which passes each call on by its `model`."""

    loaded = False
    autoload = True

    def cards(self):
        card = super().cards()[0] if self.loaded else OpenAi.cards(self)[0]
        return [card | {"status": {"value": "loaded" if self.loaded else "unloaded"}}]

    def routes(self):
        routes = super().routes()
        own = {path: routes[path] for path in ("/health", "/v1/models")}
        return {path: self._routed(handler) for path, handler in routes.items()} | own

    def _routed(self, handler):
        async def route(request, body):
            model = (body or request.query).get("model")
            if request.path == "/props" and not model:
                return web.json_response({"role": "router"})
            self.loaded |= self.autoload and model == MODEL
            return await (handler if self.loaded and model == MODEL else error(400))(request, body)

        return route
