"""Finds out what this machine can run. torch is imported only in child processes."""
