"""Cached blocks: those of answers, those in host memory, and those of other workers."""
