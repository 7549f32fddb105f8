from datetime import UTC, datetime

import pytest

from baton.config.settings import SettingError
from baton_cli.views.times import parse_unix_s

NOW = datetime(2026, 3, 2, 14, 30)


@pytest.mark.parametrize(
    ("text", "at"),
    [
        ("now", NOW),
        ("10m", datetime(2026, 3, 2, 14, 20)),
        ("-90s", datetime(2026, 3, 2, 14, 28, 30)),
        ("1h30m", datetime(2026, 3, 2, 13, 0)),
        (" 1.5 Hours ago", datetime(2026, 3, 2, 13, 0)),
        ("9:05", datetime(2026, 3, 2, 9, 5)),
        ("14:45:10", datetime(2026, 3, 2, 14, 45, 10)),
        ("23:50", datetime(2026, 3, 1, 23, 50)),
        ("2026-03-01 08:00", datetime(2026, 3, 1, 8)),
        ("2026-03-01T08:00:00Z", datetime(2026, 3, 1, 8, tzinfo=UTC)),
        ("1772352000", datetime(2026, 3, 1, 8, tzinfo=UTC)),
    ],
)
def test_times_are_read_as_people_type_them(text, at):
    assert parse_unix_s(text, "--since", NOW) == at.timestamp()


@pytest.mark.parametrize("text", ["10", "10ms", "25:00", "03/01/2026", "nan", " "])
def test_a_time_that_could_be_misread_is_refused(text):
    with pytest.raises(SettingError, match="--since must be"):
        parse_unix_s(text, "--since", NOW)
