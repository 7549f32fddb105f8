"""Every table. A change here needs a migration: see `scripts/generate_migration.py`."""

import importlib
import pkgutil

from sqlalchemy import MetaData

from baton.gateway.storage.tables.metadata import metadata as _metadata


def all_tables() -> MetaData:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return _metadata
