"""Tests the page, a run's status and the trace, on made-up logs."""

import json
import multiprocessing
import time

import pytest
from support import logs

from trainfeed import cli
from trainfeed.monitor.facts import own_process
from trainfeed.report import console_text, page, trace
from trainfeed.rows.totals import EpochSummary


@pytest.mark.parametrize("steps", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_run_has_a_small_page_that_hides_no_spike(tmp_path, steps):
    numbers, by_rank = range(1, steps + 1), {"rank_wait_s": [0.01] * 64, "rank_forward_s": [0.5] * 64}
    lines = {
        "steps": (logs.step(n, save_s=1.0, **(by_rank if n % 100 == 0 else {})) for n in numbers),
        "losses": ({"step": n, "loss": 40 if n == 777 else 1, "eval_loss": 2 if n % 3 else None} for n in numbers),
        "epochs": ({"step": n, **vars(EpochSummary(n, True, 8, 8, 0, 0, 0, 0, 0, 0))} for n in numbers[1::2]),
        "resources": ({"step": n, "time": logs.START + n, "memory_free_gib": 9, "cpu_idle": 5} for n in numbers[::5]),
        "videos": (logs.read(f"{n}.mp4") for n in numbers[::5]),
    }
    result = logs.write(tmp_path, lines)
    page.write(tmp_path, result)
    assert sum((tmp_path / name).stat().st_size for name in ("report.html", "summary.json")) < 300_000
    assert max(point["peak"] for point in result["series"]["loss"]) == 40
    saves = result["marks"]["saves"]
    assert saves["count"] == steps
    assert saves["steps"] == list(range(saves["every"], steps + 1, saves["every"]))
    assert f"Save (1 in {saves['every']:,} is marked)" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("losses", [[], [None], [0.0], [-3.0, -3.0], [1.5, None, 0.5]])
def test_any_losses_can_be_drawn(tmp_path, losses):
    html = page.render(logs.write(tmp_path, {"losses": [{"step": n, "loss": x} for n, x in enumerate(losses, 1)]}))
    assert ("<polygon" in html) == any(loss is not None for loss in losses)
    assert ("finite" in html) == (None in losses)


def test_the_time_left_follows_the_latest_start(tmp_path):
    before = [logs.step(n, 0, 9.0) for n in range(1, 21)]
    after = [logs.step(21, 50, 2.0, first=True), *(logs.step(n, 0, 3.0) for n in range(22, 41))]
    result = logs.write(tmp_path, {"steps": before + after}, "running", process=own_process())
    assert console_text.describe_status(result) == "running, at step 40 of 100, with about 3 min left"
    assert 'http-equiv="refresh"' in page.render(result)


def ended_process():
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()
    return {**own_process(), "pid": child.pid}


@pytest.mark.parametrize(
    ("writer", "silent_s", "state"),
    [
        (own_process, 9000, "running"),
        (ended_process, 1, "killed"),
        (lambda: {**own_process(), "seen": 0}, 1, "killed"),  # the id is another process's now
        (lambda: {**own_process(), "place": "another node"}, 1, "running"),
        (lambda: {**own_process(), "place": "another node"}, 9000, "killed"),
        (None, 9000, "killed"),  # release 0.1.0
        (None, None, "running, or killed"),
    ],
)
def test_a_killed_run_is_distinguished_from_a_running_one(tmp_path, writer, silent_s, state):
    samples = [] if silent_s is None else [{"step": 1, "time": time.time() - silent_s, "memory_free_gib": 0.3}]
    result = logs.write(tmp_path, {"resources": samples}, "running", **({"process": writer()} if writer else {}))
    assert (result["status"], result["standing"]["state"]) == ("running", state)
    assert ("with 0.3 GiB of memory free" in page.render(result)) == (state == "killed")


def slices(folder):
    return [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]


def test_slices_of_a_track_nest_or_follow_and_never_overlap(tmp_path):
    steps = [logs.step(n, 0.5, time=logs.START + 2.4 * n, rank_wait_s=[0.1, 0.5]) for n in range(1, 6)]
    name = 'a "quoted"\n\udcff.mp4'
    reads = [logs.read(name, step=1, time=logs.START + at, rank=1, pid=7) for at in (0.5, 0, 1.2, 0.7, 3, 2.1)]
    logs.write(tmp_path, {"steps": steps, "videos": [*reads, logs.read("of release 0.1.0.mp4", step=1)]})
    assert cli.main(["report", str(tmp_path), "--trace"]) == 0
    events = slices(tmp_path)
    names = [event["name"] for event in events]
    assert [names.count(each) for each in ("step 5", "waiting for other ranks' data", name, "decode")] == [2, 5, 6, 6]
    for one in events:
        for other in (event for event in events if event["tid"] == one["tid"]):
            end = one["ts"] + one["dur"]
            assert not one["ts"] < other["ts"] < end < other["ts"] + other["dur"]


def test_a_long_run_is_traced_in_parts(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trace, "MOST_SPANS", 10)
    logs.write(tmp_path, {"steps": map(logs.step, range(1, 51))})
    for flags, traced in ((["--trace"], range(41, 51)), (["--steps", "3-4"], [3, 4]), (["--steps", "60-70"], [3, 4])):
        assert cli.main(["report", str(tmp_path), *flags]) == 0
        assert [event["args"]["step"] for event in slices(tmp_path) if "args" in event] == list(traced)
    said = capsys.readouterr().out
    assert said.count("--steps FIRST-LAST traces other steps") == said.count("last step that was timed is 50") == 1
    with pytest.raises(SystemExit):
        cli.main(["report", str(tmp_path), "--steps", "9-2"])
    assert "such as 100-200" in capsys.readouterr().err
