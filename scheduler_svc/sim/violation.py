"""What the simulator raises when the scheduler breaks a promise."""


class Violation(Exception):
    pass


def require(holds: object, what: str) -> None:
    if not holds:
        raise Violation(what)
