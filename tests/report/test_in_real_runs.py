"""Tests what a real Trainer logs for the report and prints on the console, with causes planted in it."""

import json
import mmap
import os
import re
import signal
import time

import pytest
import torch
import transformers
from support import toy
from support.clips import encode
from support.data import video_rows

from trainfeed import cli
from trainfeed.report import page, summary
from trainfeed.runtime import machine

TIMED = {"timing": True}


def summary_of(run):
    return json.loads((run.output / "trainfeed" / "summary.json").read_text())


def causes(run):
    return [finding["cause"] for finding in summary_of(run)["findings"]]


def at_each_step(action):
    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            action(args, state.global_step)

    return lambda trainer: trainer.add_callback(Callback())


@pytest.mark.contract
def test_the_console_has_two_blocks_clear_of_the_bar_and_the_page_has_the_loss(tmp_path):
    arguments = {"num_train_epochs": 2, "logging_steps": 1, "save_strategy": "steps", "save_steps": 4}
    settings, rows = {**TIMED, "max_bad_rows": 1}, toy.Rows(5, {2: (1, 2)})

    def evaluate_too(trainer):
        trainer.eval_dataset, trainer.args.eval_strategy = toy.Rows(2), transformers.IntervalStrategy.EPOCH

    run = toy.train(tmp_path, rows, settings=settings, prepare=evaluate_too, disable_tqdm=False, **arguments)
    log = (tmp_path / "start0" / "log").read_bytes().decode()  # as text, each \r would count as a new line
    assert "10/10" in log and "Skipped: " in log
    assert not [line for line in log.split("\n") if "[trainfeed]" in line and not line.startswith("[trainfeed]")]
    start, end = re.findall(r"^\[trainfeed\] == .*\n(?:\[trainfeed\] .*\n)+?\[trainfeed\] =+$", log, re.MULTILINE)
    place = f"Report: {str(run.output / 'trainfeed' / 'report.html')!r}"
    assert [text for text in ("Video: pyav", "max_bad_rows=1", "10 steps in all", place) if text not in start] == []
    wanted = ("Finished, at step 10 of 10", "Verdict: ", "Rows in 2 epochs: 8 trained, 2 skipped, 0 dropped", place)
    assert [text for text in wanted if text not in end] == []

    result = summary_of(run)
    history = json.loads((run.output / "checkpoint-10" / "trainer_state.json").read_text())["log_history"]
    logged = [entry["loss"] for entry in history if "loss" in entry]
    assert [point["loss"] for point in result["series"]["loss"]] == pytest.approx(logged, abs=1e-5)
    assert [point["step"] for point in result["series"]["eval_loss"]] == [5, 10]
    assert [result["marks"][name]["steps"] for name in ("epoch_ends", "saves")] == [[5, 10], [4, 8, 10]]


@pytest.mark.contract
def test_the_page_is_kept_current_and_a_killed_run_is_called_killed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(page, "EVERY_S", 0)
    monkeypatch.setattr(page, "_TIMES_ITS_COST", 0)

    def die(args, step):
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(AssertionError, match="Training in transformers"):  # the log of a run that did not end well
        toy.train(tmp_path, toy.Rows(2000), settings=TIMED, prepare=at_each_step(die))
    html = tmp_path / "out" / "trainfeed" / "report.html"
    assert "running, at step 4 of 6,000, with about" in html.read_text()
    assert cli.main(["report", str(tmp_path / "out")]) == 0
    assert "killed, at step 4 of 6,000" in capsys.readouterr().out
    assert "The run was killed" in html.read_text()


class LongAndShort(toy.Rows):
    """Even rows have 9 tokens and odd ones 1. In order, rank 0 gets all the long ones."""

    def __getitem__(self, row):
        return {"input_ids": [row] * (1 if row % 2 else 9), "labels": [row]}


