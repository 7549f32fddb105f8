"""A passthrough's reply, between its server and its client."""

from array import array
from collections import deque
from http import HTTPStatus

from baton.v1 import common_pb2

_PIECE_BYTES = 2**18


class Reply:
    """It is true while some of it is unsent."""

    __slots__ = (
        "_head",
        "_unsent",
        "is_error",
        "prompt_is_counted",
        "resumable",
        "sent_status",
        "token_ids",
        "unsent_bytes",
    )

    def __init__(self, resumable: bool) -> None:
        self.resumable = resumable
        self.token_ids = array("i")  # of the whole answer so far, if it is resumable
        self.unsent_bytes = 0
        self.is_error = False
        self.prompt_is_counted = False  # by its server, and not only estimated
        self.sent_status = 0  # the HTTP status, once it has been sent
        self._head: tuple[int, str] | None = None
        self._unsent: deque[tuple[bytes, list[int]]] | None = None  # made late, as it is large

    def __bool__(self) -> bool:
        return bool(self._head or self._unsent)

    def add(self, piece: common_pb2.Reply) -> None:
        """A resumable piece is never split, so that its data and its tokens arrive together."""
        if self._unsent is None:
            self._unsent, self._head = deque(), (piece.status, piece.content_type)
            self.is_error = piece.status >= HTTPStatus.BAD_REQUEST
        data = piece.data
        self.unsent_bytes += len(data)
        if self.resumable:
            self._unsent.append((data, piece.token_ids[:]))
        else:
            starts = range(0, len(data), _PIECE_BYTES)
            self._unsent.extend((data[at : at + _PIECE_BYTES], []) for at in starts)

    def take(self, piece: common_pb2.Reply) -> int:
        """Fills in the next piece, and returns its size."""
        if self._head:
            (piece.status, piece.content_type), self._head = self._head, None
            self.sent_status = piece.status
        taken = bytearray()
        while self._unsent and (not taken or len(taken) + len(self._unsent[0][0]) <= _PIECE_BYTES):
            data, token_ids = self._unsent.popleft()
            taken += data
            piece.token_ids.extend(token_ids)
        piece.data = bytes(taken)
        self.unsent_bytes -= len(taken)
        return len(taken)

    def drop_unsent(self) -> None:
        self._unsent, self.unsent_bytes = deque(), 0
