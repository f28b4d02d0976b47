"""A run stops if its video does not reach the model, and only then."""

import pytest
import torch
import transformers
from support.clips import encode
from support.data import text_rows, turns, video_rows

import trainfeed

STOPS = "The video does not reach the model's vision tower"


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("guard") / "short.mp4", indices=range(50))


@pytest.fixture
def image_row(tmp_path):
    from PIL import Image

    Image.new("RGB", (64, 64), "blue").save(tmp_path / "blue.png")
    return {"messages": turns("<image>q", 9), "images": [str(tmp_path / "blue.png")]}


def undo_the_fix_of_kto(note):
    from llamafactory_ext import stages

    stages.forward_kto = None


def drop_the_video_in_the_collator(note):
    import os

    if os.environ["LAB_FRAMEWORK"] == "swift":
        from swift.template import Template as owner

        name = "data_collator"
    else:
        from llamafactory.data.collator import MultiModalDataCollatorForSeq2Seq as owner

        name = "__call__"
    collate = getattr(owner, name)

    def without_video(*args, **kwargs):
        batch = collate(*args, **kwargs)
        batch.pop("pixel_values_videos", None)
        return batch

    setattr(owner, name, without_video)


def drop_the_video_in_the_template(note):
    from swift.template.templates.qwen import Qwen3VLTemplate

    encode = Qwen3VLTemplate._encode

    def without_video(template, inputs):
        inputs.videos = []
        inputs.messages[0]["content"] = inputs.messages[0]["content"].replace("<video>", "")
        return encode(template, inputs)

    Qwen3VLTemplate._encode = without_video


def drop_the_video_before_the_model(note):
    from swift.template import Template

    hook = Template.pre_forward_hook
    Template.pre_forward_hook = lambda template, model, args, kwargs: hook(
        template, model, args, {name: value for name, value in kwargs.items() if name != "pixel_values_videos"}
    )


@pytest.mark.llamafactory
def test_kto_without_its_video_stops_although_an_image_reaches_the_tower(lab, short, image_row):
    lab.probe(undo_the_fix_of_kto)
    rows = [{**row, "label": True} for row in [*video_rows(short), image_row]]
    run = lab.train(
        rows, {"label_logits": False}, kind="qwen25vl", stage="kto", per_device_train_batch_size=2, ok=False
    )
    assert f"{STOPS} in training" in run.log
    assert "never computed with the batch's pixel_values_videos" in run.log
    assert not run.losses


def test_all_ranks_stop_when_one_loses_its_video_and_the_steps_before_are_saved(lab, short):
    lab.probe(drop_the_video_in_the_collator)
    rows = [*text_rows(3), *video_rows(short)]
    in_order = {"lf": {"disable_shuffling": True, "freeze_vision_tower": False}}
    in_order["swift"] = {"dataset_shuffle": False, "train_dataloader_shuffle": False, "freeze_vit": False}
    run = lab.train(rows, ranks=2, ok=False, **in_order)
    assert run.log.count(f"DataError: {STOPS} in training. The batch with row 4 of") == 2
    assert "holds no video" in run.log
    assert run.checkpoints == [1]


@pytest.mark.llamafactory
def test_a_run_that_only_evaluates_stops_too(lab, short, image_row):
    lab.probe(drop_the_video_in_the_collator)
    only = {"do_train": False, "do_eval": True, "dataset": None, "eval_dataset": "rows"}
    run = lab.train([*video_rows(short), image_row], per_device_eval_batch_size=2, ok=False, **only)
    assert f"{STOPS} in evaluation" in run.log


@pytest.mark.slow
@pytest.mark.swift
def test_a_template_that_drops_the_video_and_keeps_the_image_stops(lab, short, image_row):
    lab.probe(drop_the_video_in_the_template)
    run = lab.train([*video_rows(short), image_row], per_device_train_batch_size=2, ok=False)
    assert f"{STOPS} in training" in run.log


@pytest.mark.swift
@pytest.mark.parametrize(
    "probe", [drop_the_video_before_the_model, pytest.param(drop_the_video_in_the_collator, marks=pytest.mark.slow)]
)
def test_grpo_without_its_video_stops(lab, short, probe):
    lab.probe(probe)
    rows = [{**row, "messages": row["messages"][:1]} for row in video_rows(short)]
    grpo = {"rlhf_type": "grpo", "reward_funcs": "repetition", "num_generations": 2, "max_completion_length": 2}
    run = lab.train(rows, action="rlhf", kind="qwen25vl", per_device_train_batch_size=2, beta=0, ok=False, **grpo)
    assert f"{STOPS} in training" in run.log


