"""Sends the lines of the batches that are in progress."""
