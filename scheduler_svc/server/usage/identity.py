"""What shows that two calls, perhaps at two schedulers, were parts of one answer."""

import re
from array import array
from hashlib import sha256, shake_128
from typing import NamedTuple

from scheduler_svc.server.requests.params import Passthrough, RequestParams

_TRY = re.compile(r"#\w+")  # in the id of a batch's line that is run again


class Identity(NamedTuple):
    prompt_digest: bytes
    secret: bytes  # a digest of the whole request, which never leaves the scheduler

    @property
    def answer_digest(self) -> bytes:
        return sha256(self.secret).digest()[:16]

    def fingerprint(self, low_bytes: bytes) -> bytes:
        """Masks the tokens, so that they can be compared and not read."""
        mask = shake_128(self.secret).digest(size := len(low_bytes))
        return (int.from_bytes(low_bytes) ^ int.from_bytes(mask)).to_bytes(size)


def identify(params: RequestParams, model: str, prompt: "array[int] | Passthrough") -> Identity:
    request_id, seed = params.request_id, params.seed
    group = params.choice.group if params.choice else request_id
    if params.batch_id:
        request_id, group = _TRY.sub("", request_id), _TRY.sub("", group)
        seed = 0 if params.any_seed else seed
    path, content = ("", prompt) if isinstance(prompt, array) else (prompt.path, prompt.body)
    spans = [(at, size, sha256(data).digest()) for at, size, data in params.encoder_spans]
    digest = sha256(repr((params.tenant, model, params.batch_id, group, path, spans)).encode())
    digest.update(content)
    prompt_digest = digest.digest()[:16]
    sampling = (params.temperature, params.top_k, params.top_p, params.max_tokens, params.logprobs)
    digest.update(repr((request_id, params.choice, seed, sampling)).encode())
    return Identity(prompt_digest, digest.digest())


def low_bytes(token_ids: "array[int]", count: int) -> bytes:
    """One byte for each of the first tokens."""
    return token_ids.tobytes()[: count * token_ids.itemsize : token_ids.itemsize]
