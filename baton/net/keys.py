"""Keys as settings and on the wire. No message here ever quotes one."""

import dataclasses
import logging
import re
from collections.abc import Callable
from pathlib import Path

from baton.config.settings import Option, SettingError

log = logging.getLogger(__name__)

BATCH_TOKEN_PREFIX = "baton-batch."

_MAX_FILE_BYTES = 2**16


def secret_option(help: str) -> str | None:
    """Declares a flag that is left out of its class's repr."""
    return dataclasses.field(default=None, repr=False, metadata={"option": Option(help)})


def check_key(key: str, name: str) -> str:
    """`name` is what an error calls it. Raises SettingError."""
    if not key:
        raise SettingError(f"{name} is empty")
    if not re.fullmatch(r"[!-~]+", key):
        raise SettingError(f"{name} must be printable ASCII with no spaces or line breaks")
    return key


def read_key(key: str | None, file: Path | None, name: str) -> str | None:
    """A key that is given as it is or in a file, or None. Raises SettingError."""
    if file is None:
        if key and re.fullmatch(r"\$\{.*\}", key.strip()):
            # Taken as it is, it would be a key that anyone can guess.
            raise SettingError(
                f"{name} is a ${{VARIABLE}}, which is not expanded; in api_keys use key_env, "
                "and elsewhere the setting's own BATON_* variable"
            )
        return None if key is None else check_key(key.strip(), name)
    if key is not None:
        raise SettingError(f"{name} is given both as a value and in a file; keep one")
    try:
        with file.expanduser().open("rb") as opened:
            data = opened.read(_MAX_FILE_BYTES)
    except (OSError, ValueError, RuntimeError) as error:
        # Not the path, because a key may have been put in its place.
        cause = getattr(error, "strerror", None) or "it is no valid path"
        raise SettingError(f"cannot read the file of {name}: {cause}") from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return check_key(data.decode(encoding, errors="replace").strip(), f"the key in {file}")


def rotating_key(key: str | None, file: Path | None, name: str) -> Callable[[], str | None]:
    """Reads it now, to fail early, and again at each call. A bad file then leaves the last key."""
    last = read_key(key, file, name)

    def read() -> str | None:
        nonlocal last
        try:
            last = read_key(key, file, name)
        except SettingError as error:
            log.error("keeping the old key: %s", error)
        return last

    return read


def is_batch_token(key: str) -> bool:
    """A scheduler takes one for its batch's requests only, so it is no login to anything else."""
    return key.startswith(BATCH_TOKEN_PREFIX)


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that presents a key."""
    return (("authorization", f"Bearer {key}"),) if key else ()


def parse_bearer(authorization: str) -> str:
    """The key in the value of an Authorization header, or empty."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
