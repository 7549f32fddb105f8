from types import SimpleNamespace as Fields

import pytest

from baton.errors import StartupError
from baton.vllm import messages
from baton.vllm.settings import PluginSettings


def config(*, diffusion=False, stages=1, speculative=None):
    return Fields(
        model_config=Fields(is_diffusion=diffusion),
        parallel_config=Fields(pipeline_parallel_size=stages, data_parallel_size=1),
        speculative_config=speculative,
        kv_transfer_config=None,
        ec_transfer_config=None,
    )


def test_untested_features_are_refused_by_name_unless_allowed_or_only_observed():
    untested = config(stages=2, speculative=object())
    with pytest.raises(StartupError, match="with pipeline parallelism and speculative decoding"):
        messages.check_tested("0.35.0+cu130", untested, PluginSettings())
    messages.check_tested("0.35.0", untested, PluginSettings(allow_untested=True))
    messages.check_tested("0.35.0", untested, PluginSettings(observe=True))


@pytest.mark.parametrize("version", ["0.35.1", "0.35.0rc1", "dev"])
def test_even_an_observer_refuses_another_version(version):
    with pytest.raises(StartupError, match=f"untested with vLLM {version}"):
        messages.check_tested(version, config(), PluginSettings(observe=True))


def test_a_diffusion_model_is_always_refused():
    with pytest.raises(StartupError, match="leave out --scheduler-cls"):
        messages.check_tested("0.35.0", config(diffusion=True), PluginSettings(allow_untested=True))


@pytest.mark.parametrize(("max_tokens", "announced"), [(899, 899), (900, 0)])
def test_an_answer_that_may_fill_the_context_has_no_max_tokens(max_tokens, announced):
    request = Fields(request_id="a", priority=2**40, num_prompt_tokens=100, max_tokens=max_tokens)
    request.sampling_params = request.trace_headers = None
    own = messages.announcement(request, 1000, "acme")
    assert (own.max_tokens, own.priority, own.tenant) == (announced, 2**31 - 1, "acme")
