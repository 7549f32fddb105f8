"""Errors that cross package boundaries."""


class StartupError(Exception):
    """A process cannot start or go on. The message is one line that says why and what to do."""
