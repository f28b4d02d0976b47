"""Tests timing in real runs. Delays are sleeps, which only ever run long, so lower bounds hold on a busy machine."""

import json
import re
import shutil
import statistics
from types import SimpleNamespace

import pytest
from support.clips import encode
from support.data import text_rows, video_rows
from support.lab import once_per_framework

from trainfeed.demo.inputs import make_video, repeat_video

NO_WORKERS = {"dataloader_num_workers": 0}


def usual(run, name):
    return statistics.median(step[name] for step in run.lines("steps"))


def assert_no_time_is_counted_twice(run):
    """Other time is the remainder, so a delay that both the wait and the compute counted would make it negative."""
    steps = run.lines("steps")
    assert min(step["other_s"] for step in steps) > -1e-5
    parts = [step["data_wait_s"] + step["compute_s"] + step["other_s"] for step in steps]
    assert sum(parts[1:]) == pytest.approx(steps[-1]["time"] - steps[0]["time"], rel=0.05)


def causes(run):
    return [finding["cause"] for finding in run.summary["findings"]]


@once_per_framework
def slow_data(lab):
    """A run whose dataset is slow, and the same run with the loader settings that its report advises."""
    common = {"plant": {"data_s": 0.1, "model_s": 0.08}, "gradient_accumulation_steps": 2}
    run = lab.train(text_rows(24), report_to="tensorboard", save_strategy="epoch", **common, **NO_WORKERS)
    advised = lab.train(text_rows(24), dataloader_num_workers=1, dataloader_prefetch_factor=2, **common)
    return SimpleNamespace(run=run, advised=advised)


@pytest.mark.slow("swift")
def test_a_slow_dataset_counts_as_data_wait(slow_data):
    run = slow_data.run
    assert usual(run, "data_wait_s") >= 0.2
    assert usual(run, "compute_s") >= 0.16
    assert_no_time_is_counted_twice(run)
    assert [step["samples"] for step in run.lines("steps")] == [2] * 12


@pytest.mark.slow("swift")
def test_the_times_reach_the_trainer_s_history_console_and_logger(slow_data):
    run, steps = slow_data.run, slow_data.run.lines("steps")
    history = json.loads((run.output / "checkpoint-12" / "trainer_state.json").read_text())["log_history"]
    assert [entry["data_wait_s"] for entry in history] == pytest.approx(
        [step["data_wait_s"] for step in steps], abs=1e-3
    )
    assert "'data_wait_s'" in run.log
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (events,) = run.output.rglob("events.out.*")
    assert len(EventAccumulator(str(events)).Reload().Scalars("train/compute_s")) == 12


@pytest.mark.slow("swift")
def test_the_advice_for_a_slow_dataset_helps(lab, slow_data):
    run, advised = slow_data.run, slow_data.advised
    assert causes(run) == ["data_bound"]
    assert "Set dataloader_num_workers: 1 and dataloader_prefetch_factor: 2" in run.summary["findings"][0]["advice"][0]
    assert usual(advised, "data_wait_s") < usual(run, "data_wait_s") / 2
    assert advised.losses == run.losses

    compared = lab.run(["trainfeed", "report", run.output, advised.output]).log
    assert "dataloader_num_workers: 0 -> 1" in compared
    assert "Training waits for data" in compared


def test_a_slow_model_is_compute_and_nothing_else_is_blamed(lab):
    early = {"trainfeed.trainer.lifecycle.EARLY_S": 0}
    run = lab.train(text_rows(12), plant={"model_s": 0.15, "constants": early})
    assert usual(run, "compute_s") > usual(run, "forward_s") >= 0.15
    assert_no_time_is_counted_twice(run)
    assert (run.summary["verdict"]["cause"], causes(run)) == ("compute", [])
    assert "After 10 steps: The model is the bottleneck" in run.log
    idle = [sample["cpu_idle"] for sample in run.lines("resources")]
    assert run.summary["resources"]["cpu_idle"] == pytest.approx(
        {"mean": statistics.fmean(idle), "peak": max(idle)}, abs=0.01
    )
    assert {"model_load", "dataset_map", "first_batch", "training"} <= run.summary["phases"].keys()


@pytest.mark.slow("swift")
@pytest.mark.parametrize("delay", ["data_s", "model_s"])
def test_a_slow_rank_is_named(lab, delay):
    run = lab.train(text_rows(16), True, 2, plant={delay: 0.25, "only_rank": "1"}, **NO_WORKERS)
    assert run.summary["findings"][0]["title"] == "Rank 1 delays the others"
    if delay == "data_s":
        assert usual(run, "slowest_rank") == 1
        assert usual(run, "data_wait_s") > 0.2
        assert usual(run, "data_wait_s") > usual(run, "data_wait_mean_s") > 0.1
        assert_no_time_is_counted_twice(run)  # rank 0 waits for rank 1, and that is not compute


