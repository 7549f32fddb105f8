import json

from worker_runtime.doctor.machine import describe_machine
from worker_runtime.doctor.report import Report
from worker_runtime.fast_paths import FastPath
from worker_runtime.models.checks.verdict import Outcome, Verdict


def test_no_key_and_no_terminal_command_is_shown(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_first\n")
    monkeypatch.setenv("BATON_WORKER_KEY", "second")
    monkeypatch.setenv("BATON_KV_TOKENS", "4096")
    error = "header b'Bearer hf_first\\n' to https://me:third@127.0.0.1/4096 \x1b[2J"
    report = Report(describe_machine(), "auto", "second", notes=[error])
    report.model = Verdict(Outcome.FAILED, error)
    for shown in (report.as_text(), json.dumps(report.as_json())):
        assert not any(secret in shown for secret in ("hf_first", "second", "third", "\x1b"))
        assert "***@127.0.0.1/4096" in shown


def test_the_flag_leaves_out_the_faulty_paths_that_it_would_have_used():
    found = {
        FastPath.GRAPHS: Outcome.HUNG,
        FastPath.CUDNN: Outcome.NOT_APPLICABLE,
        FastPath.THIN_PRODUCTS: Outcome.WRONG,
        FastPath.CUBLAS_SM_TARGET: Outcome.FAILED,
    }
    report = Report({}, "auto", None, fast_paths={p: Verdict(o) for p, o in found.items()})
    assert report.flag() == "auto,-graphs,-thin-products"
