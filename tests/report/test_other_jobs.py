"""Tests that cores held by other jobs are distinguished from cores that the run itself fills."""

import contextlib
import os
import subprocess
import sys
import time

import pytest
from support import logs, toy
from support.logs import by_cause, read

from trainfeed import cli
from trainfeed.monitor import resources
from trainfeed.report import summary
from trainfeed.report.rules import evidence
from trainfeed.runtime import machine

BUSY = {"core_wait": 76, "cpu_other_jobs": 88, "worker_core_wait": 70}
FREE = {"core_wait": 1, "cpu_other_jobs": 2, "worker_core_wait": 1}


def judge(folder, reading, wait=1.0, compute=2.0, steps=20, **facts):
    folder.mkdir(exist_ok=True)
    lines = {
        "steps": [logs.step(number, wait, compute, build_s=4.0) for number in range(1, steps + 1)],
        "videos": [read(f"{number}.mp4") for number in range(60)],
        "resources": [{"step": 1, **reading}],
    }
    return logs.write(folder, lines, **{"loader": {"workers": 1}, "plan": {"accumulation": 1}, **facts})


def test_the_cause_is_named_and_no_saving_is_promised(tmp_path):
    assert "CACHE" in by_cause(judge(tmp_path / "free", FREE))["data_bound"]
    result = judge(tmp_path / "busy", BUSY, machine={"torch_threads": 128})
    assert list(by_cause(result)) == ["other_jobs"]
    assert result["verdict"]["text"] == "Other jobs use the cores: about 67% of the time."


def test_a_comparison_says_which_run_was_slowed(tmp_path, capsys):
    judge(tmp_path / "free", FREE)
    judge(tmp_path / "busy", BUSY, machine={"torch_threads": 128})
    assert cli.main(["report", str(tmp_path / "busy"), str(tmp_path / "free")]) == 0
    said = capsys.readouterr().out
    assert "the training loop waits for a core: 76% -> 1%\n  used by other jobs: 88% -> 2%" in said
    assert "slowed the first run" in said and "slowed the second run" not in said


def test_workers_without_a_core_count_while_the_loop_sleeps_and_the_rest_of_the_wait_is_still_shown(tmp_path):
    found = by_cause(judge(tmp_path, {**BUSY, "core_wait": 2}, wait=9, compute=1))
    assert list(found) == ["other_jobs", "data_bound"]
    assert "Free the cores first" in found["data_bound"] and "less time" not in found["data_bound"]


@pytest.mark.parametrize(
    ("reading", "steps"),
    [
        ({**FREE, "cpu_other_jobs": 80}, 20),  # the run gets all that it asks for
        ({**BUSY, "core_wait": 2}, 20),  # the workers are still in time
        ({**BUSY, "cpu_other_jobs": 3}, 20),  # the run fills the cores itself
        (BUSY, 4),  # a moment
    ],
)
def test_other_jobs_that_cost_little_are_no_finding(tmp_path, reading, steps):
    assert judge(tmp_path, reading, wait=0.01, steps=steps)["findings"] == []


@contextlib.contextmanager
def spinning(core, count):
    program = f"import os, time\nos.sched_setaffinity(0, [{core}])\nwhile os.getppid() == {os.getpid()}: pass"
    # A session each, because Linux may share a core out by session.
    jobs = [subprocess.Popen([sys.executable, "-S", "-c", program], start_new_session=True) for _ in range(count)]
    try:
        yield
    finally:
        for job in jobs:
            job.kill()
            job.wait()


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


class Slow(toy.Rows):
    def __getitem__(self, row):
        spin(0.05)
        return super().__getitem__(row)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_real_jobs_on_the_runs_core_are_found(tmp_path, monkeypatch, workers):
    monkeypatch.setattr(evidence, "_OTHER_JOBS_S", 1)  # so that a short run is enough
    monkeypatch.setattr(resources, "_TIMES_ITS_COST", 0)
    core = min(os.sched_getaffinity(0))
    toy.train(tmp_path / "warm", toy.Rows(1))  # the imports, before the core is taken
    with spinning(core, 3):
        arguments = {"num_train_epochs": 1, "dataloader_num_workers": workers, "settings": {"timing": True}}
        run = toy.train(tmp_path, Slow(20), prepare=lambda _: os.sched_setaffinity(0, [core]), **arguments)
    result = summary.load(run.output / "trainfeed")
    assert "other_jobs" in by_cause(result) and "Other jobs use the cores" in run.log
    assert result["resources"]["worker_core_wait" if workers else "core_wait"]["peak"] > 50
    assert "less time per step" not in run.log


@pytest.mark.skipif(machine.cores() != os.cpu_count(), reason="cpu_idle must be of the run's own cores")
def test_the_runs_own_ranks_and_workers_are_not_other_jobs(tmp_path, monkeypatch):
    """However busy the machine is, what the workers of both ranks use is neither idle nor another job's."""
    monkeypatch.setattr(resources, "_TIMES_ITS_COST", 0)
    arguments = {"num_train_epochs": 1, "dataloader_num_workers": 2, "settings": {"timing": True}}
    run = toy.train(tmp_path, Slow(120), 2, **arguments)
    used = 100 * sum(run.trained(1).values()) * 0.05 / machine.cores() / sum(s["wall_s"] for s in run.lines("steps"))
    own = [100 - s["cpu_other_jobs"] - s["cpu_idle"] for s in run.lines("resources") if "cpu_other_jobs" in s]
    assert max(own) > 0.7 * used


def test_a_containers_quota_that_is_spent_while_the_run_sleeps_went_to_other_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_TIMES_ITS_COST", 0)
    sampler = resources.OtherJobs(1, 1)
    for periods in (100, 110):
        (tmp_path / "cpu.stat").write_text(f"nr_periods {periods}\nnr_throttled {periods - 50}\n")
        time.sleep(0.5)
        reading = sampler.read()
    assert reading["cpu_other_jobs"] > 50
