"""Trials in the real frameworks."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from support import device, engines
from support.clips import encode
from support.data import text_rows, video_rows
from support.lab import free_port, once_per_framework
from support.tuning import Forks, stock_command, tune, values_in

from trainfeed.commands.tune import TRIAL_VARIABLE
from trainfeed.demo.inputs import repeat_video
from trainfeed.runtime import machine


def write_config(lab, rows, lf=(), swift=(), **common):
    """Write a config with gradient checkpointing on."""
    lf, swift = dict(lf, disable_gradient_checkpointing=None), dict(swift, gradient_checkpointing=True)
    config, _ = lab.switch_on(lab.config(rows, lf=lf, swift=swift, **common), True)
    return lab.folder / lab.write(config)


def train_afresh(lab, path, **options):
    """Train a config in an empty output_dir. The tuned configs have the same one as the user's."""
    shutil.rmtree(values_in(path)["output_dir"], ignore_errors=True)
    return lab.run(stock_command(lab, path), name=path.stem, **options)


def trials_in(out):
    return json.loads((out / "trials.json").read_text())["trials"]


def until(is_too_far, forks):
    def launch(trial, *rest):
        if is_too_far(trial):
            raise KeyboardInterrupt
        forks(trial, *rest)

    return launch


def rows_by_step(run):
    steps = run.rows_by_step().values()
    return [sorted(row for batches in step.values() for batch in batches for row in batch) for step in steps]


@once_per_framework
def two_trials(lab):
    """The first two trials of a config with dropout and saves, whose row 23 is the heaviest."""
    rows = text_rows(24)
    rows[22]["messages"][0]["content"] = "q" * 90
    lora = {"lora_dropout": 0.3, "gradient_accumulation_steps": 4, "save_strategy": "steps", "save_steps": 1}
    config = write_config(lab, rows, lf={"finetuning_type": "lora"}, swift={"tuner_type": "lora"}, **lora)
    before = config.read_bytes()

    def note_saves(note):
        import transformers

        transformers.Trainer.save_model = lambda *args, **kwargs: note("saved")

    lab.probe(note_saves)
    ending = tune(config, out := lab.folder / "out", until(lambda trial: trial.number > 2, forks := Forks(lab)))
    return SimpleNamespace(trials=trials_in(out), runs=forks.runs, lines=ending.lines, config=config, before=before)


@pytest.mark.every_stack
def test_trials_match_despite_dropout(two_trials):
    start, other = two_trials.trials
    assert (start["outcome"], other["outcome"]) == ("ran", "ran")
    assert other["choice"] in ({"batch": 4}, {"workers": 1}, {"workers": 0})  # a busy machine can starve the loader
    assert start["facts"]["has_dropout"]
    assert other["loss"] == pytest.approx(start["loss"], rel=1e-4)
    assert other["gradient_norm"] == pytest.approx(start["gradient_norm"], rel=1e-4)


@pytest.mark.every_stack
def test_trials_train_the_same_rows_and_measure_the_heaviest(two_trials):
    start, (one, two) = two_trials.trials[0], map(rows_by_step, two_trials.runs)
    assert one[:2] + one[3:] == two[:2] + two[3:]
    assert 22 in one[1]
    assert set(one[1]) <= {22, 4, 9, 14, 19}
    assert [step["role"] for step in start["steps"]] == ["check", "heaviest", "mixed", "timed", "timed", "timed"]
    assert 50e6 < start["memory"]["used"] < start["memory"]["limit"]
    assert any("heaviest sample is row 23 of" in line for line in two_trials.lines)


@pytest.mark.every_stack
def test_trials_save_nothing_and_leave_the_config_alone(two_trials):
    assert not any(run.notes for run in two_trials.runs)
    assert two_trials.config.read_bytes() == two_trials.before
    assert not os.path.exists(values_in(two_trials.config)["output_dir"])


