"""Takes on new tenants, limits and keys, on SIGHUP or when their files change."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from baton.config.settings import SettingError
from baton.net.tls import Certificates
from baton.threads import off_loop
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.auth.keyring import Keyring
from scheduler_svc.server.settings import ServerSettings, Source

log = logging.getLogger(__name__)

POLL_S = 0.5

_CORE = (
    "tenants",
    "priorities",
    "max_waiting_requests",
    "max_waiting_tokens",
    "max_tenant_waiting_requests",
    "max_tenant_waiting_tokens",
)
_KEYS = (
    "api_keys",
    "batch_secret",
    *(f"{role}_key{form}" for role in ("worker", "operator", "usage") for form in ("", "_file")),
)


class Reloadable(NamedTuple):
    core: CoreSettings
    keyring: Keyring


class Reloader:
    def __init__(
        self,
        settings: ServerSettings,
        current: Reloadable,
        source: Source | None,
        certificates: Certificates | None,
        apply: Callable[[Reloadable], None],
    ) -> None:
        self._settings = settings
        self._current = current
        self._source = source
        self._certificates = certificates
        self._apply = apply
        self._key_files = settings.key_files()

    async def run(self, asked: asyncio.Event) -> None:
        # Nothing counts as read yet, because a file may have changed since the process started.
        read: list[tuple[int, ...]] = []
        before = await off_loop(self._look)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await asked.wait()
            was_asked = asked.is_set()
            asked.clear()
            now = await off_loop(self._look)
            # A file that is still being written can be valid YAML, so wait until it is at rest.
            if was_asked or now == before != read:
                read = now
                await self._reload(was_asked)
            before = now

    def _look(self) -> list[tuple[int, ...]]:
        """What changes with the files' contents. Links are followed, as Kubernetes swaps those."""
        if self._certificates:
            self._certificates.refresh()
        stamps: list[tuple[int, ...]] = []
        for path in (*([self._source.path] if self._source else ()), *self._key_files):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                if (file := Path(path).expanduser()).is_file():  # a pipe can be read only once
                    status = file.stat()
                    stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        return stamps

    async def _reload(self, was_asked: bool) -> None:
        try:
            new, for_restart = await off_loop(self._read)
        except Exception as error:  # whatever a file does, the scheduler goes on
            cause = error if isinstance(error, SettingError) else type(error).__name__
            log.error("keeping the old settings: %s", cause)
            return
        if new != self._current:
            self._current = new
            self._apply(new)
            counts = len(new.core.tenants), len(new.keyring)
            log.info("reloaded the settings: %d tenants, %d keys", *counts)
        elif was_asked:
            log.info("reloaded the settings: no tenant, limit or key has changed")
        if for_restart:
            log.warning("a restart is needed for the change to %s", ", ".join(for_restart))

    def _read(self) -> tuple[Reloadable, list[str]]:
        """What to take on, and the names of the changes that cannot be. Raises SettingError."""
        old = self._current
        settings, core = self._source.read() if self._source else (self._settings, old.core)
        self._key_files = settings.key_files()  # even if one is missing, to see it arrive
        keyring = Keyring(settings)
        if old.keyring and not keyring:
            raise SettingError("no key is left, and only a restart turns authentication off")
        if keyring and not old.keyring and not keyring.admits_workers:
            raise SettingError("the new keys would lock every worker out; add one, or restart")
        if core.higher_priority_first != old.core.higher_priority_first:
            # Every priority in the file would be read the wrong way round.
            raise SettingError("a restart is needed for the change to higher_priority_first")
        for_restart = [
            field.name
            for running, wanted in ((self._settings, settings), (old.core, core))
            for field in fields(running)
            if field.name not in (*_CORE, *_KEYS)
            and getattr(running, field.name) != getattr(wanted, field.name)
        ]
        core = replace(old.core, **{name: getattr(core, name) for name in _CORE})
        return Reloadable(core, keyring), for_restart
