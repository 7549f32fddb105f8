"""Sessions, from a client's words to each model's core."""

from tests.support.rigs.secured import ACME, GLOBEX, KEYS, OPERATOR, configured, outcome


async def test_a_session_ends_in_every_model_and_only_by_its_own_tenants_word(tmp_path):
    async def sessions():
        return [model.sessions for model in (await rig.client(OPERATOR).cluster()).models]

    async def turn(model, session_id, **options):
        options |= {"model": model, "session_id": session_id, "max_tokens": 2}
        await client.generate(session_id * 200, **options).result()

    async with configured(tmp_path, **KEYS) as rig:
        await rig.worker()
        await rig.worker("second", "mixed", "other")
        client = rig.client(ACME)
        await turn("echo", "a")
        await turn("other", "a")
        await turn("echo", "b")
        await rig.client(GLOBEX).end_session("a", tenant="acme")
        assert await sessions() == [2, 1]
        await client.end_session("a")
        assert await sessions() == [1, 0]
        await turn("echo", "b", ends_session=True)
        assert await sessions() == [0, 0]
        assert (await outcome(client.end_session(""))).startswith("INVALID_ARGUMENT: session_id")
