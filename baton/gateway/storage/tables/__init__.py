"""Every table. A change here needs a migration: see `scripts/generate_migration.py`."""
