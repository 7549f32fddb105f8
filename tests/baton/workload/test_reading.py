import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.workload.reading import ReadingSettings, TraceError, load_trace, read_trace
from baton.workload.rows import TraceRow

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
CSV = HEADER + "2023-11-16 18:17:03.2500000,4808,10\n2023-11-16 18:17:04.7500000,110,27\n"
JSONL = (
    '{"timestamp": 500, "input_length": 4808, "output_length": 10}\n'
    '{"timestamp": 2000, "input_length": 110, "output_length": 27}\n'
)
ROWS = [TraceRow(0.0, 4808, 10), TraceRow(1.5, 110, 27)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, ReadingSettings(**options))

    return read


def with_times(*times):
    return HEADER + "".join(f'"{time}",1,1\n' for time in times)


def line(**fields):
    return json.dumps({"timestamp": 0, "input_length": 5, "output_length": 2} | fields) + "\n"


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: ("\ufeff" + text).encode("utf-32-be"),
        lambda text: ("#" + "🚀" * 5000 + "\n" + text).encode("utf-16"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
        lambda text: "# exported on Monday\n" + text,
        lambda text: f"```\n{text}```\n",
        lambda text: text.upper(),
        lambda text: text.replace("4808", "4808.0").replace("110", "1.1e2"),
        lambda text: text.replace("4808", '"4,808"'),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, text, save):
    assert read(save(text)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        *(CSV.replace(",", separator) for separator in (";", "\t", " | ", ", ")),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ",").replace("4808", "4.808"),
        "Timestamp report, November,,\n,,\n" + CSV + ",,\n",
        CSV.replace("\n", ",\n"),
        CSV + "Total,4918,37\n",
        CSV.replace("10\n2023", f"10\n\ufeff{HEADER}2023"),
        'id,Output Length,Time,input_length,timestamp\n7,10,"a\nb",4808,0\n8,27,c,110,1500\n',
        "timestamp;input_length;output_length\n0,5;4 808;10,0\n1.500,5;110;27\n",
        "arrival_s,prompt_tokens,completion_tokens\n3,4808,10\n4.5,110,27\n",
        "[" + JSONL.replace("}\n{", "},{") + "]",
        json.dumps([json.loads(each) for each in JSONL.splitlines()], indent=2),
        "\n".join(json.dumps(json.loads(each), indent=2) for each in JSONL.splitlines()),
    ],
)
def test_other_layouts_give_the_same_requests(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("earlier", "later", "seconds"),
    [
        ("2023-11-16T23:59:59.5Z", "2023-11-17T01:00:01+01:00", 1.5),
        ("2023-11-16 10:00:00 UTC", "2023-11-16 04:30:02 -0530", 2),
        ("2023-11-16 10:00:00 CET", "2023-11-16 10:00:02 CET", 2),
        ("11/16/2023 11:59:59 PM", "11/17/2023 12:00:01 AM", 2),
        ("30.11.23 23:59", "01.12.23 00:01", 120),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:07", 7),
        ("Thu, 16 Nov 2023 10:00:00 GMT", "Friday, November 17th, 2023 10:00:00 GMT", 86_400),
        ("16/Nov/2023:10:00:00 +0000", "16/Nov/2023:10:00:03 +0000", 3),
        ("2024-02-01 10:00:00 GMT+0100", "2024-02-01 09:00:05 GMT", 5),
        ("2024-01-02 10:00:00", "2024-01-03 10:00:00", 86_400),
        ("2016-12-31 23:59:59", "2016-12-31 23:59:60", 1),
        ("2024-01-02 10:00:00.0000001", "2024-01-02 10:00:00.0000003", 2e-7),
        ("10:00:00.25", "10:00:01", 0.75),
        ("1700000000", "1700000002.5", 2.5),
        ("1700000000000", "1700000002500", 2.5),
        ("1700000000000000", "1700000002500000", 2.5),
        ("1700000000000000001", "1700000000000000002", 1e-9),
    ],
)
def test_times_count_from_the_earliest_and_rows_keep_their_order(read, earlier, later, seconds):
    assert [row.arrival_s for row in read(with_times(later, earlier))] == [seconds, 0]


