"""What keeps one cache group's prefixes from another's, on Baton's workers and in servers."""

import hmac
import secrets

from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.requests.params import RequestParams

_NAMELESS = CoreSettings().cache_salt("")


class CacheSalts:
    def __init__(self, secret: str) -> None:
        self._secret = secret
        self._key = secret.encode() or secrets.token_bytes()

    def for_blocks(self, settings: CoreSettings, params: RequestParams) -> str:
        return self._secret + _salt(settings, params)

    def for_server(self, settings: CoreSettings, params: RequestParams) -> str:
        """Nobody can guess it. The tenant with no name has none, as a direct caller has none."""
        salt = _salt(settings, params)
        if salt in ("", _NAMELESS):
            return ""
        return hmac.digest(self._key, salt.encode(), "sha256").hex()


def _salt(settings: CoreSettings, params: RequestParams) -> str:
    """No name has a line break, so a caller's own salt cannot lead into another group."""
    group = settings.cache_salt(params.tenant)
    return f"{group}\n{params.cache_salt}" if params.cache_salt else group
