"""The one log of a local cluster, in which each line names its part."""

import json
import logging

from rich.console import Console

from baton.cli.logs import JsonFormatter, TextFormatter
from baton.cli.service import ProcessSettings
from baton_cli.local.foreground import print_line


class ClusterLog(logging.Handler):
    """As a handler, it takes this process's own records, which are the gateway's."""

    def __init__(self, console: Console, process: ProcessSettings) -> None:
        super().__init__()
        self._console = console
        self._json = process.log_format == "json"
        self.setFormatter(JsonFormatter() if self._json else TextFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        for line in self.format(record).splitlines():
            self.write("gateway", line)

    def write(self, part: str, line: str) -> None:
        print_line(
            self._console, self._as_json(part, line) if self._json else f"{part:<10}| {line}"
        )

    def info(self, line: str) -> None:
        """What the command itself has to say."""
        print_line(self._console, self._as_json("up", line) if self._json else line)

    def _as_json(self, part: str, line: str) -> str:
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):  # a library's own output, or news of a restart
            record = logging.makeLogRecord({"name": __name__, "levelname": "INFO", "msg": line})
            fields = json.loads(self.format(record))
        return json.dumps(fields | {"part": part})
