"""The grammars that have been found safe to compile. An agent sends the same one in each turn."""

from collections import OrderedDict
from hashlib import sha256

from baton.v1.common_pb2 import Grammar

_MAX_REMEMBERED = 16_384


class CheckedGrammars:
    """Tenants are kept apart, or a quick start would tell one what another has sent."""

    def __init__(self) -> None:
        self._keys: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def knows(self, tenant: str, grammar: Grammar) -> bool:
        if found := (key := _key(tenant, grammar)) in self._keys:
            self._keys.move_to_end(key)
        return found

    def add(self, tenant: str, grammar: Grammar) -> None:
        self._keys[_key(tenant, grammar)] = None
        if len(self._keys) > _MAX_REMEMBERED:
            self._keys.popitem(last=False)


def _key(tenant: str, grammar: Grammar) -> tuple[str, bytes]:
    return tenant, sha256(grammar.SerializeToString()).digest()
