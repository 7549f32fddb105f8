"""The parts of the gateway that batches use."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from baton.gateway.batches.records import Status, batch_error
from baton.gateway.batches.store import batches
from baton.gateway.cells.pool import CellPool
from baton.gateway.http.middleware import Middleware
from baton.gateway.pipeline.api import Api
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.settings import ApiSettings
from baton.gateway.storage.database import Database
from baton.gateway.storage.files import FileStore

log = logging.getLogger(__name__)

_REVOKED = batch_error(
    "key_revoked",
    "the API key that made this batch has been revoked or changed, so no more of it can run; "
    "send the lines in its error file again, with a valid key",
)


class Endpoint(NamedTuple):
    api: Api
    id_prefix: str


class Resources(NamedTuple):
    settings: ApiSettings
    database: Database
    files: FileStore
    pool: CellPool
    pipeline: Pipeline
    middleware: Middleware
    endpoints: Mapping[str, Endpoint]  # by path

    async def end_revoked(self, batch_id: str) -> None:
        """For when every cell refuses its token. Raises DatabaseUnavailable."""
        stop = partial(batches.stop, batch_id=batch_id, outcome=Status.FAILED, errors=[_REVOKED])
        await self.database.write(stop)
        log.warning("batch %s has failed, since its key was revoked or changed", batch_id)
