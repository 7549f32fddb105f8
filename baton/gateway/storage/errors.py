"""Why what needs the database cannot be done."""

from baton.gateway.http.errors import ApiError


class DatabaseUnavailable(ApiError):
    """A route that lets it through answers 503. The cause has no password and no stored data."""

    def __init__(self, cause: str) -> None:
        super().__init__(503, "database_unavailable", f"the database cannot be used: {cause}")
        self.cause = cause


class DatabaseTimeout(DatabaseUnavailable):
    """It is not merely away, so the next caller would have to wait as long."""

    def __init__(self, timeout_s: float) -> None:
        super().__init__(f"it did not answer within {timeout_s:g} s")


def first_line(error: BaseException) -> str:
    """Later lines of a driver's error may quote rows."""
    return str(error).partition("\n")[0]