@pytest.mark.slow
@pytest.mark.parametrize("is_on", [False, True])
def test_tune_says_what_group_by_video_would_save_or_tries_its_heaviest_group(lab, is_on):
    clips = [encode(lab.folder / f"{n}.mp4", indices=range(25 * length)) for n, length in enumerate([1, 1, 4, 1])]
    lab.environment.update({"TRAINFEED_GROUP_BY_VIDEO": "4"} if is_on else {})
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 3}
    config, forks = write_config(lab, video_rows(*clips * 4), **arguments), Forks(lab)
    ending = tune(config, out := lab.folder / "out", until(lambda trial: trial.number > 1, forks))
    assert ("fewer videos: 4.0 times with 4" in "\n".join(ending.lines)) != is_on
    assert "group_by_video" not in (out / "fast.yaml").read_text().lower()
    heaviest_step = forks.runs[0].rows_by_step()["step 2"]["rank 0"]
    assert list(map(len, heaviest_step)) == ([4] if is_on else [1] * 4)
    assert sorted(row for batch in heaviest_step for row in batch) == [2, 6, 10, 14]


@pytest.mark.slow
def test_on_two_ranks_the_fast_config_trains_the_same_rows_to_the_same_losses(lab):
    config = write_config(lab, text_rows(75), gradient_accumulation_steps=8, ddp_backend="gloo")
    out = lab.folder / "out"
    assert tune(config, out, Forks(lab, ranks=2)).status == 0
    assert values_in(out / "fast.yaml")["per_device_train_batch_size"] > 1
    assert {trial["outcome"] for trial in trials_in(out)} == {"ran"}
    mine, fast = (train_afresh(lab, path, ranks=2) for path in (config, out / "fast.yaml"))
    assert rows_by_step(fast) == rows_by_step(mine)
    assert fast.losses == pytest.approx(mine.losses, rel=1e-3)


@pytest.mark.slow
def test_what_changes_the_data_or_the_loss_is_measured_and_only_offered(lab, clip):
    config = write_config(lab, video_rows(*[clip] * 12), gradient_accumulation_steps=2, lf={"video_maxlen": 8})
    ending = tune(config, out := lab.folder / "out", Forks(lab))

    start, *trials = trials_in(out)
    offers = {trial["choice"]["offer"]: trial for trial in trials if "offer" in trial["choice"]}
    assert list(offers) == ["fast sampling", "half the frames", *["packing"] * (not lab.is_swift)]
    assert {trial["outcome"] for trial in trials} == {"ran"}
    assert (start["facts"]["can_sample_fast"], offers["fast sampling"]["facts"]["can_sample_fast"]) == (True, False)
    assert offers["half the frames"]["steps"][0]["tokens"] < 0.8 * start["steps"][0]["tokens"]
    assert "Not applied, since each changes the data or the result:" in ending.lines
    fast = values_in(out / "fast.yaml")
    changed = {name for name, value in fast.items() if value != values_in(config).get(name)}
    assert not changed & {"trainfeed", "model_kwargs", "video_maxlen", "packing"}
    if not lab.is_swift:  # its loss is a mean of batch means, and the answers differ in length
        assert fast["per_device_train_batch_size"] == 1
        assert any("batch" in trial["choice"] for trial in trials)


@pytest.mark.slow("swift")
def test_the_heaviest_batch_has_different_videos_since_rows_of_one_video_share_it(lab):
    videos = [encode(lab.folder / f"{seconds}.mp4", indices=range(25 * seconds)) for seconds in (4, 2, 1)]
    rows = video_rows(*[videos[0]] * 4, *[videos[1]] * 2, *[videos[2]] * 2)
    config = write_config(lab, rows, per_device_train_batch_size=2, gradient_accumulation_steps=1)
    tune(config, out := lab.folder / "out", until(lambda trial: trial.number > 1, Forks(lab)))
    (heaviest,) = [step for step in trials_in(out)[0]["steps"] if step["role"] == "heaviest"]
    alone = lab.train(rows, per_device_train_batch_size=1).batches()
    sizes = sorted({batch["attention_mask"].sum() for batch in alone})
    assert heaviest["tokens"] == sizes[-1] + sizes[-2] < 2 * sizes[-1]


