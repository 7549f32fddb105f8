"""Secrets as settings, the guard on listeners, and what the code never does."""

import ast
import socket
from pathlib import Path

import pytest

from baton.config.parsing import ConfigFile
from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.net.keys import read_key
from baton.net.security import is_loopback
from baton_cli.connection import ConnectionSettings
from baton_cli.local import machine
from scheduler_svc.server import app
from scheduler_svc.server.auth.keyring import Keyring, Principal
from scheduler_svc.server.settings import ApiKey, ServerSettings
from tests.support.commands import baton
from worker_runtime import serving
from worker_runtime.memory import Allocation
from worker_runtime.settings import WorkerSettings

ROOT = Path(__file__).resolve().parents[3]
PACKAGES = "baton baton_cli decode_worker prefill_worker scheduler_svc worker_runtime"
SECRET = "sk-5e1f7c"
MUTUAL = ("--tls-require-client-cert", "--tls-ca=a", "--tls-cert=b", "--tls-key=c")


@pytest.fixture
def binds_nothing(monkeypatch):
    """Every way to a listener ends the command, so no test here can open one."""

    def stop(*_, **__):
        raise StartupError("past the guard")

    for owner, name in [
        (app, "serve_http"),
        (app, "listen_grpc"),
        (app, "Certificates"),
        (serving, "KvServer"),
        (serving, "Certificates"),
        (machine, "reserve_port"),
    ]:
        monkeypatch.setattr(owner, name, stop)


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("scheduler", "--host"),
        ("up", "--host"),
        ("up", "--kv-host"),
        ("prefill", "--kv-host"),
        ("decode", "--kv-host"),
    ],
)
def test_listening_beyond_loopback_needs_credentials_or_insecure(binds_nothing, command, flag):
    for flags in ((), MUTUAL[1:]):  # TLS alone lets anyone in
        status, _, error = baton(command, f"{flag}=0.0.0.0", *flags)
        assert status == 1 and f"change {flag}," in error and "pass --insecure" in error
    for flags in (["--insecure"], ["--worker-key=k"], MUTUAL, [f"{flag}=127.0.0.1"]):
        assert "past the guard" in baton(command, f"{flag}=0.0.0.0", *flags).err


def test_a_host_is_loopback_only_if_all_its_addresses_are(monkeypatch):
    assert all(map(is_loopback, ("127.0.0.1", "127.8.0.1", "::1", "localhost")))
    assert not any(map(is_loopback, ("0.0.0.0", "::", "0", "", "192.0.2.1")))
    both = [(0, 0, 0, "", (address, 0)) for address in ("127.0.0.1", "192.0.2.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: both)
    assert not is_loopback("both.test")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (MUTUAL[:1], "--tls-require-client-cert needs --tls-ca"),
        (["--tls-ca=a"], "needs --tls-cert and --tls-key"),
        (["--worker-key="], "--worker-key is empty"),
        (["--worker-key=a", "--worker-key-file=b"], "keep one"),
        ([f"--worker-key-file={SECRET}"], "cannot read the file of --worker-key: No such file"),
    ],
)
def test_half_a_setup_is_refused(binds_nothing, flags, words):
    for command in ("scheduler", "decode", "up"):
        error = baton(command, *flags).err
        assert words in error and error.count("\n") == 1 and SECRET not in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_s_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "key").write_bytes(f"{SECRET}\r\n".encode(encoding))
    assert read_key(None, tmp_path / "key", "--api-key") == SECRET


