"""Log lines as text or JSON. What a caller gives as `extra` becomes fields of the line.

A line about a request has `request_id` and `trace_id`.
"""

import json
import logging
import re
from datetime import UTC, datetime

from baton.cli.terminal import printable

_OWN_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_BARE = re.compile(r"[\w.:/+-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        """A message may quote a peer, so only a record's first line begins at the margin."""
        return "\n  ".join(map(printable, super().format(record).splitlines()))

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_quoted(str(value))}" for name, value in _extra(record).items())
        return " ".join((super().formatMessage(record), *fields))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_extra(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def set_up_logging(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(form == "json")
    if level != "debug":
        for chatty in ("httpx", "httpx2"):  # a line for each request to a model hub
            logging.getLogger(chatty).setLevel(logging.WARNING)


def _extra(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _OWN_FIELDS}


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)
