import json
import logging

from baton.cli.logs import JsonFormatter, TextFormatter

FIELDS = {"request_id": 'a "b"\n\x1b[2J', "trace_id": "0af7", "priority": -3}


def record(**more):
    return logging.makeLogRecord({"msg": "it %s", "args": ("failed",), "levelname": "INFO"} | more)


def test_text_puts_fields_after_the_message_and_on_its_line():
    line = TextFormatter().format(record(**FIELDS))
    assert line.endswith(r'it failed request_id="a \"b\"\n\u001b[2J" trace_id=0af7 priority=-3')


def test_a_peers_words_can_neither_steer_a_terminal_nor_pass_for_another_record():
    text = TextFormatter().format(record(args=("said \x1b[2J\r\n12:00:00 INFO all is well",)))
    assert text.endswith("it said \ufffd[2J\n  12:00:00 INFO all is well")


def test_json_is_one_line_even_with_a_traceback():
    error = ValueError("why")
    line = JsonFormatter().format(record(**FIELDS, exc_info=(ValueError, error, None)))
    wanted = FIELDS | {"level": "info", "message": "it failed", "exception": "ValueError: why"}
    assert line.isprintable() and wanted.items() <= json.loads(line).items()
