import importlib.util

import pytest

from baton.config.settings import SettingError
from worker_runtime.settings import WorkerSettings


def test_a_missing_nixl_is_named_before_any_model_is_loaded(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SettingError, match=r"needs the nixl package.*`nixl` extra"):
        WorkerSettings(kv_transport="nixl")


@pytest.mark.parametrize(("kv_host", "devices"), [("0.0.0.0", "lo"), ("127.0.0.1", "mlx5_0:1")])
def test_no_key_protects_nixl_beyond_loopback(monkeypatch, kv_host, devices):
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    wanted = {"kv_transport": "nixl", "kv_host": kv_host, "worker_key": "k" * 32}
    with pytest.raises(SettingError, match="neither TLS nor keys"):
        WorkerSettings(**wanted)
    assert WorkerSettings(**wanted, insecure=True).kv_transport == "nixl"
