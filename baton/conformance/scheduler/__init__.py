"""Stands in for the scheduler, and for the worker that KV is pulled from."""
