"""A session owns everything that it changes."""

import copy
import gc
import json
import os
import shutil
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from support.data import barcodes_in, numbers_in, text_rows, video_rows
from support.run import Run, json_lines

import trainfeed
from trainfeed.reading import recording
from trainfeed.runtime.patching import Patches
from trainfeed.runtime.session import Session

pytestmark = pytest.mark.contract
WATCHED = ("transformers", "qwen_vl_utils", "llamafactory", "swift", "accelerate", "datasets", "av", "multiprocess")


def foreign_state():
    """Every attribute of the libraries' modules and classes, and every entry of their tables, by identity."""
    state = {"meta_path": list(sys.meta_path), "environment": dict(os.environ)}
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()) if module_name.startswith(WATCHED) else ():
            state[module_name, name] = id(value)
            if issubclass(type(value), type):
                state.update({(module_name, name, key): id(member) for key, member in vars(value).items()})
            elif type(value) is dict and name.isupper():
                state.update({(module_name, name, key): id(member) for key, member in value.items()})
    return state


def changes(before, after):
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


@pytest.fixture
def new_trainer(model, tmp_path):
    def make(name, collate=None):
        rows = [{"input_ids": torch.full((6,), number), "labels": torch.full((6,), number)} for number in range(4)]
        common = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "num_train_epochs": 1}
        arguments = transformers.TrainingArguments(tmp_path / name, per_device_train_batch_size=1, **common)
        network = transformers.AutoModelForCausalLM.from_pretrained(model("text"))
        network.patch = torch.nn.Conv3d(1, 1, 2, 2)
        return transformers.Trainer(network, arguments, collate, rows)

    return make


def test_detaching_leaves_the_trainer_and_the_libraries_as_they_were(new_trainer):
    warm = new_trainer("warm")  # a first run imports modules and fills the libraries' own caches
    trainfeed.attach(warm)
    warm.train()
    Session.close_all()

    trainer = new_trainer("run")
    own = copy.copy(vars(trainer)), list(trainer.callback_handler.callbacks)
    before, threads = foreign_state(), set(threading.enumerate())
    trainfeed.attach(trainer, drop_last=True, linear_patch_embedding=True)
    scratch = Path(Session.current().heartbeat.folder)
    assert changes(before, foreign_state()) and scratch.exists()
    assert type(trainer.model.patch) is not torch.nn.Conv3d
    trainer.train()
    trainfeed.detach(trainer)

    assert not changes(before, foreign_state())
    assert not [name for name in vars(trainer).keys() - own[0].keys() if hasattr(type(trainer), name) or "feed" in name]
    assert trainer.callback_handler.callbacks == own[1]
    assert (type(trainer.model.patch), trainer.args.dataloader_drop_last) == (torch.nn.Conv3d, False)
    assert not scratch.exists()
    for thread in set(threading.enumerate()) - threads:
        thread.join(30 if thread.name.startswith("trainfeed") else 0)
        assert not (thread.name.startswith("trainfeed") and thread.is_alive())


@pytest.fixture
def switch_on(framework, tmp_path):
    def switch_on():
        if framework == "llamafactory":
            from llamafactory.hparams import get_train_args
            from llamafactory.train import tuner  # noqa: F401

            common = {"model_name_or_path": "m", "dataset": "d", "output_dir": str(tmp_path), "report_to": "none"}
            get_train_args({**common, "use_cpu": True, "trainfeed": True})
        else:
            from types import SimpleNamespace

            from swift_ext.patches import switch_on

            switch_on(trainfeed.Settings(), SimpleNamespace(ddp_timeout=60))

    return switch_on


def test_closing_a_framework_s_session_undoes_every_patch(switch_on):
    switch_on()  # imports what it hooks
    Session.close_all()
    before = foreign_state()
    switch_on()
    assert len(changes(before, foreign_state())) > 10
    Session.current().close()
    assert not changes(before, foreign_state())


def test_an_adapter_patches_each_attribute_once_and_none_of_our_own(switch_on):
    switch_on()
    names = [name for name in Session.current().patches.names if name != "logging.Logger.filters"]  # several loggers
    assert len(names) > 30 and len(set(names)) == len(names)
    assert not [name for name in names if name.startswith(("trainfeed", "llamafactory_ext", "swift_ext"))]


def test_each_method_of_a_trainer_is_wrapped_once_even_in_an_evaluation_during_training(new_trainer, monkeypatch):
    patched, patch, stock_rmtree = [], Patches.set, shutil.rmtree

    def patch_once(patches, owner, name, value):
        assert shutil.rmtree is stock_rmtree and not type(owner).__module__.startswith("trainfeed")
        if owner is trainer and hasattr(type(trainer), name):
            assert name not in vars(trainer)
            patched.append(name)
        patch(patches, owner, name, value)

    trainer = new_trainer("run")
    trainer.eval_dataset, trainer.args.eval_strategy = trainer.train_dataset, "epoch"
    monkeypatch.setattr(Patches, "set", patch_once)
    trainfeed.attach(trainer, save_every_epochs=1)
    trainer.train()
    assert {"training_step", "compute_loss", "prediction_step", "_save_checkpoint"} <= set(patched)


