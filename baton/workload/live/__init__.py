"""Drives a live cluster: sends it a workload, samples its state, and profiles its workers."""
