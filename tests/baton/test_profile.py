import dataclasses
import json

import pytest

from baton.costs import StepShape
from baton.profile import ProfileError, load_profile, save_profile

H100 = load_profile("h100-llama3-8b")
DOCUMENT = {"version": 1, **dataclasses.asdict(H100)}


def changed(**changes):
    return json.dumps({k: v for k, v in (DOCUMENT | changes).items() if v is not None}).encode()


def test_the_built_in_profile_predicts_decode_and_prefill_steps():
    assert H100.costs.step_ms(StepShape(64, 64 * 1024)) == pytest.approx(10.33, abs=0.01)
    assert H100.costs.step_ms(StepShape().with_chunk(0, 2048)) == pytest.approx(49.09, abs=0.01)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_profile_loads_again_however_an_editor_saves_it(tmp_path, encoding):
    path = tmp_path / "mine.json"
    save_profile(H100, path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_profile(str(path)) == H100


def test_a_file_without_overheads_has_none(tmp_path):
    (tmp_path / "old.json").write_bytes(changed(overheads=None))
    assert dataclasses.astuple(load_profile(tmp_path / "old.json").overheads) == (0, 0, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"a": "\xff"}', "not text"),
        (b"[]", "must be a JSON object"),
        (changed(version=2), "version is 2"),
        (changed(link_gbs=1), "unknown key 'link_gbs'"),
        (changed(host_gib=None), "lacks host_gib"),
        (changed(costs={"memory_ms": 1}), "costs lacks memory_token_ms"),
        (changed(costs=dict.fromkeys(DOCUMENT["costs"], 0)), "every cost is 0"),
        (changed(message_ms=-1), "message_ms must be a finite number"),
        (changed(message_ms=float("nan")), "message_ms must be a finite number"),
        (changed(message_ms=10**400), "message_ms must be a finite number"),
        (changed(message_ms="1"), "message_ms must be a finite number"),
        (changed(message_ms=1e9), "message_ms must be a finite number from 0 to 60000"),
        (changed(overheads=3), "overheads must be a JSON object"),
        (changed(overheads={"request_ms": 1}), "overheads lacks prompt_token_ms"),
        (changed(overheads=DOCUMENT["overheads"] | {"transfer_ms": -1}), "transfer_ms must be"),
        (changed(host_gib=1e308), "host_gib must be a finite number"),
        (changed(costs=DOCUMENT["costs"] | {"pair_ms": 10**300}), "pair_ms must be a finite"),
        (changed(costs=DOCUMENT["costs"] | {"pair_ms": 1e9}), "takes over an hour"),
        (changed(link_gb_s=1e-320), "at least 0.000001"),
        (changed(link_gb_s=0), "link_gb_s must be above 0"),
        (changed(context_tokens=1.5), "context_tokens must be a whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "bad.json"
    path.write_bytes(content)
    with pytest.raises(ProfileError, match=rf"bad\.json.*{cause}"):
        load_profile(path)


def test_an_unknown_name_lists_the_built_in_ones():
    with pytest.raises(ProfileError, match="one of h100-llama3-8b"):
        load_profile("h100")


def test_a_profile_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(ProfileError, match="host_gib"):
        save_profile(dataclasses.replace(H100, host_gib=-1), tmp_path / "mine.json")
    assert not (tmp_path / "mine.json").exists()
