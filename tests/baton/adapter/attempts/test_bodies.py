import grpc
import pytest

from baton.client import BatonError
from tests.support.fakes import mock_servers as mock
from tests.support.rigs.adapter_rig import chat


async def test_fields_that_address_the_servers_insides_are_refused_by_name(cluster):
    server = await cluster.add(mock.Sglang())
    refused = {
        "lora_path": "/etc/adapter",
        "rid": "another",
        "bootstrap_host": "127.0.0.1",
        "bootstrap_room": 0,
        "session_params": {"id": "another"},
        "ec_transfer_params": {"a": 1},
    }
    bodies = {name: {name: value} for name, value in refused.items()}
    bodies["vllm_xargs.baton_tenant"] = {"vllm_xargs": {"baton_tenant": "another"}}
    for name, fields in bodies.items():
        with pytest.raises(BatonError, match=f"must not have '{name}'") as caught:
            await cluster.client.generate(passthrough=chat(**fields)).result()
        assert caught.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert not server.calls


async def test_other_fields_and_unset_ones_reach_the_server(cluster):
    server = await cluster.add(mock.Vllm())
    fields = {"rid": None, "grid": 1, "vllm_xargs": {"mine": 1}, "lora": [{"id": 0}]}
    await cluster.client.generate(passthrough=chat(**fields)).result()
    assert server.calls[0].body.items() >= fields.items()


@pytest.mark.parametrize("kind", [mock.Vllm, mock.Llama])
async def test_a_body_does_not_choose_its_priority_or_its_place_inside_the_server(cluster, kind):
    server = await cluster.add(kind())
    fields = {"priority": -1000, "id_slot": 0, "routed_dp_rank": 1, "data_parallel_rank": 1}
    result = await cluster.client.generate(passthrough=chat(**fields)).result()
    assert result.reply.status == 200
    assert server.calls[0].body.keys().isdisjoint(fields)
