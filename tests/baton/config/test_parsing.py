from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.parsing import ConfigFile
from baton.config.settings import SettingError, Settings, option


@dataclass(frozen=True, kw_only=True)
class Tenant(Settings):
    kv_share: float = option(1.0, "", minimum=0.5)
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    ttft_ms: float


@dataclass(frozen=True, kw_only=True)
class Sample(Settings):
    name: str = option("x", "")
    port: int = option(1, "", maximum=65535)
    max_wait_s: float = option(1.0, "")
    lending: bool = option(True, "")
    threads: int | None = option(4, "")
    tenants: Mapping[str, Tenant] = field(default_factory=dict)
    targets: dict[int, Target] = field(default_factory=dict)


TEXT = """\
name: café
max-wait-s: 1e3
lending: off
threads: null
tenants:
  team-a: &shared {kv-share: 2, aliases: [p, q]}
  team_a:
    <<: *shared
    aliases: r
  plain:
targets:
  -1: {ttft_ms: 300}
"""
EXPECTED = Sample(
    name="café",
    max_wait_s=1000.0,
    lending=False,
    threads=None,
    tenants={
        "team-a": Tenant(kv_share=2, aliases=("p", "q")),
        "team_a": Tenant(kv_share=2, aliases=("r",)),
        "plain": Tenant(),
    },
    targets={-1: Target(300)},
)


def load(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    file = ConfigFile(path)
    file.refuse_unknown(list(Sample.__dataclass_fields__))
    return file.load(Sample)


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        f"---\n{TEXT}---\n",
        TEXT.encode("cp1252"),
        TEXT.encode("utf-16-le"),
    ],
    ids=["plain", "bom", "utf-16 crlf", "utf-16-be", "markers", "windows", "no bom"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert load(tmp_path / "c.yaml", data) == EXPECTED


@pytest.mark.parametrize("text", ["no", "1.10", "12:30", "007", "2024-01-02"])
def test_text_stays_text_whatever_yaml_would_guess(tmp_path, text):
    assert load(tmp_path / "c.yaml", f"name: {text}").name == text


def test_a_file_of_comments_sets_nothing(tmp_path):
    assert load(tmp_path / "c.yaml", "# port: 2\n") == Sample()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("name: a\nprot: 1", ":2: unknown key 'prot'; did you mean port?"),
        ("no-lending: true", ":1: unknown key 'no-lending'; write `lending: false`"),
        ("tenants: {a: {zzz: 1}}", ":1: unknown key 'zzz' in tenants.a; the keys are kv_share,"),
        ("max_wait_s: 1\nmax-wait-s: 2", ":2: 'max-wait-s' is also set on line 1"),
        ("tenants:\n  a:\n  a:", ":3: 'a' is also set on line 2"),
        ("targets: {1: {ttft_ms: 1}, 01: {ttft_ms: 2}}", ":1: targets has the key 1 twice"),
        ("port: true", ":1: port must be a whole number, not 'true'"),
        ("port: 1.5", ":1: port must be a whole number, not '1.5'"),
        ("port: 70000", ":1: port must be at most 65535, not 70000"),
        ("port:", ":1: port has no value"),
        ("max_wait_s: nan", ":1: max_wait_s must be a finite number"),
        ("lending: maybe", ":1: lending must be true or false"),
        ("name: [a]", ":1: name must be one value, not a list"),
        ('name: "\\U99999999"', ": a \\U escape names no character"),
        ("tenants: [a]", ":1: tenants must be a mapping"),
        ("tenants:\n  a: {kv_share: 0}", ":2: tenants.a.kv_share must be at least 0.5"),
        ("targets: {high: {}}", ":1: a key of targets must be a whole number, not 'high'"),
        ("targets: {0: {}}", ":1: targets.0 needs the key ttft_ms"),
        ("port=1", ":1: the file must be a mapping"),
        ("tenants:\n\ta: 1", ":2: not valid YAML"),
        (
            "name:\xa0a\nport: 1",
            ":2: not valid YAML: mapping values are not allowed here (line 1 has a no-break space",
        ),
        ("port: 1\n---\nport: 2", ":3: a second YAML document"),
        ("&a {<<: *a}", ": it is nested too deeply, or includes itself"),
        ("tenants: {a: &a {<<: *a}}", ": it is nested too deeply, or includes itself"),
        (b"PK\x03\x04\x14\0", ": it is not plain text; save it as UTF-8"),
        pytest.param("threads: " + "9" * 400, ":1: threads must have at most 40 digits", id="int"),
        pytest.param("threads: " + "9" * 9000, ":1: threads must be a whole number", id="longer"),
        pytest.param("max_wait_s: " + "9" * 400, ":1: max_wait_s must be a finite", id="float"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, data, message):
    with pytest.raises(SettingError) as caught:
        load(tmp_path / "c.yaml", data)
    assert str(caught.value).startswith(f"{tmp_path / 'c.yaml'}{message}")


@pytest.mark.parametrize("first", ["{kv_share: 1}", "{}"])
def test_merges_that_multiply_are_refused(tmp_path, first):
    lines = [f"  a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}" for n in range(1, 12)]
    with pytest.raises(SettingError, match="aliases repeat over 200,000 values"):
        load(tmp_path / "c.yaml", "\n".join(["tenants:", f"  a0: &a0 {first}", *lines]))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingError, match=r"cannot read .*nothing\.yaml: No such file"):
        ConfigFile(tmp_path / "nothing.yaml")


_JUNK = st.sampled_from(
    [*":-[]{}&*!|>'\"#?,\n\t\0 ", "", "<<", "!!null ", "!!set ", '"\\U99999999"']
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, len(TEXT)), st.integers(0, 9), _JUNK), max_size=3))
def test_a_damaged_file_gives_settings_or_one_line(tmp_path_factory, edits):
    text = TEXT
    for at, length, junk in edits:
        text = text[:at] + junk + text[at + length :]
    try:
        assert isinstance(load(tmp_path_factory.getbasetemp() / "damaged.yaml", text), Sample)
    except SettingError as error:
        assert "damaged.yaml" in str(error)
