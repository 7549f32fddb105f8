"""Writes the migration from the previous schema to the tables as they are defined now.

To change a released schema, edit baton/gateway/storage/tables, raise SCHEMA_VERSION, run this, and
read what it wrote. Until that version is released, running it again replaces the file.
"""

import subprocess
import sys

from alembic.autogenerate import produce_migrations, render_python_code
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from baton.gateway.storage import schema
from baton.gateway.storage.tables import all_tables

TEMPLATE = '''"""Version {version} of the schema."""

import sqlalchemy as sa
from alembic import op

revision = {revision!r}
down_revision = {previous!r}


def upgrade() -> None:
{body}
'''


def main() -> None:
    version = schema.SCHEMA_VERSION
    with create_engine("sqlite://").begin() as connection:
        if version > 1:
            schema.migrate(connection, version - 1)
        changes = produce_migrations(MigrationContext.configure(connection), all_tables())
    code = render_python_code(changes.upgrade_ops, render_as_batch=version > 1)
    path = schema.MIGRATIONS / "versions" / f"v{schema.revision(version)}.py"
    path.write_text(
        TEMPLATE.format(
            version=version,
            revision=schema.revision(version),
            previous=schema.revision(version - 1) if version > 1 else None,
            body="\n".join(line for line in code.splitlines() if "# ###" not in line),
        )
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", path], check=True)


if __name__ == "__main__":
    main()
