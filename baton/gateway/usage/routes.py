"""GET /v1/usage."""

import contextlib
import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from datetime import date
from functools import partial

from aiohttp import web

from baton.gateway.http.context import RequestContext
from baton.gateway.http.errors import ApiError, invalid
from baton.gateway.http.middleware import Middleware
from baton.gateway.pipeline.service import Pipeline
from baton.gateway.storage.database import Database
from baton.gateway.usage.collector import Collector
from baton.gateway.usage.records import KEYS
from baton.gateway.usage.store import Query, read_usage
from baton.net.protocol import MAX_NAME_CHARS, is_name

PAGE_ROWS = 2000

_PARAMETERS = ("since", "until", "tenant", "model", "page")


def routes(
    collector: Collector, database: Database, pipeline: Pipeline, middleware: Middleware
) -> list[web.RouteDef]:
    async def report(context: RequestContext) -> web.StreamResponse:
        own_tenant = await _own_tenant(pipeline, context)
        query = _read_query(context.request.query)
        if own_tenant is not None:
            if query.tenant not in (None, own_tenant):
                raise ApiError(403, "permission_denied", "this key sees only its tenant's usage")
            query = query._replace(tenant=own_tenant)
        problems = {} if query.after else await collector.catch_up()
        rows = await database.read(partial(read_usage, query._replace(limit=PAGE_ROWS + 1)))
        has_more = len(rows) > PAGE_ROWS
        return context.json(
            {
                "object": "list",
                "data": rows[:PAGE_ROWS],
                "has_more": has_more,
                "next_page": _page_after(rows[PAGE_ROWS - 1]) if has_more else None,
                "warnings": _warnings(problems, names_cells=own_tenant is None),
            }
        )

    return [web.get("/v1/usage", middleware.wrap(report))]


async def _own_tenant(pipeline: Pipeline, context: RequestContext) -> str | None:
    """None: the caller may see all, as it is an operator or the scheduler has no keys."""
    key, tenant, cell = await pipeline.identify(context)
    caller = await cell.catalog.caller(key)
    return None if caller and not caller.tenant_is_fixed else tenant


def _read_query(given: Mapping[str, str]) -> Query:
    """A filter that is misspelled must not pass for none."""
    if given.keys() - set(_PARAMETERS):
        raise invalid("query", f"takes only {', '.join(_PARAMETERS)}")
    for name in ("tenant", "model"):
        if not is_name(given.get(name, "")):
            raise invalid(name, f"must be up to {MAX_NAME_CHARS} printable characters")
    since, until = _day(given, "since"), _day(given, "until")
    if since and until and since > until:
        raise invalid("since", f"is {since}, which is after until, {until}")
    after = _read_page(given["page"]) if "page" in given else None
    return Query(since, until, given.get("tenant"), given.get("model"), after)


def _day(given: Mapping[str, str], name: str) -> str | None:
    try:
        return date.fromisoformat(given[name]).isoformat() if name in given else None
    except ValueError:
        raise invalid(name, "must be a date such as 2026-01-31") from None


def _page_after(row: Mapping[str, object]) -> str:
    text = json.dumps([row[name] for name in KEYS], ensure_ascii=False)
    return urlsafe_b64encode(text.encode()).decode()


def _read_page(page: str) -> tuple[str, str, str]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        day, tenant, model = names = json.loads(urlsafe_b64decode(page))
        if all(isinstance(name, str) and is_name(name) for name in names):
            return day, tenant, model
    raise invalid("page", "must be the next_page of an earlier reply")


def _warnings(problems: Mapping[str, str], *, names_cells: bool) -> list[str]:
    return sorted(
        {
            f"recent usage of {f'cell {address}' if names_cells else 'a cell'} is missing: {why}"
            for address, why in problems.items()
        }
    )
