"""A real llama-server, which scripts/tools/llama.sh installs, and `baton engine` before it."""

import json
import os
import signal
import string
import subprocess
import urllib.request
from pathlib import Path

import numpy as np

from baton_cli.local.machine import reserve_port
from tests.support.cluster import HOST, Part, as_flags

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "build/tools/llama"
KEY = "sesame"


class LlamaServer:
    """Takes its flags as keywords. It has a process group, as a router starts other processes."""

    def __init__(self, folder, **flags):
        port = reserve_port(HOST, 0)
        self.url = f"http://{HOST}:{port}"
        self._folder = folder
        self._command = [TOOLS / "env/bin/llama-server", "--no-warmup"]
        for name, value in (
            {"host": HOST, "port": port, "threads": 1, "api_key": KEY} | flags
        ).items():
            self._command += [
                f"--{name.replace('_', '-')}",
                *([] if value is True else [str(value)]),
            ]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        env = os.environ | {"LLAMA_CACHE": str(self._folder / "cache")}  # a router lists it too
        with (self._folder / "llama-server.log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command, env=env, stdout=log, stderr=log, process_group=0
            )

    def kill(self):
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def freeze(self):
        os.killpg(self._process.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self._process.pid, signal.SIGCONT)

    def attach(self, cluster, **flags) -> Part:
        """Starts `baton engine`, and waits until it has joined."""
        usual = {"url": self.url, "server_key": KEY, "scheduler": cluster.address, "name": "llama"}
        arguments = as_flags(**usual, health_timeout_s=120, exit_with_stdin=True, **flags)
        cluster.workers["llama"] = Part("llama", ["engine", *arguments], self._folder)
        cluster.wait_ready()
        return cluster.workers["llama"]

    def ask(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {KEY}"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def answer(self, prompt, count, **fields):
        """What it writes with no Baton in the way."""
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
        return self.ask("/completion", body | fields)


def write_encoder(gguf, path, width=32, context_tokens=128):
    """A BERT with random weights, which has no logits and so can write no token."""
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"▁{c}" for c in letters)]
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(context_tokens)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_type_count(2)
    for token_id, name in enumerate(("pad", "unk", "bos", "sep", "mask")):
        getattr(writer, f"add_{name}_token_id")(token_id)

    rows = {"token_embd": len(tokens), "token_types": 2, "position_embd": context_tokens}
    shapes = {f"{name}.weight": (count, width) for name, count in rows.items()}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        shapes |= {f"blk.0.{name}.weight": (width, width), f"blk.0.{name}.bias": (width,)}
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.2, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
