"""Time on a GPU is scarce, so a fault in one job must cost no other, and show its cause."""

import io
import sys
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu import main, processes
from benchmarks.gpu.job import Failures
from tests.support.cluster import wait_until


@pytest.fixture
def hanging(monkeypatch):
    """Every job takes all its time. This gets each one's limit."""
    limits_s = {}

    def run_job(job, limit_s):
        assert job.name not in limits_s
        limits_s[job.name] = limit_s
        return False

    monkeypatch.setattr(main, "time", SimpleNamespace(monotonic=lambda: sum(limits_s.values())))
    monkeypatch.setattr(main, "run_job", run_job)
    return limits_s


def test_a_job_that_hangs_leaves_time_for_the_others(hanging, job):
    assert main.run_parts(["doctor", "mixed"], job, 560) == dict.fromkeys(hanging, False)
    assert hanging == {"doctor": 420, "mixed": 105, "generate": 35}


@pytest.mark.parametrize("part", main.PARTS)
def test_no_part_takes_eight_minutes(hanging, job, part):
    main.run_parts([part], job, 3600)
    assert list(hanging) == list(main.PARTS[part])
    assert sum(hanging.values()) + 3 * processes._LAST_WORDS_S < 480


def test_a_baseline_that_several_parts_have_runs_once(hanging, job):
    main.run_parts(["mixed", "split", "split-variants"], job, 3600)
    assert list(hanging) == ["mixed", "generate", "split", "split-sm-target", "split-connections"]


def test_a_failed_job_is_named_in_the_report_with_its_cause_in_the_log(job, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(main.ROOT))
    assert not main.run_job(job._replace(name="unheard-of"), 60)
    assert "| unheard-of | failed with status 1 |" in (tmp_path / "report.md").read_text()
    assert "KeyError: 'unheard-of'" in (tmp_path / "log.txt").read_text()


def test_a_figure_that_fails_costs_only_itself(capsys):
    measured = []
    with pytest.raises(RuntimeError, match=r"not measured: 0$"), Failures() as failures:
        for divisor in (0, 1):
            with failures.measuring(str(divisor)):
                measured.append(1 / divisor)
    assert measured == [1]
    assert "ZeroDivisionError" in capsys.readouterr().err


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


STUCK = """
import signal, subprocess, sys
signal.signal(signal.SIGINT, signal.{})
print(subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"]).pid)
def stuck(): signal.pause()
stuck()
"""


@pytest.mark.slow
@pytest.mark.parametrize("on_interrupt", ["default_int_handler", "SIG_IGN"])
def test_a_job_that_overruns_shows_where_it_was_and_leaves_no_process(monkeypatch, on_interrupt):
    monkeypatch.setattr(processes, "_LAST_WORDS_S", 2)
    log = io.StringIO()
    assert processes.run_python(["-c", STUCK.format(on_interrupt)], 3, log) is None
    pid, _, last_words = log.getvalue().partition("\n")
    assert "in stuck" in last_words
    wait_until(lambda: has_ended(int(pid)), "its child to end", timeout_s=10)


@pytest.mark.slow
def test_ending_the_command_ends_its_job(tmp_path):
    flags = ["--tiny", "--only=cpu", f"--out={tmp_path}"]
    with psutil.Popen([sys.executable, main.ROOT / "benchmarks/gpu.py", *flags]) as command:
        # The job's output is copied on a thread, which starts once the job has.
        wait_until(lambda: command.num_threads() > 1)
        (child,) = command.children()
        command.terminate()
    wait_until(lambda: has_ended(child.pid), "the job to end", timeout_s=10)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--limit-s=nan"], "--limit-s must be a number of seconds above 0"),
        (["--out={}/file/results"], "cannot write to --out"),
        (["--wheels={}"], "has no wheels; `make gpu-wheels` gathers them"),
    ],
)
def test_a_mistake_is_named_before_any_job_starts(tmp_path, monkeypatch, capsys, flags, cause):
    (tmp_path / "file").touch()
    flags = [flag.format(tmp_path) for flag in ("--out={}", *flags)]
    monkeypatch.setattr(sys, "argv", ["gpu.py", *flags])
    with pytest.raises(SystemExit) as end:
        main.main()
    assert cause in f"{end.value.code}{capsys.readouterr().err}"
