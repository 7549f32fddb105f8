"""What an engine implements so that its cached blocks can go to host memory and other workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from baton.v1 import worker_pb2


class BlockCopy(ABC):
    """One CopyBlocks order."""

    @abstractmethod
    async def run(self) -> worker_pb2.BlocksCopied:
        """Copies on the network loop, beside the steps. The SDK adds the result's id.

        A copy to the device is run only when no step under way can write to memory that was
        released before the order came.
        """

    @abstractmethod
    def abandon(self) -> None:
        """No result will be reported, so the host cache must neither keep nor gain its blocks.

        Called on the model's thread, if `run` raises or the epoch ends first.
        """


class CacheTiers(ABC):
    """Goes with `abilities.host_cache` and `abilities.share_blocks`."""

    @abstractmethod
    def copy(self, order: worker_pb2.CopyBlocks) -> BlockCopy:
        """Takes the order in its turn, on the model's thread. It copies nothing yet."""

    @abstractmethod
    def drop(self, block_hashes: Sequence[int]) -> None:
        """Obeys DropBlocks in its turn, on the model's thread."""

    @abstractmethod
    def share(self, order: worker_pb2.ShareBlocks) -> None:
        """Called on the network loop as the order arrives, so that no reader waits for a step."""

    @abstractmethod
    def end_shares(self) -> None:
        """Called on the network loop as an epoch ends."""
