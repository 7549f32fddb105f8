"""Usage in a real PostgreSQL, where writers do not take turns by themselves."""

import pytest

from tests.baton.gateway.usage.test_store import *  # noqa: F403
from tests.e2e.test_usage import check_usage_is_what_clients_were_told
from tests.integration.test_postgres import database_url, server  # noqa: F401

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("postgres")]


def test_usage_is_what_clients_were_told(tmp_path, database_url):  # noqa: F811
    check_usage_is_what_clients_were_told(tmp_path, database_url)
