"""What a batch's token is good for, and what ends it, over real gRPC."""

import base64
import hashlib

import pytest

from baton.net.keys import BATCH_TOKEN_PREFIX, is_batch_token
from scheduler_svc.server.auth import batch_tokens
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.auth.batch_tokens import Claims, Signer
from scheduler_svc.server.auth.keyring import Keyring
from scheduler_svc.server.errors import Refusal
from scheduler_svc.server.settings import ApiKey, ServerSettings
from tests.support.rigs.secured import ACME, GLOBEX, KEYS, OPERATOR, WORKER, configured, outcome
from tests.support.rigs.server_rig import until

KEY = "0123456789abcdef" * 5  # longer than a block of SHA-256, which HMAC would hash
DIGEST = hashlib.sha256(KEY.encode()).digest()
GIVEN, HASHED = {"key": KEY}, {"key_sha256": DIGEST.hex()}
FORMS = [(GIVEN, None), (HASHED, None), (HASHED, "secret")]
CLAIMS = Claims("b", "acme", 10)
INVALID = "UNAUTHENTICATED: the batch's token is not valid, or its key has been revoked or changed"


def run(client, **options):
    return outcome(client.generate("hi", **{"max_tokens": 2, "batch_id": "b"} | options).result())


async def token_of(rig, key, **options):
    return (await rig.client(key).issue_batch_token("b", 10, **options)).token


def scheduler(form, secret=None, **entry) -> Access:
    keys = (ApiKey(**form, **{"tenant": "acme"} | entry),)
    return Access(Keyring(ServerSettings(api_keys=keys, batch_secret=secret)), lambda p: p)


def accepts(access, token) -> bool:
    try:
        access.admit("Generate", token)
    except Refusal:
        return False
    return True


@pytest.mark.parametrize(
    ("key", "tenant"), [(ACME, "acme"), (GLOBEX, "globex"), (OPERATOR, "named")]
)
async def test_a_token_runs_its_batch_as_its_tenant_after_a_restart(tmp_path, key, tenant):
    async with configured(tmp_path, **KEYS) as rig:
        issued = await rig.client(key).issue_batch_token("b", 10, tenant="named")
    assert issued.tenant == tenant and is_batch_token(issued.token)
    async with configured(tmp_path, **KEYS) as rig:
        worker, client = await rig.worker(steps=0), rig.client(issued.token)
        stream = client.generate("ab", max_tokens=4, batch_id="b", tenant="other", request_id="r")
        await stream.accepted()
        assert (await rig.requests())[tenant, "r"].priority == 10
        worker.allow()
        assert (await stream.result()).text == "abab"
        caller = (await client.list_offers(tenant="other")).caller
        assert (caller.tenant, caller.tenant_is_fixed) == (tenant, True)
        assert (await client.get_tokenizer()).tokenizer and (await client.get_load("", 10)).ready


@pytest.mark.parametrize("key", [ACME, OPERATOR])
async def test_a_token_is_good_for_nothing_else(tmp_path, key):
    async with configured(tmp_path, **KEYS) as rig:
        await rig.worker(steps=0)
        client = rig.client(await token_of(rig, key, tenant="acme"))
        other = rig.client(ACME).generate("hi", request_id="r")
        await other.accepted()
        for claim in ({"batch_id": "c"}, {"batch_id": ""}, {"priority": 9}, {"priority": 11}):
            assert await run(client, **claim) == (
                "PERMISSION_DENIED: this token is only for batch 'b' at priority 10"
            )
        for call in (
            client.issue_batch_token("b", 10),
            client.cancel("r"),
            client.set_priority("r", 10),
            client.end_session("s"),
            client.cluster(),
            client.drain("w"),
        ):
            assert (await outcome(call)).startswith("PERMISSION_DENIED")
        request = {"request_id": "r", "prompt": "hi", "batch_id": "b", "resume": {}}
        answer = await rig.many().run(request, api_key=await token_of(rig, ACME))
        assert answer.code.name == "ALREADY_EXISTS"
        assert [*await rig.requests()] == [("acme", "r")]


