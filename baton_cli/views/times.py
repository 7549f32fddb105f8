"""Reads a point in time, as an operator would type it."""

import contextlib
import re
from datetime import datetime, time, timedelta

from baton.config.settings import SettingError

_UNITS_S = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS_S |= {"h": 3600, "hour": 3600, "d": 86_400, "day": 86_400}
_AMOUNT = rf"(\d+(?:\.\d+)?)\s*({'|'.join(sorted(_UNITS_S, key=len, reverse=True))})"
_SPAN = re.compile(rf"-?(?:{_AMOUNT}(?:(?<=[a-z]{{3}})s)?\s*)+(?:ago)?")


def parse_unix_s(text: str, flag: str, now: datetime) -> float:
    """`now` is in local time, like any time that names no zone. Raises SettingError."""
    words = text.strip().lower()
    if words == "now":
        return now.timestamp()
    if _SPAN.fullmatch(words):
        ago_s = sum(float(n) * _UNITS_S[unit] for n, unit in re.findall(_AMOUNT, words))
        return max(1.0, now.timestamp() - ago_s)
    if re.fullmatch(r"\d{10}(\.\d+)?", words):
        return float(words)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if re.match(r"\d\d?:", words):
            clock = time.fromisoformat(re.sub(r"^\d:", r"0\g<0>", words.upper()))
            today = now.astimezone(clock.tzinfo).date()
            at = datetime.combine(today, clock)
            # Just after midnight, 23:50 means yesterday. A time a little ahead means today.
            ahead = at.timestamp() > (now + timedelta(hours=1)).timestamp()
            return (at - timedelta(days=ahead)).timestamp()
        return max(1.0, datetime.fromisoformat(words.upper()).timestamp())
    raise SettingError(
        f"{flag} must be a time ago such as 10m or 1h30m, a time of day such as 14:05, "
        f"a date such as 2026-03-01T14:05Z, or Unix seconds, not {text!r}"
    )
