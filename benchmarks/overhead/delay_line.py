"""A loopback TCP relay that delays what it carries, as a network would."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def delayed(address: str, one_way_s: float) -> AsyncIterator[str]:
    """Yields the address at which to reach `address` through it."""
    loop = asyncio.get_running_loop()
    host, port = address.rsplit(":", 1)

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while True:
                due_s, data = await line.get()
                await asyncio.sleep(due_s - loop.time())
                writer.write(data)

        delivering = asyncio.create_task(deliver())
        try:
            while data := await reader.read(2**16):
                line.put_nowait((loop.time() + one_way_s, data))
        finally:
            delivering.cancel()
            writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(host, int(port))
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    server = await asyncio.start_server(connect, "127.0.0.1", 0)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
