"""Tests the detection of memory leaks, on made-up readings with seeded noise."""

import random

import pytest
from support import logs

from trainfeed.report.page import Reporter
from trainfeed.report.tallies import MemoryTrend
from trainfeed.runtime import json_files

HOUR = 3600


def readings(free_gib, seconds, seed=0, start=0):
    noise = random.Random(seed)
    return [
        {"step": 1 + at // 2, "time": logs.START + at, "memory_free_gib": round(free_gib(at) + noise.gauss(0, 0.05), 2)}
        for at in range(start, start + seconds, 5)
    ]


def judge(folder, lines, total_steps=50_000, status="running", **facts):
    steps = [logs.step(number) for number in range(1, 11)]
    return logs.write(folder, {"steps": steps, "resources": lines}, status, plan={"total_steps": total_steps}, **facts)


@pytest.mark.parametrize(
    ("free_gib", "seconds", "left_s"),
    [
        (lambda at: 100 - at / 20, 200, 1800),
        (lambda at: 100 - 5 * at / HOUR, 4 * HOUR, 16 * HOUR),
        (lambda at: 100 - max(at - 6 * HOUR, 0) / 20, 6 * HOUR + 400, 1600),
        (lambda at: 100 - 5 * at / HOUR - at % 300 / 100, 4 * HOUR, 15.4 * HOUR),
    ],
    ids=["fast", "slow", "late", "under a sawtooth"],
)
def test_a_leak_is_the_verdict_with_the_time_left(tmp_path, free_gib, seconds, left_s):
    lines, trend = readings(free_gib, seconds), MemoryTrend()
    for line in lines:
        trend.add(line["step"], line["time"], line["memory_free_gib"])
    assert trend.fall().left_s == pytest.approx(left_s, rel=0.1)
    result = judge(tmp_path, lines)
    assert list(logs.by_cause(result)) == [result["verdict"]["cause"]] == ["memory_growth"]
    assert result["verdict"]["text"].startswith("Memory runs out in about ")
    assert result["least_free"]["memory"] == min(line["memory_free_gib"] for line in lines)


@pytest.mark.parametrize(
    ("free_gib", "from_s"),
    [
        (lambda at: 50, 0),
        (lambda at: 50 - min(at, 40), 0),
        (lambda at: 50 - 20 * (at > 700), 0),
        (lambda at: 50 - 30 * (at % 600 > 570), 0),
        (lambda at: 50 - at % 900 / 100, 1000),
    ],
    ids=["level", "warming up", "another job", "saves", "given back each epoch"],
)
@pytest.mark.parametrize("seed", range(3))
def test_healthy_memory_is_at_no_time_taken_for_a_leak(free_gib, from_s, seed):
    trend = MemoryTrend()
    for line in readings(free_gib, HOUR, seed):
        trend.add(line["step"], line["time"], line["memory_free_gib"])
        assert line["time"] - logs.START < from_s or trend.fall() is None, line


@pytest.mark.parametrize("run", [{"total_steps": 100}, {"status": "finished"}])
def test_a_leak_that_the_run_outlasts_is_no_finding(tmp_path, run):
    assert judge(tmp_path, readings(lambda at: 100 - at / 20, 200), **run)["findings"] == []


@pytest.mark.parametrize("is_set", [False, True])
def test_persistent_workers_are_named_only_if_they_are_on(tmp_path, is_set):
    result = judge(tmp_path, readings(lambda at: 100 - at / 20, 200), options={"dataloader_persistent_workers": is_set})
    assert ("persistent_workers" in logs.by_cause(result)["memory_growth"]) == is_set


def test_a_resume_starts_the_trend_afresh(tmp_path):
    again = readings(lambda at: 100 - (at - 1000) / 20, 200, start=1000)
    again[0]["first"] = True
    result = judge(tmp_path, [*readings(lambda at: 100 - at / 10, 1000), *again])
    assert result["verdict"]["text"] == "Memory runs out in about 30 min, before the run ends."


def test_the_console_is_warned_once(tmp_path, capsys):
    judge(tmp_path, readings(lambda at: 100 - at / 20, 200))
    reporter = Reporter(tmp_path, True)
    for _ in range(3):
        reporter.write(json_files.read(tmp_path / "run.json"))
    assert capsys.readouterr().err.count("Warning: Memory runs out in about 30 min") == 1
