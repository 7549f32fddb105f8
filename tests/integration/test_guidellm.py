"""guidellm, as it is, against `baton gateway` and a toy cluster."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import Cluster

pytestmark = pytest.mark.integration

GUIDELLM = Path(__file__).resolve().parents[2] / "build/tools/guidellm/bin/python"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only to make up the prompts
# Each of its processes takes seconds to import all that it needs.
LEAN = {"GUIDELLM__MAX_WORKER_PROCESSES": "1", "PYTHONDONTWRITEBYTECODE": ""}


def test_a_benchmark_runs_with_no_error_and_counts_every_token(tmp_path):
    assert GUIDELLM.exists(), "run `make tools`"
    report = tmp_path / "report.json"
    with Cluster(tmp_path) as cluster:
        cluster.add_pair()
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        options = {
            "backend": f"kind=openai_http,target={gateway.url}",
            "profile": "kind=concurrent,streams=4",
            "constraint": "kind=max_requests,count=12",
            "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=24",
            "tokenizer": f"kind=huggingface_auto,model={TOKENIZER}",
            "data-loader": "kind=pytorch,prefetch_factor=2",
            "output": f"kind=json,path={report}",
        }
        done = subprocess.run(
            [GUIDELLM, "-m", "guidellm", "run", *(f"--{k}={v}" for k, v in options.items())],
            env=os.environ | LEAN,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [request["output_tokens"] for request in requests["successful"]] == [24] * 12
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