def test_a_row_that_is_skipped_because_memory_ran_out_fails_the_trial(lab, clip):
    def starve_the_reader(note):
        import os

        from trainfeed.video.convert import Converter

        def convert(*_):
            raise MemoryError

        Converter.__call__, os.environ["TRAINFEED_VIDEO_TIMEOUT"] = convert, "0.5"

    lab.probe(starve_the_reader)
    config = write_config(lab, video_rows(clip) + text_rows(3), dataloader_num_workers=0)
    tune(config, out := lab.folder / "out", until(lambda trial: trial.number > 1, Forks(lab)))
    (start,) = trials_in(out)
    assert start["outcome"] == "out of memory"
    assert "had to skip a row" in start["detail"]
    assert not (out / "fast.yaml").exists()


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_under_a_cap_that_the_largest_batches_break_both_configs_finish_an_epoch(lab):
    def cap_memory(note):
        import os
        import resource

        if cap := int(os.environ.get("CAP", 0)):
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    def train(path, ok):
        return train_afresh(lab, path, env={"CAP": str(cap)}, ok=ok)

    short = encode(lab.folder / "short.mp4", indices=range(25))
    rows = video_rows(*[short] * 128)
    lab.environment["TRAINFEED_SHARE_PREFIX"] = "false"  # or the rows of the one short video would need little memory
    for row in rows:  # answers of one length, so that the batch size leaves LLaMA-Factory's mean alone
        row["messages"][1]["content"] = row["messages"][1]["content"].rjust(5, ".")
    rows[125]["videos"] = [str(repeat_video(short, lab.folder / "long.mp4", 60))]
    in_order = {
        "lf": {"disable_shuffling": True},
        "swift": {"train_dataloader_shuffle": False, "dataset_shuffle": False},
    }
    in_order["swift"]["model_kwargs"] = {"fps_max_frames": 128}
    config = write_config(lab, rows, gradient_accumulation_steps=16, **in_order)

    lab.probe(cap_memory)
    roomy_gib = machine.free_memory() / 2**30
    tune(config, lab.folder / "free", until(lambda trial: trial.number > 1, Forks(lab)), memory_gib=roomy_gib)
    needed = trials_in(lab.folder / "free")[0]["memory"]
    assert needed["name"] == "process memory"
    cap = round(1.22 * needed["used"])
    out = lab.folder / "out"
    tune(config, out, until(lambda trial: "offer" in trial.choice, Forks(lab)), memory_gib=cap / 2**30, margin=0.15)

    largest = {**values_in(config), "per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}
    broken = train(lab.folder / lab.write(largest), ok=False)
    assert "allocate memory" in broken.log
    assert len(broken.losses) == 7  # it is the long video, in the last step, that breaks it
    for name in ("fast.yaml", "safe.yaml"):
        assert train(out / name, ok=True).trained() == dict.fromkeys(range(128), 1)


@pytest.mark.slow
@pytest.mark.swift
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_megatrons_own_loop_takes_the_heavy_steps_and_the_same_rows_at_another_batch_size(lab):
    """Its model needs CUDA, so the step is simulated, and there is no loss or speed to compare."""
    rows = text_rows(48)
    rows[22]["messages"][0]["content"] = "q" * 90
    kept = ("model", "model_type", "template", "dataset", "output_dir", "use_hf")
    config = {name: value for name, value in lab.config(rows).items() if name in kept}
    config.update(skip_megatron_init=True, padding_free=False, dataloader_num_workers=0, num_train_epochs=1)
    config.update(micro_batch_size=1, global_batch_size=8, save_steps=1)
    forks = Forks(lab, ranks=2, is_megatron=True)
    tune(lab.folder / lab.write(config), out := lab.folder / "out", until(lambda trial: "offer" in trial.choice, forks))

    trials = trials_in(out)
    assert {trial["outcome"] for trial in trials} == {"ran"}
    assert {"none", "full"} & {trial["facts"]["options"]["recompute_granularity"] or "none" for trial in trials}
    larger = next(run for run, trial in zip(forks.runs, trials, strict=True) if trial["facts"]["batch"] == 4)
    one, two = rows_by_step(forks.runs[0]), rows_by_step(larger)
    assert one[:2] + one[3:] == two[:2] + two[3:]
    assert one[1].count(22) == 2  # on each rank
    assert not os.path.exists(config["output_dir"])


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_command_starts_real_ranks_and_resumes_after_it_is_killed_with_none_left(lab):
    config = write_config(lab, text_rows(32), gradient_accumulation_steps=2, ddp_backend="gloo")
    out = lab.folder / "my trials"
    ranks = {"NPROC_PER_NODE": "2", "FORCE_TORCHRUN": "1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def trial_processes():
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get(TRIAL_VARIABLE, "").startswith(str(out))]

    def run_until(trial, number):
        command = [sys.executable, "-m", "trainfeed", "tune", config, "--minutes", "9", "--out", out]
        environment = {**os.environ, **ranks, "ACCELERATE_TORCH_DEVICE": "cpu"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            while process.poll() is None and not (out / "trials" / str(trial) / "events.jsonl").exists():
                time.sleep(0.1)
            running = trial_processes()
            process.send_signal(number)
            log = process.communicate()[0].decode()
        assert len(running) >= 4, log  # the launcher, torchrun and two ranks
        return process.returncode, log

    run_until(2, signal.SIGKILL)
    psutil.wait_procs(trial_processes(), 60)
    assert not trial_processes()
    status, log = run_until(3, signal.SIGTERM)
    assert not trial_processes()
    assert status == 130
    assert "Resuming after 1 trial" in log
    assert [(trial["outcome"], trial["facts"]["ranks"]) for trial in trials_in(out)] == [("ran", 2)] * 2
    assert values_in(out / "fast.yaml")["output_dir"] == values_in(config)["output_dir"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["deepspeed", "GradScaler"])
def test_in_fp16_the_heaviest_batch_comes_after_a_real_step(lab, engine):
    def note_the_optimizers_state(note):
        import os

        import transformers
        from torch.optim.optimizer import register_optimizer_step_post_hook

        if "DS_ACCELERATOR" in os.environ:  # it allows fp16 only on CPUs that are fast at it
            from deepspeed.accelerator import get_accelerator

            get_accelerator().is_fp16_supported = lambda: True
        step, updates = transformers.Trainer.training_step, []
        register_optimizer_step_post_hook(lambda *_: updates.append(1))

        def training_step(trainer, *args, **kwargs):
            note([trainer.state.global_step + 1, len(updates)])
            return step(trainer, *args, **kwargs)

        transformers.Trainer.training_step = training_step

    if engine == "deepspeed":
        engines.use_side_packages(lab, "deepspeed")
        arguments = {**engines.zero(lab, 2, fp16={"enabled": "auto", "initial_scale_power": 24}), "ddp_backend": "gloo"}
    else:
        device.use_device(lab)
        arguments = {}
    lab.probe(note_the_optimizers_state)
    lora = {"lf": {"finetuning_type": "lora"}, "swift": {"tuner_type": "lora"}}
    config = write_config(lab, text_rows(16), **{**arguments, **lora, "fp16": True})
    forks = Forks(lab, ranks=2 if engine == "deepspeed" else 1)
    tune(config, out := lab.folder / "out", until(lambda trial: trial.number > 1, forks))

    (start,) = trials_in(out)
    (heaviest,) = (step["number"] for step in start["steps"] if step["role"] == "heaviest")
    assert min(updates for step, updates in forks.runs[0].notes if step == heaviest) > 0