def test_a_key_can_come_from_a_variable(monkeypatch):
    monkeypatch.setenv("ACME_KEY", SECRET)
    keyring = Keyring(ServerSettings(api_keys=(ApiKey(key_env="ACME_KEY", tenant="acme"),)))
    assert keyring.principal(SECRET) == Principal("tenant", "acme", 0)
    assert keyring.principal("ACME_KEY") is keyring.principal("") is None


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ("{SECRET: acme}", "unknown key"),
        ("[SECRET]", "must be a mapping"),
        ("[{key:SECRET, tenant: a}]", "unknown key"),
        ("[{key: SECRET}]", "give a tenant"),
        ("[{tenant: a}]", "exactly one of key, "),
        ("[{key_sha256: SECRET, tenant: a}]", "64 hex digits"),
        ("[{key_env: SECRET, tenant: a}]", "entry 1 of api_keys is not set"),
        ("[{key: '${SECRET}', tenant: a}]", "not expanded; in api_keys use key_env"),
        ("[{key: *SECRET, tenant: a}]", "undefined alias; put a value"),
        ("[{key: !SECRET!x , tenant: a}]", "undefined tag handle; put a value"),
        ("[{key: SECRET x, tenant: a}]", "printable ASCII"),
        ("[{key: SECRET, role: operator, tenant: a}]", "takes no tenant"),
        ("[{key: SECRET, tenant: a}, {key: SECRET, tenant: b}]", "are the same key"),
    ],
)
def test_a_bad_entry_is_refused_without_quoting_its_key(tmp_path, entries, words):
    (tmp_path / "c.yaml").write_text("api_keys: " + entries.replace("SECRET", SECRET))
    with pytest.raises(SettingError, match=words) as caught:
        Keyring(ConfigFile(tmp_path / "c.yaml").load(ServerSettings))
    assert SECRET not in str(caught.value)


def test_no_repr_shows_a_secret():
    secrets = dict.fromkeys(("worker_key", "operator_key", "cache_secret"), SECRET)
    for holder in (
        ServerSettings(**secrets, api_keys=(ApiKey(key=SECRET, tenant="a"),)),
        WorkerSettings(worker_key=SECRET),
        ConnectionSettings(api_key=SECRET),
        Allocation(None, SECRET.encode()),
    ):
        assert SECRET not in repr(holder)


def may_run_a_checkpoints_code(call):
    """transformers may read a folder only for its config or tokenizer, and without its code."""
    if getattr(call.func, "attr", "") not in ("from_pretrained", "from_config", "pipeline"):
        return False
    arguments = {ast.unparse(each) for each in (*call.args[:1], *call.keywords)}
    if "None" in arguments:  # it is given no folder
        return False
    reads_no_weights = ast.unparse(call.func).endswith(
        ("Config.from_pretrained", "Tokenizer.from_pretrained", ".from_config")
    )
    return not (reads_no_weights and "trust_remote_code=False" in arguments)


def runs_data(source):
    """The names in the source that can turn bytes into running code."""
    modules = {"pickle", "cloudpickle", "dill", "marshal", "shelve", "multiprocessing", "runpy"}
    modules |= {"torch.load", "torch.hub", "torch.jit", "torch.distributed"}
    modules |= {"torch.multiprocessing", "yaml.load", "yaml.unsafe_load", "np.load", "eval", "exec"}
    names, loads, prefixes = [], [], tuple(f"{module}." for module in modules)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(f"{getattr(node.value, 'id', '')}.{node.attr}")
        elif isinstance(node, ast.Name) and node.id in ("eval", "exec"):
            names.append(node.id)
        elif isinstance(node, ast.Call) and may_run_a_checkpoints_code(node):
            loads.append(node.func.attr)
    return [name for name in names if f"{name}.".startswith(prefixes)] + loads


def test_no_module_can_unpickle_or_run_what_it_reads():
    sample = "from pickle import loads\ntorch.load(f)\nmodel.eval()"
    assert runs_data(sample) == ["pickle.loads", "torch.load"]
    for call in ("Tokenizer.from_pretrained(f)", "M.from_pretrained(f, trust_remote_code=False)"):
        assert runs_data(call) == ["from_pretrained"]
    files = [file for package in PACKAGES.split() for file in (ROOT / package).rglob("*.py")]
    assert len(files) > 100
    found = {file: names for file in files if (names := runs_data(file.read_text()))}
    # It reads only what a gateway and its own child wrote for each other. See docs/security.md.
    on_own_pipe = found.pop(ROOT / "baton/gateway/http/parser_process.py")
    assert found == {} and all(name.startswith("pickle") for name in on_own_pipe)
