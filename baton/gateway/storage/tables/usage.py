"""Usage, which is `usage_totals` less `usage_overlaps`. A day is UTC's, as YYYY-MM-DD."""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Table, Text

from baton.gateway.storage.tables.metadata import metadata


def _keys(primary_key: bool) -> list[Column[Any]]:
    names = ("day", "tenant", "model")
    return [Column(name, Text, primary_key=primary_key, nullable=False) for name in names]


def _counts() -> list[Column[Any]]:
    names = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
    return [Column(name, BigInteger, nullable=False) for name in names]


# What each scheduler process has counted.
usage_totals = Table(
    "usage_totals",
    metadata,
    *_keys(primary_key=True),
    Column("instance", Text, primary_key=True),
    *_counts(),
)

# What they have counted more than once.
usage_overlaps = Table("usage_overlaps", metadata, *_keys(primary_key=True), *_counts())

# The recent parts of answers, from which that is worked out. See AnswerPart in usage.proto.
usage_parts = Table(
    "usage_parts",
    metadata,
    Column("instance", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("prompt_digest", LargeBinary, nullable=False, index=True),
    Column("answer_digest", LargeBinary, nullable=False),
    *_keys(primary_key=False),
    *_counts(),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("resumed_tokens", BigInteger),
    Column("choice", Integer),
    Column("complete", Boolean, nullable=False),
    Column("in_doubt", Boolean, nullable=False),
    Column("ended_s", Double, nullable=False, index=True),
)
