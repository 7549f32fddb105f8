import time

import pytest

from baton.gateway import ApiSettings
from baton.gateway.http.errors import ApiError
from baton.gateway.storage.file_writer import ABANDONED_S, CHUNK_BYTES, check_room
from baton.gateway.storage.files import FileStore, hold_file
from baton.gateway.storage.tables.files import file_chunks


async def test_content_is_read_from_any_byte(database):
    store, content = FileStore(database, ApiSettings()), bytes(range(251)) * 5000
    async with store.writer("a") as writer:
        await writer.write(content)
        file = await writer.finish("f", "batch")
    assert await store.get("a", file.id) == file
    for start in (0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, len(content)):
        chunks = [chunk async for chunk in store.read(file.id, file.size_bytes, start)]
        assert b"".join(chunks) == content[start:]


async def store_file(store, content=b"text"):
    async with store.writer("a") as writer:
        await writer.write(content)
        return await writer.finish("f", "batch")


async def test_a_held_file_keeps_its_content_and_its_room_after_it_is_deleted(database):
    store = FileStore(database, ApiSettings(max_files=1))
    file = await store_file(store)
    await database.write(lambda connection: hold_file(connection, file.id, time.time() + 600))
    await store.delete("a", file.id)
    assert not await store.sweep()
    assert await anext(store.read(file.id, file.size_bytes)) == b"text"
    with pytest.raises(ApiError, match="storage_limit_exceeded"):
        await store_file(store)
    await database.write(lambda connection: hold_file(connection, file.id, 0))
    assert await store.sweep()
    with pytest.raises(ApiError, match="file_not_found"):
        await anext(store.read(file.id, file.size_bytes))


async def test_the_upload_of_a_gateway_that_died_is_deleted_and_cannot_go_on(database, monkeypatch):
    store = FileStore(database, ApiSettings())
    writer = await store.writer("a").__aenter__()
    await writer.write(bytes(9 * CHUNK_BYTES))
    assert not await store.sweep()
    later_s = time.time() + ABANDONED_S + 1
    monkeypatch.setattr(time, "time", lambda: later_s)
    assert await store.sweep()
    assert await database.read(lambda each: each.execute(file_chunks.select()).first()) is None
    with pytest.raises(ApiError, match="body_timeout"):
        await writer.finish("f", "batch")


async def test_results_are_taken_past_the_number_of_files_and_then_leave_no_room(database):
    settings = ApiSettings(max_files=1)
    store = FileStore(database, settings)
    await store_file(store)
    await database.read(lambda each: check_room(each, settings, "a", 0, 0))
    async with store.writer("a", is_limited=False) as writer:
        await writer.finish("results", "batch_output")
    with pytest.raises(ApiError, match="storage_limit_exceeded"):
        await database.read(lambda each: check_room(each, settings, "a", 0, 0))
