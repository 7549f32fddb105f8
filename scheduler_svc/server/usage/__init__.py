"""Counts who used what, and keeps it in memory for gateways to collect."""
