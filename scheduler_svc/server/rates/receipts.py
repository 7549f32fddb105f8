"""What was paid for answers that were cut off, so that a resume is not charged for it again."""

from array import array
from collections import OrderedDict
from typing import NamedTuple

from scheduler_svc.server import limits


class Receipt(NamedTuple):
    fingerprint: int  # of the request
    token_ids: "array[int]"  # the answer so far
    paid_tokens: int
    resumes: int  # that were admitted whether or not there was room

    def agrees_with(self, token_ids: "array[int]") -> bool:
        """As far as the shorter of the two answers goes."""
        return self.token_ids[: len(token_ids)] == token_ids[: len(self.token_ids)]


class Receipts:
    """By tenant and request id. The oldest make room for the newest."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], tuple[float, Receipt]] = OrderedDict()
        self._tokens = 0

    def keep(self, key: tuple[str, str], receipt: Receipt, now_s: float) -> None:
        self.discard(key)
        if receipt.resumes < limits.MAX_FREE_RESUMES:
            self._kept[key] = (now_s, receipt)
            self._tokens += len(receipt.token_ids)
        while len(self._kept) > limits.MAX_RECEIPTS or self._tokens > limits.MAX_RECEIPT_TOKENS:
            self.discard(next(iter(self._kept)))

    def find(
        self, key: tuple[str, str], fingerprint: int, token_ids: "array[int]"
    ) -> Receipt | None:
        """Only for the same request, which goes on from tokens that were written here."""
        if key not in self._kept:
            return None
        _, receipt = self._kept[key]
        same = receipt.fingerprint == fingerprint and len(token_ids) <= len(receipt.token_ids)
        return receipt if same and receipt.agrees_with(token_ids) else None

    def discard(self, key: tuple[str, str]) -> None:
        if kept := self._kept.pop(key, None):
            self._tokens -= len(kept[1].token_ids)

    def expire(self, now_s: float) -> None:
        while self._kept:
            key, (kept_at_s, _) = next(iter(self._kept.items()))
            if now_s - kept_at_s <= limits.KEEP_RECEIPT_S:
                return
            self.discard(key)
