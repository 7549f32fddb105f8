"""Traces of requests, and what became of them in a simulated or a live run."""
