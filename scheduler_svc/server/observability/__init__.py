"""Metrics, traces, logs and explanations of what the scheduler did. Nothing here decides."""