def test_an_ambiguous_date_is_refused_until_its_order_is_given(read):
    text = with_times("01/02/2024 10:00:00", "01/03/2024 10:00:00")
    with pytest.raises(TraceError, match=r"line 3: .*'01/03/2024 10:00:00'.*--date-order"):
        read(text)
    assert read(text, date_order="month-first")[1].arrival_s == 86_400
    assert read(text, date_order="day-first")[1].arrival_s == 29 * 86_400


def test_an_ambiguous_number_is_refused_until_its_mark_is_given(read):
    text = "timestamp;input_length;output_length\n0;5;5\n1.250;5;5\n"
    with pytest.raises(TraceError, match=r"line 3: .*could be 1.25 or 1250; give --decimal-mark"):
        read(text)
    assert read(text, decimal_mark="comma")[1].arrival_s == 1.25
    assert read(text, decimal_mark="point")[1].arrival_s == 0.00125


def test_plain_numbers_in_place_of_dates_need_a_unit(read):
    with pytest.raises(TraceError, match=r"line 2: .*--time-unit"):
        read(with_times(45246.5, 45246.75))
    assert read(with_times(45246.5, 45246.75), time_unit="days")[1].arrival_s == 6 * 3600


def test_optional_fields_read_alike_in_both_formats(read):
    row = TraceRow(0, 600, 2, (7, 8), 9, True, -3, "café", 300, 20.5)
    fields = dict(zip(TraceRow._fields[3:10], row[3:10], strict=True))
    header = "timestamp,input_length,output_length," + ",".join(fields)
    assert read(line(input_length=600, **fields)) == [row]
    assert read(f'{header}\n0,600,2,"[7, 8]",9,TRUE,-3,café,300,20.5'.encode("cp1252")) == [row]


@pytest.mark.parametrize(
    "text",
    [
        line(session_id="søk 1", ends_session=True, think_ms=1500.5),
        "[" + line(conversation_id="søk 1", endsSession=1, think_time_ms="1,500.5") + "]",
        "timestamp;input_length;output_length;Session ID;Ends session;think_ms\n"
        "0;5;2;søk 1;yes;1500,5",
    ],
)
def test_a_session_reads_alike_in_every_format(read, text):
    assert read(text) == [TraceRow(0, 5, 2, session_id="søk 1", ends_session=True, think_ms=1500.5)]


@pytest.mark.parametrize("nothing", [None, "", "NULL", "NaN", float("nan")])
def test_rows_with_an_empty_session_id_are_not_one_session(read, nothing):
    rows = read(line(session_id=nothing, think_ms=nothing) + line(session_id=0, think_ms=0))
    assert [(row.session_id, row.think_ms) for row in rows] == [("", None), ("0", 0)]


def test_a_session_keeps_its_id_when_an_export_adds_a_point(read):
    rows = read("".join(line(session_id=name) for name in (7, 7.0, "7.0", "007", "7.01")))
    assert [row.session_id for row in rows] == ["7", "7", "7", "007", "7.01"]


def test_session_ids_that_a_spreadsheet_rounded_are_called_out(read, caplog):
    read("timestamp,input_length,output_length,session_id\n0,5,2,1e5\n0,5,2,1.23457E+15\n")
    assert "On line 3, session_id '1.23457E+15' is a rounded number" in caplog.text


@pytest.mark.parametrize("block_tokens", [16, 512])
def test_hash_ids_may_reach_into_the_answer(read, caplog, block_tokens):
    turns = [(5 * block_tokens, 2 * block_tokens, 7), (40 * block_tokens + 1, block_tokens, 42)]
    text = "".join(line(input_length=i, output_length=o, hash_ids=[7] * n) for i, o, n in turns)
    assert {row.hash_block_tokens for row in read(text)} == {block_tokens}
    assert "--hash-block-tokens" not in caplog.text


