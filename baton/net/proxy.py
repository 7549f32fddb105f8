"""Keeps traffic within this machine away from the proxy that `https_proxy` and the like name."""

import functools
import re
from urllib.request import getproxies_environment

from baton.net.security import is_loopback

# An optional scheme of gRPC's or of a URL, optional credentials, and then the first host.
_HOST = re.compile(
    r"(?:dns://[^/]*/|(?:dns|ipv4|ipv6|https?):/*)?(?:[^/]*@)?(?:\[([^]]*)\]|([^:/,?]*))",
    re.IGNORECASE,
)


def must_bypass_proxy(address: str) -> bool:
    """Whether a proxy is set, and a gRPC target or a URL is on this machine."""
    if not getproxies_environment().keys() - {"no"}:
        return False
    found = _HOST.match(address)
    assert found, "every part is optional"
    return _is_local((found[1] or found[2]).lower().rstrip("."))


def grpc_proxy_options(target: str) -> tuple[tuple[str, int], ...]:
    return (("grpc.enable_http_proxy", 0),) if must_bypass_proxy(target) else ()


@functools.lru_cache(maxsize=1024)  # resolving a name blocks
def _is_local(host: str) -> bool:
    host = host.removeprefix("::ffff:")
    return host in ("0.0.0.0", "::") or f".{host}".endswith(".localhost") or is_loopback(host)
