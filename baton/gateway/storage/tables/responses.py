"""Stored responses. Times are Unix times."""

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from baton.gateway.storage.tables.metadata import metadata

responses = Table(
    "responses",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("session_id", Text, nullable=False),
    Column("created_s", Double, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
    Column("size_bytes", BigInteger, nullable=False),
    # Both are JSON, compressed by zlib. The input has the items of all earlier turns too, so a
    # chain outlives its first response.
    Column("response", LargeBinary, nullable=False),
    Column("input", LargeBinary, nullable=False),
    Index(None, "tenant", "created_s", "size_bytes"),
)
