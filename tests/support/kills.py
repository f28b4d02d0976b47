"""Signals that a run sends to its own processes at chosen events, so that no test depends on the clock."""

import json

import numpy as np

ARGUMENTS = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}


def at(phase, step, signal="SIGKILL", rank=0, target="all"):
    """The variables for a run with the `strike` probe. `target` is "all" the job's processes, or that "rank" alone."""
    return {"STRIKE": json.dumps({"phase": phase, "step": step, "signal": signal, "rank": rank, "target": target})}


def strike(note):
    import functools
    import json
    import os
    import signal
    import subprocess
    import sys
    from pathlib import Path

    import transformers

    from trainfeed.checkpoint import atomic, saving

    moment, folder = json.loads(os.environ.get("STRIKE", "{}")), Path(os.environ["SPY_FOLDER"])
    (folder / f"{os.getpid()}.group").touch()  # the lab makes each rank the leader of a group
    if moment.get("rank") != int(os.environ.get("RANK", 0)):
        return
    trainers = []

    def send():
        note(moment.pop("phase"))
        number = int(getattr(signal, moment["signal"]))
        groups = sorted((int(file.stem) for file in folder.glob("*.group")), key=lambda pid: pid == os.getpid())
        targets = [-group for group in groups] if moment["target"] == "all" else [os.getpid()]
        # From another process, as a scheduler's would be: workers obey their own parent.
        program = f"import os\nfor target in {targets}: os.kill(target, {number})"
        subprocess.run([sys.executable, "-S", "-c", program], start_new_session=True, check=True)

    def before(owner, name, phase, ahead=0, first=lambda *_, **__: True):
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args, **kwargs):
            if name == "train":
                trainers.append(args[0])
            is_due = trainers and trainers[0].state.global_step + ahead >= moment["step"]
            if moment.get("phase") == phase and is_due and first(*args, **kwargs):
                send()
            return original(*args, **kwargs)

        setattr(owner, name, call)

    def leave_it_without_weights(path, **_):
        is_older = path.parent.name != f"checkpoint-{trainers[0].state.global_step}"
        if is_older and path.name == "model.safetensors":
            if moment["signal"] == "SIGKILL":
                os.unlink(path)
            return True
        return False

    before(transformers.Trainer, "train", "start")
    before(transformers.Trainer, "get_batch_samples", "fetch", ahead=1)
    before(transformers.Trainer, "training_step", "step", ahead=1)
    before(transformers.Trainer, "prediction_step", "evaluation")
    before(transformers.Trainer, "_save_optimizer_and_scheduler", "weights saved")
    before(transformers.Trainer, "_save_rng_state", "optimizer saved")
    before(saving.RunState, "save", "all but the plan saved")
    before(atomic, "sweep", "whole")
    before(Path, "unlink", "removal", first=leave_it_without_weights)


def same_weights(run, other):
    ours, theirs = run.weights(), other.weights()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)


def requeued(output):
    """The arguments with which the same command starts a run and continues it."""
    output.mkdir(exist_ok=True)
    return {"output_dir": str(output), "swift": {"resume_from_checkpoint": str(output)}}