@pytest.mark.parametrize("nothing", [None, "", "NULL", "NaN"])
def test_a_missing_max_tokens_stays_missing(read, nothing):
    assert [row.max_tokens for row in read(line(max_tokens=nothing) + line())] == [None, None]


def test_a_date_with_its_year_first_is_not_swapped_by_the_date_order(read):
    text = with_times("2024-01-02 10:00:00", "2024-01-03 10:00:00")
    assert read(text, date_order="day-first")[1].arrival_s == 86_400


def test_joined_files_may_differ_in_encoding(read):
    text = '{"timestamp": 0, "input_length": 5, "output_length": 2, "tenant": "café"}\n'
    rows = read(text.encode("cp1252") + text.encode("utf-8-sig") + text.encode())
    assert [row.tenant for row in rows] == ["café"] * 3


@pytest.mark.parametrize("counts", ["5,0", "0,0", "0,5", "5,0.0", "5,", ",", "5,NaN", "5,null"])
def test_a_request_that_failed_is_skipped_and_counted(tmp_path, counts):
    path = tmp_path / "trace.csv"
    path.write_text(f"arrival_s,input_length,output_length\n0,1,1\n1,2,1\n2,{counts}\n4,3,1\n")
    trace = load_trace(path, ReadingSettings(skip=1))
    assert trace.rows == [TraceRow(0, 2, 1), TraceRow(3, 3, 1)]
    assert (trace.indexes, trace.skipped_rows) == ([1, 3], 1)
    assert "Skipped 1 of 3 rows" in trace.warnings[0] and "line 4" in trace.warnings[0]


@pytest.mark.parametrize(
    ("lengths_and_ids", "block_tokens", "warning"),
    [
        ([(1200, 3), (1200, 2), (10, 1), (99, 0)], 512, ""),
        ([(2048, 128)], 16, "stand for 16 tokens"),
        ([(1000, 4), (1000, 3)], 256, "stand for 256 tokens"),
        ([(9600, 200), (50, 2)], 48, "stand for 48 tokens"),
        ([(4096, 4), (7000, 7)], 1024, "stand for 1,024 tokens"),
        ([(4096, 2)], 512, "give --hash-block-tokens"),
        ([(4096, 1), (1500, 3)], 512, "give --hash-block-tokens"),
    ],
)
def test_the_number_of_hash_ids_shows_their_size(
    read, caplog, lengths_and_ids, block_tokens, warning
):
    text = "".join(line(input_length=n, hash_ids=[7] * ids) for n, ids in lengths_and_ids)
    assert {row.hash_block_tokens for row in read(text)} == {block_tokens}
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
    assert {row.hash_block_tokens for row in read(text, hash_block_tokens=100)} == {100}


