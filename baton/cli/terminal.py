"""Keeps other people's text from being taken for a terminal's commands."""

import re

ERROR_PREFIX = "baton: error: "

# Control characters but tab and newline, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSAFE.sub("\ufffd", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
