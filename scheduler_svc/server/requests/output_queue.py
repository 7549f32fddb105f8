"""The part of a passthrough's reply that its client has yet to be sent."""

from baton.v1 import common_pb2

_PIECE_BYTES = 2**18


class Reply:
    __slots__ = ("_head", "data")

    def __init__(self, first: common_pb2.Reply) -> None:
        self.data = bytearray()
        self._head: tuple[int, str] | None = (first.status, first.content_type)

    def __bool__(self) -> bool:
        return bool(self._head or self.data)

    def take(self, piece: common_pb2.Reply) -> int:
        """Fills in the next piece, and returns its size."""
        if self._head:
            (piece.status, piece.content_type), self._head = self._head, None
        piece.data = data = bytes(self.data[:_PIECE_BYTES])
        del self.data[:_PIECE_BYTES]
        return len(data)
