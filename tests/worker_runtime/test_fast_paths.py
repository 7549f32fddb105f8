import pytest

from baton.config.settings import SettingError
from worker_runtime.fast_paths import listed, parse_fast_paths
from worker_runtime.settings import WorkerSettings


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("none", "none"),
        ("cuda-ipc, triton", "triton,cuda-ipc"),
        ("graphs", "triton,graphs"),
        ("auto,-triton", "green-contexts,cuda-ipc,packed-weights"),
        ("-triton,-cuda-ipc", "green-contexts,packed-weights"),
        ("-triton,cublas-sm-target", "green-contexts,cublas-sm-target,cuda-ipc,packed-weights"),
    ],
)
def test_a_path_comes_and_goes_with_the_one_that_it_needs(text, chosen):
    assert listed(parse_fast_paths(text)) == chosen


@pytest.mark.parametrize("text", ["", "grafs", "auto,-grafs", "auto,", "none,graphs", "-auto"])
def test_a_bad_list_is_refused_with_the_settings(text):
    with pytest.raises(SettingError, match="--fast-paths"):
        WorkerSettings(fast_paths=text)