@pytest.mark.slow
@pytest.mark.swift
def test_generation_in_an_evaluation_without_its_video_stops(lab, short):
    lab.probe(drop_the_video_in_the_collator)
    validation = {"val_dataset": str(lab.rows_file(video_rows(short), "val")), "eval_strategy": "epoch"}
    generation = {"predict_with_generate": True, "max_new_tokens": 2, "eval_metric": "acc"}
    run = lab.train(text_rows(1), kind="qwen25vl", ok=False, **validation, **generation)
    assert f"{STOPS} in evaluation" in run.log


class Unlisted(torch.nn.Module):
    """A family whose names nobody knows. `look` is how it runs its tower."""

    def __init__(self, look):
        super().__init__()
        self.eye, self.head, self.look = torch.nn.Linear(12, 4), torch.nn.Linear(4, 1), look
        self.config = transformers.PretrainedConfig(vision_config={})
        self.given = []

    def forward(self, labels, **inputs):
        if not torch.compiler.is_compiling():
            self.given.append(type(inputs.get("clip")))
        return {"loss": (self.head(self.look(self, inputs)).mean(1) - labels).square().mean()}


LOOKS = {
    "call": lambda model, inputs: model.eye(inputs["clip"]),
    "forward": lambda model, inputs: model.eye.forward(inputs["clip"].clone().flatten(2)),
    "weights": lambda model, inputs: (inputs["clip"] * 2 - 1) @ model.eye.weight.T,
    "reentrant": lambda model, inputs: torch.utils.checkpoint.checkpoint(model.eye, inputs["clip"], use_reentrant=True),
    "checkpoint": lambda model, inputs: torch.utils.checkpoint.checkpoint(
        model.eye, inputs["clip"], use_reentrant=False
    ),
}


def blind(model, inputs):
    return torch.ones(len(inputs["clip"].to(torch.float64).detach()), inputs["clip"].shape[1], 4)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """transformers may turn its arguments for torch.compile into variables."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")


def unlisted_trainer(folder, look, collate=None, **arguments):
    torch.manual_seed(0)
    rows = [{"videos": ["a.mp4"], "clip": torch.randn(3, 12), "labels": torch.randn(1)} for _ in range(6)]

    def stack(samples):
        return {name: torch.stack([sample[name] for sample in samples]) for name in ("clip", "labels")}

    common = {"use_cpu": True, "report_to": "none", "logging_steps": 1, "save_strategy": "no", "num_train_epochs": 1}
    args = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, remove_unused_columns=False, **common, **arguments
    )
    return transformers.Trainer(Unlisted(look), args, collate or stack, rows, rows)


@pytest.mark.parametrize("look", [pytest.param("call", marks=pytest.mark.contract), *list(LOOKS)[1:]])
def test_an_unlisted_family_trains_as_in_stock_and_only_its_first_batch_is_watched(tmp_path, look):
    stock, attached = (unlisted_trainer(tmp_path / name, LOOKS[look]) for name in ("stock", "attached"))
    trainfeed.attach(attached)
    assert attached.train().training_loss == stock.train().training_loss
    assert [kind is torch.Tensor for kind in attached.model.given] == [False, True, True]
    assert attached.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"])


@pytest.mark.contract
def test_an_attached_model_that_only_moves_its_video_stops(tmp_path):
    trainfeed.attach(trainer := unlisted_trainer(tmp_path, blind))
    with pytest.raises(trainfeed.DataError, match=f"{STOPS} in training.*never computed with the batch's clip"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(trainfeed.DataError, match=f"{STOPS} in evaluation"):
        trainer.evaluate()


def test_a_model_that_takes_its_video_as_arrays_trains(tmp_path):
    def collate(samples):
        frames = [sample["clip"].numpy() for sample in samples]
        return {"frames": frames, "labels": torch.stack([sample["labels"] for sample in samples])}

    def look(model, inputs):
        return model.eye(torch.stack([torch.from_numpy(frames) for frames in inputs["frames"]]))

    trainfeed.attach(trainer := unlisted_trainer(tmp_path, look, collate))
    assert trainer.train().global_step == 3


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "tower"])
def test_a_compiled_model_trains_as_in_stock(tmp_path, whole):
    def compiled(name):
        trainer = unlisted_trainer(tmp_path / name, LOOKS["call"], torch_compile_backend="aot_eager" if whole else None)
        if not whole:
            trainer.model.eye.compile(backend="aot_eager", fullgraph=True)
        return trainer

    trainfeed.attach(attached := compiled("attached"))
    assert attached.train().training_loss == compiled("stock").train().training_loss
    assert attached.evaluate()["eval_loss"] > 0


def test_a_compiled_model_that_is_not_given_its_video_stops(tmp_path):
    trainer = unlisted_trainer(tmp_path, lambda model, inputs: torch.ones(2, 3, 4), torch_compile_backend="aot_eager")
    trainer.compute_loss = lambda model, inputs, **_: model(labels=inputs["labels"])["loss"]
    trainfeed.attach(trainer)
    with pytest.raises(trainfeed.DataError, match=STOPS):
        trainer.train()
