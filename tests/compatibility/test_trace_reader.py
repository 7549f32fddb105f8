"""Any trace that the release read gives the same requests today, to the last digit."""

import gzip
import json
import random
from datetime import datetime, timedelta

import pytest

from tests.compatibility.release import ROOT, python

pytestmark = pytest.mark.slow

READ_ALL = """
import json, pathlib, sys
from baton.workload.reading import ReadingSettings, TraceError, read_trace

found = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    for order in ("auto", "day-first", "month-first"):
        try:
            rows = read_trace(path, ReadingSettings(date_order=order))
            found[f"{path} {order}"] = [row[:10] for row in rows]
        except TraceError:
            pass
print(json.dumps(found))
"""

DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y年%m月%d日", "%Y %b %d", "%Y-%-m-%-d"),
    *("%d/%m/%Y", "%m/%d/%Y", "%-d.%-m.%y", "%-m/%-d/%y", "%d. %m. %Y", "%y-%m-%d"),
    *("%d/%b/%Y", "%d-%b-%y", "%b %d %y", "%a, %d %b %Y", "%A, %B %-dth, %Y", "%a %m/%d/%Y", ""),
)
LAYOUTS = ("{d} {c}", "{d}T{c}", "{d}:{c}", "{d}_{c}", "{d} at {c}", "[{d} {c}]", "{c} {d}")
CLOCKS = (
    "%H:%M",
    "%H:%M:%S",
    "%-H:%M:%S.%f",
    "%H:%M:%S,%f7",
    "%I:%M:%S %p",
    "%-I:%M%P",
    "%H:%M:60",
)
ZONES = (
    *[[""]] * 4,
    ["Z", "+01:00", "-0530", "+02", " UTC", " +0000 UTC", "+01:00[Europe/Paris]"],
    [" GMT+0100", " GMT-0800 (Pacific Standard Time)", " GMT", " UTC+1", " UTC-03:30"],
    [" CET"],
)
TENANTS = ("a", "café", "€5 ±½", "検索", "поиск", "🚀", "ÉTÉ", "a\xa0b")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "mixed")


def random_trace(rng) -> bytes:
    spelling = rng.choice(LAYOUTS).format(d=rng.choice(DAYS), c=rng.choice(CLOCKS) + "{}")
    start = datetime(2023, 1, 1) + timedelta(days=rng.uniform(0, 800))
    span_days, zones = rng.choice((0.001, 2, 60)), rng.choice(ZONES)
    rows = [
        {
            "timestamp": (start + timedelta(rng.uniform(0, span_days)))
            .strftime(spelling)
            .format(rng.choice(zones)),
            "input_length": rng.randint(1, 9999),
            "output_length": rng.randint(1, 999),
            "tenant": rng.choice(TENANTS),
        }
        for _ in range(3)
    ]
    if rng.random() < 0.5:
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    else:
        lines = [";".join(rows[0]), *(";".join(map(str, row.values())) for row in rows)]
    end, encoding = rng.choice(("\n", "\r\n", "\r")), rng.choice(ENCODINGS)
    if encoding == "mixed":
        kinds = ("utf-8", "utf-8-sig", "cp1252")
        data = b"".join((line + end).encode(rng.choice(kinds), "replace") for line in lines)
    else:
        data = end.join(lines).encode(encoding, "replace")
    return gzip.compress(data) if rng.random() < 0.2 else data


def test_what_the_release_read_reads_the_same(release, tmp_path):
    rng = random.Random(0)
    for number in range(1500):
        (tmp_path / str(number)).write_bytes(random_trace(rng))
    before, after = (json.loads(python(tree, "-c", READ_ALL, tmp_path)) for tree in (release, ROOT))
    assert len(before) > 2500
    assert [name for name, rows in before.items() if after.get(name) != rows] == []
