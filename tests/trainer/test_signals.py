import json
import random

import pytest
from support import kills
from support.data import text_rows
from support.lab import IS_SWIFT_3, TESTS

pytestmark = pytest.mark.every_stack
ON = {"save_on_signal": True}
# On two ranks, an epoch is 7 steps, and its last has a filler.
ROWS, STEPS = text_rows(13), 21
ARGUMENTS = {**kills.ARGUMENTS, "num_train_epochs": 3, "dataloader_num_workers": 1}
IN_A_SAVE = ["weights saved", "optimizer saved", "all but the plan saved", "whole", "removal"]


def status(run):
    return json.loads((run.output / "trainfeed" / "run.json").read_text())["status"]


def assert_stopped(run, name, code):
    assert run.code == code and status(run) == "stopped"
    assert f"Stopped by {name} after step {run.checkpoints[-1]} " in run.log
    assert "Traceback" not in run.log and "Training completed" not in run.log
    assert not (run.output / "model.safetensors").exists()


def seeded_moments(seed, count):
    """Choose a moment to stop in each stretch between two saves, half of them for each signal."""
    chance = random.Random(seed)
    signals = chance.sample(["SIGTERM", "SIGKILL"] * (count // 2), count)
    for save, signal in zip(sorted(chance.sample(range(2, STEPS, 2), count)), signals, strict=True):
        phase = chance.choice(["fetch", "step", *IN_A_SAVE[: 4 if save == 2 else 5]])
        target = "all" if signal == "SIGKILL" else chance.choice(["all", "all", "rank"])
        if phase in IN_A_SAVE:  # rank 0 alone removes
            yield phase, save, signal, chance.randrange(2) if phase in IN_A_SAVE[:3] else 0, target
        else:
            yield phase, save - chance.randrange(2), signal, chance.randrange(2), target


def survive(lab, moments, **changes):
    arguments = {**ARGUMENTS, **changes}
    unbroken = lab.train(ROWS, True, 2, **arguments)
    arguments.update(kills.requeued(lab.folder / "out"))
    lab.probe(kills.strike)
    for moment in moments:
        phase, step, signal, *_ = moment
        run = lab.train(ROWS, ON, 2, env=kills.at(*moment), ok=False, **arguments)
        assert run.notes == [phase], moment
        if signal == "SIGKILL":
            assert run.code == -9
        else:
            assert_stopped(run, signal, {"SIGTERM": 143, "SIGUSR1": 138}[signal])
            assert run.checkpoints == [step], moment
    last = lab.train(ROWS, ON, 2, **arguments)
    assert "Resuming after step" in last.log and status(last) == "finished"
    assert last.checkpoints == unbroken.checkpoints and kills.same_weights(last, unbroken)
    assert [line["step"] for line in last.lines("steps")] == [line["step"] for line in unbroken.lines("steps")]
    return last


@pytest.mark.slow("llamafactory")
def test_a_run_that_is_stopped_and_killed_ends_as_an_unbroken_one(lab):
    moments = [("step", 3, "SIGTERM", 1, "all"), ("optimizer saved", 6, "SIGKILL", 1, "all")]
    last = survive(lab, moments, num_train_epochs=None, max_steps=9)
    assert "checkpoint-6' is half-written" in last.log and "Resuming after step 4." in last.log

    plan = last.output / "checkpoint-9" / "trainfeed_plan.json"
    plan.write_text(plan.read_text()[:40])
    damaged = lab.train(ROWS, True, 2, ok=False, resume_from_checkpoint=str(plan.parent), **ARGUMENTS)
    assert damaged.log.count(f"TrainfeedError: '{plan}' is damaged") == 2


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_ten_kills_at_seeded_moments(lab):
    survive(lab, seeded_moments(seed=len(lab.framework), count=10))


@pytest.mark.slow
def test_sigusr1_to_one_rank_at_an_epochs_end_and_sigterm_in_the_last_step(lab):
    survive(
        lab, [("fetch", 7, "SIGUSR1", 1, "rank"), ("step", 9, "SIGTERM", 0, "all")], num_train_epochs=None, max_steps=9
    )


@pytest.mark.slow
def test_a_signal_during_evaluation_saves_that_step_whatever_the_strategy(lab):
    lab.probe(kills.strike)
    split = {"lf": {"val_size": 2}, "swift": {"split_dataset_ratio": 0.2, "create_checkpoint_symlink": True}}
    moment = kills.at("evaluation", 3, "SIGTERM")
    run = lab.train(ROWS, ON, env=moment, ok=False, eval_strategy="steps", eval_steps=3, **split)
    assert_stopped(run, "SIGTERM", 143)
    assert run.checkpoints == [3] and len(run.logged("eval_loss")) == 1
    assert not (run.output / "last").is_symlink(), "the run that finishes could not make it again"


@pytest.mark.slow
def test_the_real_launcher_with_its_whole_group_signalled(lab):
    config, settings = lab.switch_on(lab.config(ROWS, ddp_backend="gloo", **{**ARGUMENTS, "max_steps": 10_000}), ON)
    command = ["swift", "sft"] if lab.is_swift else ["llamafactory-cli", "train"]
    wrapper = ["bash", TESTS.parent / "examples" / "slurm" / "wait_for_ranks.sh"]
    first_save = f"{config['output_dir']}/checkpoint-*/trainfeed_plan.json"
    # `set -m` gives the job a process group of its own.
    scheduler = """
        set -m; saved=$1; shift; "$@" & job=$!
        until compgen -G "$saved" >/dev/null; do kill -0 $job || exit 1; sleep 0.1; done
        kill -TERM -- -$job; wait $job
    """
    arguments = [*command, *["--config"] * (lab.is_swift and IS_SWIFT_3), lab.write(config)]
    environment = {**settings, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "120"}
    run = lab.run(
        ["bash", "-c", scheduler, "-", first_save, *wrapper, *arguments],
        config["output_dir"],
        2,
        environment,
        ok=False,
        real=True,
    )
    assert run.code == 143 and status(run) == "stopped"
    assert f"Stopped by SIGTERM after step {run.checkpoints[-1]} " in run.log
    assert "DataLoader worker" not in run.log


@pytest.mark.slow
def test_packing_workers_outlive_the_signal(lab):
    if not lab.is_swift:
        pytest.skip("only ms-swift packs a stream in processes of its own")
    lab.probe(kills.strike)
    stream = {"streaming": True, "packing": True, "max_length": 64, "max_steps": 4, "dataloader_num_workers": 0}
    moment = kills.at("fetch", 1, "SIGTERM")  # before they have packed anything
    run = lab.train(ROWS, ON, env=moment, plant={"no_flash_attention": True}, ok=False, **stream)
    assert_stopped(run, "SIGTERM", 143)
    assert run.checkpoints == [1]
