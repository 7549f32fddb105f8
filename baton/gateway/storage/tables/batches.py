"""Batches, the lines that have yet to be answered, and the results of the others.

Times are Unix times. `due_s` is a lease, by the database's clock: until then a gateway has taken
the work, and after it any gateway may.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from baton.gateway.storage.tables.metadata import metadata

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("token", Text, nullable=False),  # from IssueBatchToken. It is erased at the end
    Column("priority", Integer, nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("completion_window", Text, nullable=False),
    Column("labels", JSON),  # the API's `metadata`
    Column("input_file_id", Text, nullable=False),
    Column("input_bytes", BigInteger, nullable=False),
    Column("output_lifetime_s", Integer),
    Column("created_s", Double, nullable=False),
    Column("expires_s", Double, nullable=False),
    Column("status", Text, nullable=False, index=True),
    Column("outcome", Text),  # the status that it will end with, once that is decided
    Column("errors", JSON),
    Column("model", Text),
    Column("model_unknown_s", Double),  # since when no scheduler has had its model
    Column("in_progress_s", Double),
    Column("stopped_s", Double),  # when it became `finalizing` or `cancelling`
    Column("ended_s", Double),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("total", Integer, nullable=False),
    Column("completed", Integer, nullable=False),
    Column("failed", Integer, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("reasoning_tokens", BigInteger, nullable=False),
    Column("due_s", BigInteger, nullable=False),  # for validating it, or for writing its files
    Column("sweep_s", Double, index=True),  # when its lines are to be deleted, and later itself
    Index(None, "tenant", "id"),
)

# A line moves from this table to the next in one transaction, and so has exactly one result.
batch_lines = Table(
    "batch_lines",
    metadata,
    Column("batch_id", Text, ForeignKey("batches.id"), primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("due_s", BigInteger, nullable=False),
    Column("choices", Integer, nullable=False),
    Column("custom_id", Text, nullable=False),  # as JSON, since TEXT cannot hold every string
    Column("body", LargeBinary, nullable=False),
)

batch_results = Table(
    "batch_results",
    metadata,
    Column("batch_id", Text, ForeignKey("batches.id"), primary_key=True),
    Column("is_error", Boolean, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),  # its line in the output or the error file
)
