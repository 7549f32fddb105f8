"""Files, and their content. Times are Unix times."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    LargeBinary,
    Table,
    Text,
)

from baton.gateway.storage.tables.metadata import metadata

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("created_s", Double, nullable=False),
    # Its tenant sees it from when it is complete until it expires. Deleting it expires it.
    Column("is_complete", Boolean, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
    # A batch that reads it keeps its content until then, even if it has expired.
    Column("held_until_s", Double, nullable=False),
    Index(None, "tenant", "id"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", Text, ForeignKey("files.id"), primary_key=True),
    Column("start_byte", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
