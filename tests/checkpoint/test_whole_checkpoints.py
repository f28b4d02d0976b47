"""Checkpoints and signals under `attach`, in this process."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time

import multiprocess
import pytest
import torch
import transformers

import trainfeed
from trainfeed.checkpoint.atomic import MARK
from trainfeed.errors import CheckpointError, SettingsError, Stopped
from trainfeed.runtime.session import Session
from trainfeed.settings import Settings

pytestmark = pytest.mark.contract


class Killed(Exception):
    pass


@pytest.fixture
def trainer(model, tmp_path):
    def make(settings=(), **arguments):
        rows = [{"input_ids": torch.full((6,), number), "labels": torch.full((6,), number)} for number in range(4)]
        common = {"use_cpu": True, "report_to": "none", "num_train_epochs": 1, "save_steps": 2, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=1, **{**common, **arguments})
        network = transformers.AutoModelForCausalLM.from_pretrained(model("text"))
        made = transformers.Trainer(network, arguments, train_dataset=rows)
        if settings is not None:
            trainfeed.attach(made, **dict(settings))
        return made

    return make


def die_in_a_save(trainer, step, resume=None):
    def save(_):
        if trainer.state.global_step == step:
            raise Killed

    trainer._save_rng_state = save
    with pytest.raises(Killed):
        trainer.train(resume)


def at_each_step(trainer, act):
    class Act(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            act(state.global_step + 1)

    trainer.add_callback(Act())
    return trainer


def names(folder):
    return sorted(path.name for path in folder.glob("*checkpoint-*"))


def test_a_checkpoint_that_is_being_overwritten_stays_complete(trainer, tmp_path, capsys):
    trainer().train()
    die_in_a_save(trainer(), 4, resume=str(tmp_path / "checkpoint-2"))
    with pytest.raises(CheckpointError, match=r"The last complete one is .*replaced-checkpoint-4"):
        trainer().train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    trainer(num_train_epochs=2, save_steps=2).train(resume_from_checkpoint=True)
    assert "Resuming after step 4." in capsys.readouterr().err
    assert names(tmp_path) == [f"checkpoint-{step}" for step in (2, 4, 6, 8)]
    assert not list(tmp_path.glob(f"*/{MARK}"))


def test_a_stock_checkpoint_that_was_cut_short_is_neither_resumed_nor_kept_instead(trainer, tmp_path, capsys):
    trainer(settings=None).train()
    (tmp_path / "checkpoint-4" / "trainer_state.json").write_text('{"global_st')
    shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "checkpoint-90")
    trainer(save_total_limit=1).train(True)
    assert "Resuming after step 2." in capsys.readouterr().err
    assert names(tmp_path) == ["checkpoint-4", "checkpoint-90"], "only folders with our mark are ours to remove"
    assert (tmp_path / "checkpoint-4" / "trainfeed_plan.json").exists()


def test_a_killed_first_save_starts_from_the_beginning(trainer, capsys):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trainer().train(True)
    die_in_a_save(trainer(), 2)
    assert trainer().train(True).global_step == 4
    assert "starts from the beginning" in capsys.readouterr().err


def test_a_signal_at_an_epochs_last_step_keeps_its_logs_and_the_handlers_are_restored(trainer, tmp_path, capsys):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    signalled = trainer({"save_on_signal": True}, save_strategy="no", num_train_epochs=2)
    with pytest.raises(Stopped) as stopped:
        at_each_step(signalled, lambda step: step == 4 and os.kill(os.getpid(), signal.SIGUSR1)).train()
    assert stopped.value.code == 138 and names(tmp_path) == ["checkpoint-4"]
    assert "Epoch 1: 4 rows trained" in capsys.readouterr().err
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == before


def test_a_map_worker_that_starts_in_the_loop_still_dies_of_sigterm(trainer):
    codes = []

    def start_and_end_one(_):
        worker = multiprocess.get_context("fork").Process(target=time.sleep, args=(30,), daemon=True)
        worker.start()
        worker.terminate()
        worker.join()
        codes.append(worker.exitcode)

    at_each_step(trainer({"save_on_signal": True}, max_steps=1, save_strategy="no"), start_and_end_one).train()
    assert codes == [-signal.SIGTERM]


def echo(pipe):
    while True:
        pipe.send(pipe.recv())


def test_a_worker_outlives_a_schedulers_signals_but_not_its_parents():
    ours, theirs = multiprocessing.Pipe()
    with Session(Settings(save_on_signal=True)):
        worker = multiprocessing.get_context("fork").Process(target=echo, args=(theirs,), daemon=True)
        worker.start()
    theirs.close()
    program = f"import os, signal as s; os.kill({worker.pid}, s.SIGTERM); os.kill({worker.pid}, s.SIGUSR1)"
    ours.send("started")
    assert ours.recv() == "started"
    subprocess.run([sys.executable, "-S", "-c", program], check=True)
    ours.send("alive")
    assert ours.recv() == "alive"
    while worker.exitcode is None:  # a signal merges with one of its kind that is still pending
        worker.terminate()
        worker.join(1)
    assert worker.exitcode == 0


def test_a_checkpoint_that_could_not_continue_the_run_is_refused(trainer):
    with pytest.raises(SettingsError, match="save_only_model"):
        trainer({"save_on_signal": True}, save_only_model=True)