def test_two_attached_trainers_share_nothing(new_trainer, clip, tmp_path):
    video_utils = pytest.importorskip("transformers.video_utils")
    _, stock = video_utils.load_video(str(clip), num_frames=4, backend="pyav")
    seen = {"exact": set(), "fast": set()}

    def collator(name, bad_row):
        def collate(samples):
            video = tmp_path / "gone.mp4" if samples[0]["input_ids"][0] == bad_row else clip
            _, facts = video_utils.load_video(str(video), num_frames=4, backend="pyav")
            seen[name].add(tuple(facts.frames_indices))
            assert recording.current().reads
            return transformers.default_data_collator(samples)

        return collate

    first, second = new_trainer("first", collator("exact", 1)), new_trainer("second", collator("fast", 2))
    trainfeed.attach(first, save_every_epochs=1, max_bad_rows=1)
    trainfeed.attach(second, video_sampling="fast", max_bad_rows=1, timing=False)
    first.train()
    second.train()

    assert seen["exact"] == {tuple(stock.frames_indices)}
    assert [frames[:3] for frames in seen["fast"]] == [(0, 50, 100)]  # key frames
    for name, row, sampling, saves in (("first", 2, "exact", 1), ("second", 3, "fast", 0)):
        folder = tmp_path / name / "trainfeed"
        assert [line["row"] for line in json_lines(folder / "rows.jsonl")] == [row]
        assert json.loads((folder / "run.json").read_text())["settings"]["video_sampling"] == sampling
        assert len(list(folder.parent.glob("checkpoint-*"))) == saves


def test_an_open_session_keeps_no_trainer_in_memory(new_trainer):
    from trainfeed.loader.framework import Framework
    from trainfeed.trainer.attachment import FrameworkSession

    with FrameworkSession(trainfeed.Settings()) as session:
        session.framework = Framework()
        session.attach_to_every_trainer()
        trainer = new_trainer("run")
        trainer.train()
        assert json_lines(Path(trainer.args.output_dir) / "trainfeed" / "steps.jsonl")
        model = weakref.ref(trainer.model)
        del trainer
        gc.collect()
        assert model() is None


def test_two_runs_of_a_framework_in_one_process_share_nothing(lab, clip):
    rows = lab.rows_file(video_rows(clip, lab.folder / "late.mp4"))
    configs = [lab.config(rows, lf={"video_maxlen": 4}, dataloader_num_workers=0) for _ in range(3)]
    plugins = [{"video_sampling": "fast", "save_every_epochs": 1}, True, None]
    runs = [lab.switch_on(config, plugin) for config, plugin in zip(configs, plugins, strict=True)]
    (script := lab.folder / "script.py").write_text(
        "import os, shutil\n"
        "from swift_ext.modules import swift_module\n"
        f"for config, variables in {runs!r}:\n"
        "    os.environ.update(variables)\n"
        f"    if {lab.is_swift}:\n"
        "        pipeline = swift_module('sft').SwiftSft\n"
        "        pipeline(pipeline.args_class(**config)).main()\n"
        "    else:\n"
        "        from llamafactory.train.tuner import run_exp\n"
        "        run_exp(config)\n"
        "    for name in variables:\n"
        "        del os.environ[name]\n"
        f"    shutil.copy({str(clip)!r}, 'late.mp4')\n"
    )
    run = lab.run(["python", script], env={"FPS_MAX_FRAMES": "4"})
    first, second, stock = (Run(lab.folder, Path(config["output_dir"]), 0, "") for config in configs)
    assert (first.ledger("row"), second.ledger("row")) == ([(2,)], [])
    assert (len(first.checkpoints), len(second.checkpoints)) == (1, 0)
    frames = [barcodes_in(batch)[0] for batch in run.batches() if numbers_in(batch["labels"]) == [0]]
    assert [part[:3] for part in frames] == [[0, 100, 150], [0, 83, 166], [0, 83, 166]]  # key frames, then exact ones
    assert second.summary["plan"]["rows_in_files"] == 2
    assert not (stock.output / "trainfeed").exists()


def attach_and_detach_inside_the_run(note):
    import transformers

    import trainfeed

    create = transformers.Trainer.create_accelerator_and_postprocess

    def once_built(trainer):
        create(trainer)
        transformers.Trainer.create_accelerator_and_postprocess = create
        import torch

        other = transformers.Trainer(
            torch.nn.Linear(1, 1), transformers.TrainingArguments("other", use_cpu=True, report_to="none")
        )
        trainfeed.attach(other)
        trainfeed.detach(other)
        note("attached")

    transformers.Trainer.create_accelerator_and_postprocess = once_built


@pytest.mark.slow("swift")
def test_attach_inside_a_run_undoes_only_what_it_did(lab, clip):
    lab.probe(attach_and_detach_inside_the_run)
    run = lab.train([*video_rows(clip), *({**row, "videos": []} for row in text_rows(2)[1:])], lf={"video_maxlen": 4})
    assert run.notes == ["attached"]
    assert [read["backend"] for read in run.lines("videos")] == ["pyav"]
    assert run.summary["framework"] == ("ms-swift" if lab.is_swift else "LLaMA-Factory")
