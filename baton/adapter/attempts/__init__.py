"""Runs an attempt, which is one placement of a request, and reports it to the scheduler."""
