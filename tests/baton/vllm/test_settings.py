import pytest

from baton.config.settings import SettingError
from baton.vllm.settings import PluginSettings, read_settings


def test_the_additional_config_wins_over_the_environment():
    environment = {"BATON_SCHEDULER": "a:1", "BATON_OBSERVE": "yes ", "BATON_NAME": ""}
    section = {"scheduler": "b:2", "kv-overcommit": 2, "tls": True, "tenant": None}
    assert read_settings(environment, {"baton": section, "theirs": []}) == PluginSettings(
        scheduler="b:2", observe=True, kv_overcommit=2.0, tls=True
    )


def test_an_additional_config_of_another_kind_is_left_alone():
    assert read_settings({}, object()) == PluginSettings()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("observe", "must be an object"),
        ({"obsrve": True}, "unknown key 'obsrve'; it takes .*observe"),
        ({"observe": "maybe"}, "BATON_OBSERVE must be true or false"),
        ({"scheduler": ["a:1"]}, "must be one value"),
        ({"scheduler": "http://a:1"}, "BATON_SCHEDULER must be HOST:PORT"),
        ({"idle_hold_s": 0}, "BATON_IDLE_HOLD_S must be at least"),
        ({"served_model_name": "a\nb"}, "BATON_SERVED_MODEL_NAME must be at most 256 printable"),
        ({"tls_cert": "a.pem"}, r"go together \(BATON_TLS_CERT, BATON_TLS_KEY\)"),
        ({"worker_key_file": "missing"}, "cannot read the file of BATON_WORKER_KEY"),
        ({"worker_key": "sk-1"}, "vLLM logs its --additional-config"),
    ],
)
def test_a_bad_setting_is_refused_by_its_name(section, message):
    with pytest.raises(SettingError, match=message):
        read_settings({}, {"baton": section})
