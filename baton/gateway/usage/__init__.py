"""Collects usage from the schedulers, keeps it in the database, and reports it."""