async def test_only_a_key_that_could_run_the_batch_gets_a_token(tmp_path):
    async with configured(tmp_path, **KEYS, usage_key="collector") as rig:
        for key, batch_id, priority, error in (
            (GLOBEX, "b", 9, "PERMISSION_DENIED: priority 9 is more urgent"),
            (WORKER, "b", 10, "PERMISSION_DENIED"),
            ("collector", "b", 10, "PERMISSION_DENIED"),
            (KEYS["api_keys"][1]["key_sha256"], "b", 10, "UNAUTHENTICATED"),
            (ACME, "", 10, "INVALID_ARGUMENT: batch_id"),
            (ACME, "b" * 257, 10, "INVALID_ARGUMENT: batch_id"),
        ):
            call = rig.client(key).issue_batch_token(batch_id, priority)
            assert (await outcome(call)).startswith(error)


async def test_with_no_keys_a_batch_needs_no_token(tmp_path):
    async with configured(tmp_path) as rig:
        await rig.worker()
        issued = await rig.client().issue_batch_token("b", 10, tenant="acme")
        assert (issued.token, issued.tenant, await run(rig.client())) == ("", "acme", "OK")


async def test_a_reload_that_removes_its_key_ends_a_token_on_its_open_stream(tmp_path):
    async def is_refused():
        return await run(client) == INVALID

    async with configured(tmp_path, **KEYS) as rig:
        await rig.worker()
        client = rig.client(await token_of(rig, ACME))
        assert await run(client) == "OK"
        rig.rewrite(**KEYS | {"api_keys": [{"key": "fresh", "tenant": "acme"}]})
        await until(is_refused)
        assert await outcome(client.list_models()) == INVALID


@pytest.mark.parametrize(("form", "secret"), FORMS)
def test_a_token_ends_with_any_change_to_what_its_key_may_do(form, secret):
    token, _ = scheduler(form, secret).issue_batch_token(KEY, CLAIMS)
    assert accepts(scheduler(form, secret), token) and accepts(scheduler(GIVEN, secret), token)
    for change in (
        {"tenant": "globex"},
        {"most_urgent_priority": 5},
        {"role": "operator", "tenant": None},
    ):
        assert not accepts(scheduler(form, secret, **change), token)


def test_adding_a_secret_keeps_tokens_and_changing_it_ends_those_that_it_signed():
    before, _ = scheduler(HASHED).issue_batch_token(KEY, CLAIMS)
    after, _ = scheduler(HASHED, "secret").issue_batch_token(KEY, CLAIMS)
    assert accepts(scheduler(HASHED, "secret"), before)
    assert not batch_tokens.decode(after).sealed_key
    assert not accepts(scheduler(HASHED, "another"), after)


@pytest.mark.parametrize(("form", "secret"), FORMS)
def test_a_token_shows_neither_key_nor_hash_and_no_character_of_it_can_change(form, secret):
    access = scheduler(form, secret)
    token, _ = access.issue_batch_token(KEY, CLAIMS)
    parts = token.removeprefix(BATCH_TOKEN_PREFIX).split(".")
    shown = token.encode() + b"".join(base64.urlsafe_b64decode(part + "==") for part in parts)
    assert not any(each[:8] in shown for each in (KEY.encode(), DIGEST, DIGEST.hex().encode()))
    for at in range(len(token)):
        assert not accepts(access, token[:at] + "AB"[token[at] == "A"] + token[at + 1 :])
        assert not accepts(access, token[:at])
    for tail in (".", ".AAAA", "A", "=", "é", "\ud800", "A" * 10**6):
        assert not accepts(access, token + tail)


@pytest.mark.parametrize(("form", "secret"), FORMS)
def test_the_keys_hash_cannot_sign_a_token(form, secret):
    def signed(presented, key=None, batch_secret=None):
        signer = Signer(DIGEST, key, b"tenant 0 acme", batch_secret)
        return batch_tokens.issue(signer, presented, CLAIMS)

    access = scheduler(form, secret)
    assert accepts(access, signed(KEY.encode()))
    for guess in (DIGEST, DIGEST.hex().encode(), b""):
        for token in (signed(guess), signed(guess, guess), signed(guess, None, guess)):
            assert not accepts(access, token)


@pytest.mark.parametrize("claims", [Claims("b", "globex", 10), Claims("b", "acme", -1)])
def test_a_tenant_that_signs_its_own_token_gets_no_more_than_its_key_allows(claims):
    signer = Signer(DIGEST, KEY.encode(), b"tenant 0 acme", None)
    assert accepts(scheduler(GIVEN), batch_tokens.issue(signer, b"", CLAIMS))
    assert not accepts(scheduler(GIVEN), batch_tokens.issue(signer, b"", claims))