@pytest.mark.slow("swift")
def test_frequent_saves_are_the_cause(lab):
    run = lab.train(text_rows(8), plant={"save_s": 0.3}, save_strategy="steps", save_steps=1)
    assert run.summary["verdict"]["cause"] == "saves"
    assert usual(run, "other_s") > usual(run, "save_s") >= 0.3


@pytest.mark.slow
def test_one_long_video_is_the_cause(lab):
    scene = make_video(lab.folder / "scene.mp4", 5, (720, 1280), preset="ultrafast")
    long, short = repeat_video(scene, lab.folder / "long.mp4", 20), encode(lab.folder / "short.mp4", indices=range(25))
    arguments = {
        "env": {"FPS_MAX_FRAMES": "16", "VIDEO_MAX_TOKEN_NUM": "8"},
        "lf": {"video_maxlen": 16, "video_max_pixels": 8192},
        # This run is long enough for the rest of the test suite to be a true cause as well.
        "plant": {"constants": {"trainfeed.report.rules.evidence._OTHER_JOBS_S": 1000}},
    }
    copies = [shutil.copy(short, lab.folder / f"short{number}.mp4") for number in range(9)]  # or reads are shared
    run = lab.train(video_rows(long, *copies), num_train_epochs=3, **arguments, **NO_WORKERS)
    assert run.summary["verdict"]["cause"] == "slow_files"
    assert run.summary["slowest_videos"][0]["video"] == str(long)
    assert 0 < run.summary["totals"]["vision_share"] < 1


@pytest.mark.slow("swift")
def test_a_stall_says_which_row_each_worker_holds(lab, clip):
    constants = {f"trainfeed.monitor.stalls.{name}": 0.1 for name in ("LEAST_S", "POLL_S")}
    constants["trainfeed.monitor.stalls.TIMES_USUAL"] = 1
    plant = {"stall_at": 4, "stall_s": 4, "constants": constants}
    run = lab.train(
        video_rows(*[clip] * 4), {"tune_loader": False}, plant=plant, dataloader_num_workers=1, lf={"video_maxlen": 8}
    )
    assert "Rank 0 is waiting for its own data" in run.log
    assert "rows.jsonl' (videos), for" in run.log


def hang_in_the_second_batch(note):
    """Rank 1 stays in a forward pass until its watchdog has reported 10 times. Rank 0 hangs in its backward pass."""
    import functools
    import os
    import time

    import transformers

    from trainfeed.monitor import stalls

    forward, report, calls, reported = transformers.Qwen2ForCausalLM.forward, stalls.Watchdog._report, [], []

    def reporting(watchdog, stalled):
        watchdog._timeout_s = 0
        if len(calls) == 2:
            report(watchdog, stalled)
            reported.append(None)

    def hanging(*args, **kwargs):
        calls.append(None)
        while os.environ["RANK"] == "1" and len(calls) == 2 and len(reported) < 10:
            time.sleep(0.05)
        return forward(*args, **kwargs)

    transformers.Qwen2ForCausalLM.forward = functools.wraps(forward)(hanging)
    stalls.Watchdog._report, stalls.FIRST_STEP_S, stalls.POLL_S = reporting, 0, 0.1


def test_ranks_that_hang_in_different_places_each_report_their_position_and_rows(lab):
    lab.probe(hang_in_the_second_batch)
    run = lab.train(text_rows(4), True, 2, gradient_accumulation_steps=2, **NO_WORKERS)
    for rank, place in enumerate(["backward", "forward"]):
        reported = re.search(rf"Rank {rank} is computing step 1, batch 2 of 2, in the {place} pass: (.*)", run.log)
        assert reported, run.log[-3000:]
        (batches,) = (step[f"rank {rank}"] for step in run.rows_by_step().values())
        assert reported[1].startswith(f"row {batches[1][0] + 1} of ")
        assert reported[1].endswith("rows.jsonl' (text).")


@pytest.mark.slow("swift")
def test_a_killed_run_still_has_a_report_and_resumes_its_log(lab):
    arguments = {"save_strategy": "steps", "save_steps": 3}
    killed = lab.train(text_rows(8), plant={"kill_at": 6}, ok=False, **arguments)
    with open(killed.output / "trainfeed" / "steps.jsonl", "a") as log:
        log.write('{"format_version": 1, "step": 6, "da')
    assert ": killed, at step 5 of 8" in lab.run(["trainfeed", "report", killed.output]).log
    checkpoint = str(killed.output / "checkpoint-3")
    rest = lab.train(text_rows(8), resume_from_checkpoint=checkpoint, output_dir=str(killed.output), **arguments)
    assert [step["step"] for step in rest.lines("steps")] == list(range(1, 9))


@pytest.mark.slow("swift")
def test_a_log_that_cannot_be_written_does_not_end_the_run(lab):
    (lab.folder / "out").mkdir()
    (lab.folder / "out" / "trainfeed").write_text("in the way")
    run = lab.train(text_rows(3), output_dir=str(lab.folder / "out"), lf={"overwrite_output_dir": True})
    assert len(run.losses) == 3
    assert "Monitoring failed" in run.log
