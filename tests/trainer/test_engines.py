"""Under each engine, two ranks give the rows, losses and weights of one."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from support import engines
from support.engines import IN_ORDER, TOWER_TRAINED, assert_same_weights, merged, rows_of_steps, weights_of
from support.lab import Lab

from trainfeed.checkpoint.guards import refuse_other_ranks
from trainfeed.errors import CheckpointError

# Four rows a step: all kinds; bad rows alone; text beside a bad row and a video; one row and a filler.
KINDS = "vtiv" + "bbbb" + "tbvt" + "v"
EPOCH = {1: [0, 1, 2, 3], 3: [8, 10, 11], 4: [12]}
ROWS = {**EPOCH, **{step + 4: rows for step, rows in EPOCH.items()}}
SETTINGS = {"max_bad_rows": 9}
# With the usual epsilon, Adam makes a whole step of the rounding error in a gradient that should be 0.
TRAINING = {"num_train_epochs": 2, "weight_decay": 0.5, "adam_epsilon": 1e-4, "lr_scheduler_type": "linear"}
COMMON = merged(TRAINING, {"save_strategy": "epoch", "gradient_accumulation_steps": 2}, IN_ORDER, TOWER_TRAINED)
_AUTO = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
OWN_SCHEDULE = {"type": "WarmupDecayLR", "params": _AUTO}


def prepare_the_run(note):
    import time

    import accelerate
    import torch
    import transformers
    from support import engines

    note(f"accelerate {accelerate.__version__}")
    original = torch.optim.AdamW.step

    def slow_step(*args, **kwargs):
        time.sleep(0.02)
        return original(*args, **kwargs)

    torch.optim.AdamW.step = slow_step
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def noting_load(*args, **kwargs):
        note("a model is loading")
        return load(*args, **kwargs)

    transformers.PreTrainedModel.from_pretrained = classmethod(noting_load)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    engines.hide_videos()
    engines.allow_fsdp_on_cpu()


class Bench:
    def __init__(self, lab):
        self.lab = lab
        self._rows = lab.rows_file(engines.mixed_rows(lab.folder, KINDS))
        self._kept = {}
        lab.probe(prepare_the_run)

    def train(self, *parts, ranks=2, packages=("deepspeed",), settings=None, **arguments):
        engines.use_side_packages(self.lab, *packages)
        engines.restore_videos(self.lab.folder)
        return self.lab.train(self._rows, {**SETTINGS, **(settings or {})}, ranks, **merged(COMMON, *parts, arguments))

    def engine(self, name):
        return {
            "plain": lambda: {"gradient_accumulation_steps": 4, "ranks": 1},
            "zero2": lambda: engines.zero(self.lab, 2),
            "zero3": lambda: engines.zero(self.lab, 3),
            "zero3 with its own schedule": lambda: {
                **engines.zero(self.lab, 3, scheduler=OWN_SCHEDULE),
                "warmup_steps": 2,
            },
            "fsdp2": lambda: engines.fsdp2(self.lab),
        }[name]()

    def unbroken(self, name):
        if name not in self._kept:
            self._kept[name] = self.train(**self.engine(name))
        return self._kept[name]

    def resume(self, name, *parts, **arguments):
        checkpoint = self.unbroken(name).output / "checkpoint-4"
        return self.train(self.engine(name), *parts, resume_from_checkpoint=str(checkpoint), **arguments)


@pytest.fixture(scope="module")
def benches():
    return {}


@pytest.fixture
def bench(lab, benches, tmp_path_factory):
    """Return one bench for each framework, so that its tests share their runs."""
    if lab.framework not in benches:
        benches[lab.framework] = Bench(Lab(lab.framework, tmp_path_factory.mktemp("engines"), lab.model))
    return benches[lab.framework]


def assert_as_on_one_rank(run, bench):
    one = bench.unbroken("plain")
    assert rows_of_steps(run) == rows_of_steps(one) == ROWS
    assert len(run.losses) == len(ROWS)
    assert run.losses == pytest.approx(one.losses, rel=1e-4)
    assert run.checkpoints == [4, 8]
    assert_same_weights(weights_of(run), one.weights(), 2e-5)


ENGINES = ["zero3", "fsdp2", pytest.param("zero2", marks=pytest.mark.slow)]


@pytest.mark.parametrize("engine", [pytest.param("zero3", marks=pytest.mark.slow("swift")), *ENGINES[1:]])
def test_two_ranks_train_as_one_does(bench, engine):
    assert_as_on_one_rank(bench.unbroken(engine), bench)


@pytest.mark.slow("swift")
@pytest.mark.parametrize("engine", ENGINES)
def test_a_resumed_run_ends_as_the_unbroken_one(bench, engine):
    whole, resumed = bench.unbroken(engine), bench.resume(engine)
    assert rows_of_steps(resumed) == {step: rows for step, rows in ROWS.items() if step > 4}
    assert resumed.losses == pytest.approx(whole.losses[3:], rel=1e-6)
    assert_same_weights(weights_of(resumed), weights_of(whole), 1e-7)


@pytest.mark.slow("swift")
@pytest.mark.parametrize("engine", ["zero3", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_balance_steps_moves_rows_and_no_weight(bench, engine):
    on, off = bench.unbroken(engine), bench.train(bench.engine(engine), settings={"balance_steps": False})
    balance = on.summary["plan"]["balance"]
    assert (balance["on"], balance["lockstep"], off.summary["plan"]["balance"]["on"]) == (True, True, False)
    assert (balance["would_help"], off.summary["plan"]["balance"]["would_help"]) == (False, True)
    assert json.loads((off.output / "trainfeed" / "run.json").read_text())["model"]["in_lockstep"]
    assert on.rows_by_step() != off.rows_by_step()
    assert rows_of_steps(on) == rows_of_steps(off)
    assert on.logged("grad_norm") == pytest.approx(off.logged("grad_norm"), rel=1e-4)
    assert_same_weights(weights_of(on), weights_of(off), 2e-5)


@pytest.mark.swift
@pytest.mark.parametrize("find_unused", [None, pytest.param(False, marks=pytest.mark.slow)])
def test_text_beside_video_does_not_hang_ddp(bench, find_unused):
    # ms-swift's default is to checkpoint, and so not to look for unused parameters.
    assert_as_on_one_rank(bench.train(gradient_checkpointing=True, ddp_find_unused_parameters=find_unused), bench)


@pytest.mark.slow("swift")
def test_the_step_of_deepspeed_counts_as_the_optimizers(bench):
    steps = [line for line in bench.unbroken("zero3").lines("steps") if line["step"] in ROWS]
    assert len(steps) == len(ROWS)
    assert min(line["optimizer_s"] for line in steps) >= 0.02


def test_zero_on_other_ranks_is_refused_before_the_model_loads(bench):
    refused = bench.resume("zero3", ranks=3, ok=False)
    assert "was saved on 2 ranks, and this run has 3" in refused.log
    assert "python -m deepspeed.checkpoint.ds_to_universal --input_folder" in refused.log
    assert "a model is loading" in bench.unbroken("zero3").notes
    assert "a model is loading" not in refused.notes


@pytest.mark.slow
def test_the_converter_that_it_names_lets_zero_resume_on_other_ranks(bench):
    whole = bench.unbroken("zero3")
    with pytest.raises(CheckpointError) as refusal:
        refuse_other_ranks(whole.output / "checkpoint-4", 4, {})
    _, *command = shlex.split(str(refusal.value).splitlines()[1])
    variables = {**os.environ, "PYTHONPATH": str(bench.lab.side_packages[0]), "DS_ACCELERATOR": "cpu"}
    subprocess.run([sys.executable, *command], env=variables, check=True)
    universal = engines.zero(bench.lab, 3, checkpoint={"load_universal": True})
    resumed = bench.resume("zero3", universal, ranks=4, gradient_accumulation_steps=1)
    assert rows_of_steps(resumed) == {step: rows for step, rows in ROWS.items() if step > 4}
    assert resumed.losses[0] == pytest.approx(whole.losses[3], rel=1e-6)
    # From a universal checkpoint, ZeRO-3 gives every parameter group the first one's options, weight decay included.
    assert resumed.losses == pytest.approx(whole.losses[3:], rel=5e-4)


@pytest.mark.slow
def test_sharded_fsdp2_resumes_on_other_ranks(bench):
    whole, resumed = bench.unbroken("fsdp2"), bench.resume("fsdp2", ranks=4, gradient_accumulation_steps=1)
    assert resumed.losses == pytest.approx(whole.losses[3:], rel=1e-4)
    assert_same_weights(weights_of(resumed), weights_of(whole), 2e-5)


def rates_of(run):
    state = json.loads((run.output / f"checkpoint-{run.checkpoints[-1]}" / "trainer_state.json").read_text())
    return {line["step"]: line["learning_rate"] for line in state["log_history"] if "loss" in line}


@pytest.mark.llamafactory
@pytest.mark.parametrize("own_schedule", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_zero_resumes_with_another_accumulation(bench, own_schedule):
    name = "zero3 with its own schedule" if own_schedule else "zero3"
    whole, resumed = bench.unbroken(name), bench.resume(name, gradient_accumulation_steps=1)
    assert rows_of_steps(resumed) == {5: [0, 1], 6: [2, 3], 9: [8], 10: [10, 11], 11: [12]}
    assert resumed.checkpoints == [11]
    before, after = rates_of(whole), rates_of(resumed)
    # Steps that begin at the same row have the same rate.
    same = {5: 5, 9: 7, 11: 8}
    assert [after[step] for step in same] == pytest.approx([before[step] for step in same.values()])
    assert before[5] - before[7] == pytest.approx(2 * (before[7] - before[8])), "step 6 moves the rate too"
    assert before[7] > before[8]


@pytest.mark.llamafactory
@pytest.mark.parametrize("stage", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_bf16_skips_a_step_of_fillers_alone(bench, stage):
    # At stage 1 this chooses BF16_Optimizer, which refuses a gradient of 0 in some versions, though not in 0.20.3.
    engine = engines.zero(bench.lab, stage, data_types={"grad_accum_dtype": "fp32"}, bf16={"enabled": True})
    run = bench.train(engine, bf16=True, num_train_epochs=1)
    assert rows_of_steps(run) == EPOCH
    assert run.losses[0] == pytest.approx(bench.unbroken("plain").losses[0], rel=0.02)
    assert len(run.losses) == len(EPOCH)


@pytest.mark.slow
@pytest.mark.llamafactory
def test_old_accelerate_gives_deepspeed_the_short_last_step(bench):
    bench.unbroken("plain")
    run = bench.train(bench.engine("zero3"), packages=("deepspeed", "accelerate-1.7"))
    assert "accelerate 1.7.0" in run.notes
    assert_as_on_one_rank(run, bench)
