"""Certificate files, and handshakes with a real scheduler."""

import asyncio
import datetime
import ssl
from dataclasses import replace

import aiohttp
import pytest
from cryptography.hazmat.primitives import serialization

from baton.client import BatonError, Client, Tls
from baton.config.settings import SettingError
from baton.net.tls import Certificates
from tests.support.rigs.secured import Authority, configured, outcome, point, tls_flags


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return Authority(tmp_path / "theirs")


def call(rig, tls):
    return outcome(rig.client(tls=tls).cluster())


async def probe(rig, ca):
    url, context = f"https://127.0.0.1:{rig.http_port}", ssl.create_default_context(cafile=ca)
    async with aiohttp.ClientSession(url) as session, session.get("/healthz", ssl=context) as reply:
        return reply.status


def test_a_bad_file_is_named_in_one_line_that_quotes_no_key(ours, tmp_path):
    good, other = ours.issue(), ours.issue("other")
    pem, secret = good.cert.read_bytes(), good.key.read_bytes()
    locked = serialization.load_pem_private_key(secret, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    for field, value, words in [
        ("ca", tmp_path / "none", "cannot read the TLS CA .*none: No such file"),
        ("key", None, "a certificate and its key go together"),
        ("key", other.key, "other.key does not belong to .*node.pem"),
        ("key", good.cert, "has no private key in PEM"),
        ("key", secret.decode(), "must be the path of a file"),
        ("key", locked, "has a password"),
        ("key", secret[:60] + secret[130:], "cannot use the TLS key"),
        ("cert", b"", "has no certificate in PEM"),
        ("cert", pem + pem[:200], "is cut off"),
        ("ca", pem[:100] + pem[300:], "has a damaged certificate"),
    ]:
        if isinstance(value, bytes):
            (tmp_path / "bad").write_bytes(value)
            value = tmp_path / "bad"
        with pytest.raises(SettingError, match=words) as caught:
            Certificates(replace(good, **{field: value}))
        assert "\n" not in str(caught.value)
    with pytest.raises(BatonError, match="INVALID_ARGUMENT: cannot read the TLS CA"):
        Client("127.0.0.1:0", tls=Tls(ca=tmp_path / "none"))


async def test_files_with_a_byte_order_mark_and_crlf_work(ours, tmp_path):
    tls = ours.issue()
    for path in (tls.ca, tls.cert, tls.key):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    async with configured(tmp_path, **tls_flags(tls), tls_require_client_cert=True) as rig:
        assert await call(rig, tls) == "OK"


async def test_a_client_that_does_not_match_the_server_is_told_why(ours, theirs, tmp_path):
    right = Tls(ca=ours.ca, server_name="baton.test")
    async with configured(tmp_path, **tls_flags(ours.issue(name="baton.test"))) as rig:
        assert await call(rig, right) == "OK"
        assert "as a TLS port does on plain text" in await call(rig, None)
        assert "as a TLS port does" in await outcome(
            rig.client(connect_timeout_s=0).generate("hi").result()
        )
        assert "for another name; check --tls-server-name" in await call(rig, Tls(ca=ours.ca))
        assert "not trusted; check --tls-ca" in await call(rig, replace(right, ca=theirs.ca))
    async with configured(tmp_path) as rig:
        assert "it does not use TLS" in await call(rig, right)
    stale = ours.issue(not_after=datetime.datetime(2020, 1, 1))
    async with configured(tmp_path, **tls_flags(stale)) as rig:
        assert "its certificate has expired" in await call(rig, stale)


async def test_mutual_tls_admits_the_authority_s_clients_and_any_probe(ours, theirs, tmp_path):
    async with configured(tmp_path, **tls_flags(ours.issue()), tls_require_client_cert=True) as rig:
        with Client(f"127.0.0.1:{rig.port}", tls=ours.issue("me", "me.test")) as client:
            assert not (await asyncio.to_thread(client.cluster)).models
        assert "wants a client certificate" in await call(rig, Tls(ca=ours.ca))
        assert "signed this --tls-cert" in await call(rig, replace(theirs.issue(), ca=ours.ca))
        assert await probe(rig, ours.ca) == 200


async def test_certificates_rotate_and_bad_ones_are_refused(ours, theirs, tmp_path, caplog):
    old, new, data = ours.issue(), theirs.issue(), tmp_path / "data"
    point(data, ours.folder)
    mounted = Tls(ca=data / "ca.pem", cert=data / "node.pem", key=data / "node.key")
    async with configured(tmp_path, **tls_flags(mounted), tls_require_client_cert=True) as rig:
        connected = rig.client(tls=old)
        await connected.cluster()
        point(data, theirs.folder)
        assert await call(rig, new) == "OK" and await probe(rig, theirs.ca) == 200
        assert "not trusted" in await call(rig, old)
        assert "hung up" in await call(rig, replace(old, ca=theirs.ca))
        assert await outcome(connected.cluster()) == "OK"

        client = theirs.issue("client")
        new.key.write_bytes(old.key.read_bytes())
        assert await call(rig, client) == "OK" and await probe(rig, theirs.ca) == 200
        assert caplog.text.count("does not belong to") == 1
