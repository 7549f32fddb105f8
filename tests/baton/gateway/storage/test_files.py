from baton.gateway import ApiSettings
from baton.gateway.storage.file_writer import CHUNK_BYTES
from baton.gateway.storage.files import FileStore


async def test_content_is_read_from_any_byte(database):
    store, content = FileStore(database, ApiSettings()), bytes(range(251)) * 5000
    async with store.writer("a") as writer:
        await writer.write(content)
        file = await writer.finish("f", "batch")
    assert await store.get("a", file.id) == file
    for start in (0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, len(content)):
        chunks = [chunk async for chunk in store.read(file.id, file.size_bytes, start)]
        assert b"".join(chunks) == content[start:]