def test_skip_and_limit_read_no_further_than_they_must(read):
    text = "".join(line(timestamp=1000 * n, input_length=n + 1) for n in range(5)) + "broken"
    assert read(text, skip=2, limit=2) == [TraceRow(0, 3, 2), TraceRow(1, 4, 2)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "it has no requests"),
        ("1,2,3\n", "line 1: '1,2,3' is neither a JSON object nor a header"),
        ("TIMESTAMP,ContextTokens\n", "line 1: no output_length"),
        ("timestamp,input_length,output_length,Timestamp\n", "line 1: 'timestamp' is there twice"),
        (CSV + "\n2023-11-16 18:17:05,many,1\n", "line 5: ContextTokens is 'many', which is not a"),
        (CSV + "2023-11-16 18:17:05,1\n", "line 4: GeneratedTokens is empty"),
        (CSV + "2023-11-16 18:17:05,25,1,1\n", "line 4: it has 4 cells and the header has 3"),
        (CSV + "2023-11-31 18:17:05,1,1\n", "line 4: TIMESTAMP is '2023-11-31 18:17:05', which is"),
        (CSV + "2023-11-16 18:17:05Z,1,1\n", "line 4: .* cannot be compared with line 2"),
        (CSV + "2032-11-16 18:17:05,1,1\n", "line 4: .* over a year after line 2"),
        (CSV + "TIMESTAMP,GeneratedTokens,ContextTokens\n", "line 4: a second header"),
        (
            CSV.replace("s\n", "s,note\n").replace("10\n", '10,"a\n'),
            "line 2: a quote is not closed",
        ),
        (with_times("13/01/2024 10:00", "01/14/2024 10:00"), "line 3: .* not written like the"),
        (with_times("2024-12-01 10:00", "2024-13-01 10:00"), "line 3: .* which is no date"),
        (with_times("Nov 16 10:00", "Nov 17 10:00"), "line 2: .* which is no date"),
        (line(input_length=100, hash_ids=[1] * 99) + line(hash_ids=[1]), "line 1: 99 hash_ids"),
        (with_times("250228 10:00", "250325 10:00"), "line 2: .* which is no date"),
        (with_times("17:04.0"), "line 2: .* lost its date"),
        (with_times("23:59:59", "00:00:01"), "line 3: .* after midnight"),
        (JSONL + line()[:-9], "line 3: it is not JSON"),
        ("oops\n" + JSONL, "line 1: 'oops' is not a JSON object"),
        (JSONL + '{"timestamp": 1}', "line 3: no input_length"),
        (line(input_length=-5), "line 1: input_length is -5, but must be a whole number from 1 to"),
        (line(output_length=0), "line 1: neither this request nor any other has tokens"),
        (line(output_length=1.5), "line 1: output_length is 1.5, but"),
        (line(output_length=True), "line 1: output_length is True, which is not a number"),
        (line(timestamp=float("inf")), "line 1: timestamp is inf, which is not a finite"),
        (line(ttft_slo_ms=-1), "line 1: ttft_slo_ms is -1, but must be at least 0"),
        (line(think_ms=-1), "line 1: think_ms is -1, but must be at least 0"),
        (line(session_id=[1]), "line 1: session_id is .*, but must be text"),
        (line(hash_ids=[1, "x"]), "line 1: one of hash_ids is 'x'"),
        (line(ignore_eos="maybe"), "line 1: ignore_eos is 'maybe', but must be true or false"),
        ('{"a":' + "[" * 100_000, "line 1: a value is too long or nested too deeply"),
        (gzip.compress(CSV.encode())[:-12], "gzip data is damaged or cut short"),
        (b"PK\x03\x04rest", "a zip archive or a workbook"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match=r"nowhere\.csv.*No such file"):
        read_trace(tmp_path / "nowhere.csv")


def assert_usable_or_refused(read, content):
    try:
        rows = read(content)
    except TraceError as error:
        assert "\n" not in str(error)
        return
    assert min(row.arrival_s for row in rows) == 0
    assert all(row.input_length > 0 and row.output_length > 0 for row in rows)
    assert all(row.tenant.encode().decode() == row.tenant for row in rows)


QUICK = settings(derandomize=True, deadline=None, max_examples=120, database=None)
DAMAGE = st.binary(max_size=4) | st.text('0123456789,;.:"\n{}[]-+eT /', max_size=6).map(str.encode)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12)
SAMPLES = [CSV.encode(), JSONL.encode(), CSV.encode("utf-16"), gzip.compress(CSV.encode(), mtime=0)]


@QUICK
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.integers(0, 130), DAMAGE), max_size=3))
def test_no_damage_to_a_file_crashes_the_reader(read, content, damages):
    for place, data in damages:
        content = content[:place] + data + content[place + 1 :]
    assert_usable_or_refused(read, content)


@QUICK
@given(st.sampled_from(["timestamp", *TraceRow._fields[1:]]), SCALARS | st.lists(SCALARS))
def test_no_value_of_a_field_crashes_the_reader(read, field, value):
    assert_usable_or_refused(read, line(**{field: value}) + line())