def time_goes_with_tokens(trainer):
    def sleep(model, args, kwargs):
        time.sleep(0.02 * kwargs["input_ids"].numel())

    trainer.model.register_forward_pre_hook(sleep, with_kwargs=True)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)


def test_uneven_ranks_are_found_and_traced(tmp_path):
    run = toy.train(tmp_path, LongAndShort(40), 2, 1, 2, settings=TIMED, prepare=time_goes_with_tokens, max_steps=10)
    assert causes(run)[0] == "uneven_steps" and "straggler" not in causes(run)
    assert {(line["uneven_ranks"], line["uneven_passes"]) for line in run.lines("steps")} == {(0.444444, 0.444444)}
    assert summary_of(run)["totals"]["rank_wait_share"] > 0.1
    cli.main(["report", str(run.output), "--trace"])
    events = json.loads((run.output / "trainfeed" / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == ["rank 0", "rank 1"]


class Busy(toy.Rows):
    def __getitem__(self, row):
        spin(0.05)
        return super().__getitem__(row)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@pytest.mark.slow
def test_six_workers_on_one_core_are_found(tmp_path):
    def crowd(trainer):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        trainer.model.register_forward_pre_hook(lambda *_: spin(0.05))

    run = toy.train(tmp_path, Busy(60), settings=TIMED, prepare=crowd, dataloader_num_workers=6, num_train_epochs=1)
    assert "crowded_cores" in causes(run)
    assert "A rank has 1 core for 6 loader workers" in run.log


@pytest.mark.slow
def test_a_leak_is_reported_before_it_kills(tmp_path, monkeypatch):
    """The limit is the process's own, so that other jobs on the machine do not show."""
    import psutil

    kept, limit = [], psutil.Process().memory_info().rss + 2**30
    monkeypatch.setattr(machine, "free_memory", lambda: limit - psutil.Process().memory_info().rss)
    monkeypatch.setattr(page, "EVERY_S", 5)
    monkeypatch.setattr(page, "_TIMES_ITS_COST", 0)

    def leak(args, step):
        kept.append(mmap.mmap(-1, 2**20))  # the heap may hold free memory of earlier tests
        kept[-1].write(b"x" * 2**20)
        time.sleep(0.25)

    run = toy.train(tmp_path, toy.Rows(10_000), settings=TIMED, prepare=at_each_step(leak), stop_at=400)
    assert run.log.count("Warning: Memory runs out in about") == 1


@pytest.mark.slow("swift")
def test_frames_and_tokens_are_those_of_the_batches_and_reads_are_traced(lab):
    clips = [encode(lab.folder / f"{frames}.mp4", indices=range(frames)) for frames in (40, 63, 100, 100)]
    run = lab.train(video_rows(*clips), True, 2, dataloader_num_workers=1)
    token = json.loads((lab.model("qwen3vl", lab.is_swift) / "config.json").read_text())["video_token_id"]
    tokens = [int((batch["input_ids"] == token).sum()) for batch in run.batches()]
    frames = [2 * int(batch["video_grid_thw"][0, 0]) for batch in run.batches()]
    assert len(set(frames)) > 1
    assert run.summary["per_video"] == {
        name: {"least": min(values), "mean": round(sum(values) / 4, 1), "most": max(values)}
        for name, values in (("frames", frames), ("tokens", tokens))
    }
    assert [line["loss"] for line in run.lines("losses")] == run.losses
    assert summary.load(run.output / "trainfeed")["standing"]["state"] == "finished"

    cli.main(["report", str(run.output), "--trace"])
    events = json.loads((run.output / "trainfeed" / "trace.json").read_text())["traceEvents"]
    reads = [event for event in events if event["name"].endswith(".mp4")]
    assert len(reads) == 4
    for read in reads:  # each ends before its own rank has done its step
        (step,) = (e for e in events if (e["name"], e["pid"]) == (f"step {read['args']['step']}", read["pid"]))
        assert read["ts"] + read["dur"] < step["ts"] + step["dur"]
    assert len({read["pid"] for read in reads}) == 2
