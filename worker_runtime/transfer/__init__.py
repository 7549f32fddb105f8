"""Moves KV from worker to worker."""
