"""Stored responses. Times are Unix times."""

from sqlalchemy import BigInteger, Column, Double, Index, LargeBinary, Table, Text

from baton.gateway.storage.tables.metadata import metadata

responses = Table(
    "responses",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("session_id", Text, nullable=False),
    Column("cell_key", Text, nullable=False),
    Column("created_s", Double, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
    Column("size_bytes", BigInteger, nullable=False),
    # How much of `items`, once it is decompressed, is input. The rest is output.
    Column("input_bytes", BigInteger, nullable=False),
    # Both are compressed by zlib. The first is the object that the caller was sent. The second is
    # the whole conversation as JSON Lines, so that a chain outlives its first response.
    Column("response", LargeBinary, nullable=False),
    Column("items", LargeBinary, nullable=False),
    Index(None, "tenant", "created_s", "size_bytes"),
)
