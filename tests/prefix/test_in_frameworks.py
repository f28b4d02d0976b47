"""Through the stock command lines, `share_prefix` and `label_logits` leave each step's gradient as it was."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file
from support import engines
from support.clips import encode
from support.data import as_pairs, turns
from support.device import use_device
from support.engines import TOWER_TRAINED, merged
from support.lab import IS_SWIFT_3, TRANSFORMERS

PLAIN = {"share_prefix": False, "label_logits": False}
RATE = 100.0  # large, so that the weights' own rounding is lost in the update
ONE_STEP = {
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 1e9,
    "weight_decay": 0,
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "save_strategy": "steps",
    "dataloader_num_workers": 0,
    **engines.IN_ORDER,
}
LORA = {"lf": {"finetuning_type": "lora"}, "swift": {"tuner_type": "lora"}, "lora_dropout": 0.0}
CHECKPOINTING = {"lf": {"disable_gradient_checkpointing": False}, "swift": {"gradient_checkpointing": True}}
CHECKPOINTING["lf"]["ddp_find_unused_parameters"] = False  # or stock's reward model fails on two ranks
EAGER = {"lf": {"flash_attn": "disabled"}, "swift": {"attn_impl": "eager"}}
GRPO = {"reward_funcs": "repetition", "num_generations": 2, "max_completion_length": 4, "beta": 0.5}
STAGES = {
    "sft": {},
    "dpo": {"lf": {"stage": "dpo"}, "swift": {"rlhf_type": "dpo"}},
    "orpo": {"lf": {"stage": "dpo", "pref_loss": "orpo"}, "swift": {"rlhf_type": "orpo"}},
    "simpo": {"lf": {"stage": "dpo", "pref_loss": "simpo"}, "swift": {"rlhf_type": "simpo"}},
    "kto": {"lf": {"stage": "kto"}, "swift": {"rlhf_type": "kto"}},
    "rm": {"lf": {"stage": "rm"}, "swift": {"rlhf_type": "rm"}},
    "grpo": {"swift": {"rlhf_type": "grpo", **GRPO, "train_dataloader_shuffle": None}},
}


def watch(note):
    """Note the sizes that the tower, the first layer and the head really get in training."""
    import os

    import torch
    import transformers
    from support.engines import allow_fsdp_on_cpu

    allow_fsdp_on_cpu()
    train, predict, is_evaluating = transformers.Trainer.train, transformers.Trainer.evaluate, []

    has_gradient = []  # in each pass. ms-swift runs a frozen tower without

    def evaluate(*args, **kwargs):
        is_evaluating.append(True)
        return predict(*args, **kwargs)

    def size(name, dimensions):
        def hook(module, args, output):
            if has_gradient[-1] and (name == "patch_embed" or torch.is_grad_enabled()):
                note((name, output.shape[:dimensions].numel()))
            elif name == "norm" and not module.training and len(is_evaluating) == 1:
                note(("evaluated", output.shape[:2].numel()))

        return hook

    def train_watched(trainer, *args, **kwargs):
        trainer.model.register_forward_pre_hook(lambda *_: has_gradient.append(torch.is_grad_enabled()), prepend=True)
        has_gradient.append(False)
        for name, module in trainer.model.named_modules():
            if name.endswith(("visual.patch_embed", "language_model.norm", "lm_head")):
                module.register_forward_hook(size(name.rpartition(".")[2], 1 if "patch" in name else 2))
            if isinstance(module, torch.nn.Dropout):  # a value head has one
                module.p = 0.0
        if isinstance(getattr(trainer, "ref_model", None), torch.nn.Module):  # or a fault would cancel out
            for weight in trainer.ref_model.parameters():
                getattr(weight, "ds_tensor", weight).data.mul_(1.05)
        if hasattr(trainer, "reward_funcs"):
            type(trainer.reward_funcs[0]).__call__ = lambda _, answers, **__: list(map(float, range(len(answers))))
        if os.environ.get("WRONG_ATTENTION") == os.environ.get("RANK", "0"):
            from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

            def wrong(module, query, key, value, attention_mask, sdpa=functions["sdpa"], **options):
                """Be right for stock's batches, and ignore the mask where there are more keys than queries."""
                mask = attention_mask if query.shape == key.shape else None
                return sdpa(module, query, key, value, mask, **options)

            functions.register("sdpa", wrong)
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train, transformers.Trainer.evaluate = train_watched, evaluate


def rows_of(lab, stage, count):
    """Each batch of two rows has one video, on two ranks too, though the frameworks share the rows differently."""
    rows = []
    for number in range(count):
        which = number % 2 if lab.is_swift and count > 2 and stage in ("sft", "dpo") else number // 2
        video = lab.folder / f"{which}.mp4"
        if not video.exists():
            encode(video, indices=range(30 * which, 30 * which + 25 * (1 + which)))
        rows.append({"messages": turns("<video>" + "why? " * number, 10**number), "videos": [str(video)]})
    if stage == "kto":
        return [{**row, "label": bool(number % 2)} for number, row in enumerate(rows)]
    return rows if stage in ("sft", "grpo") else as_pairs(lab.framework, rows)


def train(lab, stage, plugin, *parts, ranks=1, **more):
    if stage == "grpo" and (IS_SWIFT_3 or not lab.is_swift):
        pytest.skip("only ms-swift 4 has GRPO here")
    lab.probe(watch)
    if plugin:  # or the rows of a video could move to different batches
        plugin = {"balance_steps": False, **({} if plugin is True else plugin)}
    action, arguments = "sft" if stage == "sft" else "rlhf", merged(ONE_STEP, STAGES[stage], *parts)
    return lab.train(rows_of(lab, stage, 2 * ranks), plugin, ranks, action, **arguments, **more)


def trained_weights(run):
    checkpoint = run.output / "checkpoint-1"
    if (checkpoint / "pytorch_model_fsdp_0").exists():
        weights = engines.weights_of(run)
    else:
        files = sorted(checkpoint.glob("*.safetensors"))
        weights = {name: weight.float().numpy() for file in files for name, weight in load_file(file).items()}
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


def assert_same_gradient(ours, plain, within=1e-5):
    """One step of SGD moves the weights by the gradient, whose norm the trainer logs."""
    norm = float(plain.logged("grad_norm")[0])
    assert norm > 1e-4
    assert np.linalg.norm(trained_weights(ours) - trained_weights(plain)) / RATE < within * norm
    assert ours.losses == pytest.approx(plain.losses, rel=within, abs=2e-4)


def total(run, name):
    return sum(size for kind, size in run.notes if kind == name)


def assert_shared(ours, plain, stage):
    assert "share_prefix is on" in ours.log
    copies = 2 if stage in ("sft", "kto", "grpo") else 4
    assert total(ours, "patch_embed") * copies == total(plain, "patch_embed") > 0
    assert total(ours, "norm") < 0.8 * total(plain, "norm")
    (step,) = ours.lines("steps")
    assert step["computed_tokens"] < step["tokens"]
    if stage != "kto":  # its count has the KL sequences too
        assert step["computed_tokens"] == total(ours, "norm")
        assert step["video_tokens"] * 4 == total(ours, "patch_embed")
    assert ours.summary["totals"]["computed_tokens"] == step["computed_tokens"]
    assert "Tokens computed" in (ours.output / "trainfeed" / "report.html").read_text()
    assert "computed_tokens" not in plain.lines("steps")[0]


def cases():
    """Each family with each stage. The other choices take turns, so that each pair of choices comes up."""
    # Those that CI runs, each with the stack in which it does not.
    in_ci = {("qwen3vl", "dpo"): "swift", ("qwen35", "sft"): "llamafactory", ("qwen25vl", "rm"): "swift"}
    in_ci["qwen2vl", "grpo"] = "llamafactory"
    for row, family in enumerate(("qwen2vl", "qwen25vl", "qwen3vl", "qwen35")):
        for column, stage in enumerate(STAGES):
            parts = {"lora": LORA} if (row + column) % 2 else {"tower": TOWER_TRAINED} if row % 3 else {}
            parts |= {"checkpointing": CHECKPOINTING} if (row // 2 + column) % 2 == 0 else {}
            parts |= {"eager": EAGER} if (row + column) % 3 == 1 else {}
            ranks, slow_in = 1 + ((row + column // 2) % 2 and stage != "grpo"), in_ci.get((family, stage))
            marks = [pytest.mark.slow(slow_in) if slow_in else pytest.mark.slow]
            marks += [pytest.mark.every_stack] * (stage == "dpo")
            name = "-".join([family, stage, *parts, f"{ranks}ranks"])
            yield pytest.param(family, stage, list(parts.values()), ranks, id=name, marks=marks)


@pytest.mark.parametrize(("family", "stage", "parts", "ranks"), cases())
def test_the_gradient_is_that_of_the_unshared_rows(lab, family, stage, parts, ranks):
    ours, plain = (train(lab, stage, plugin, *parts, kind=family, ranks=ranks) for plugin in (True, PLAIN))
    assert_same_gradient(ours, plain)
    assert_shared(ours, plain, stage)
    if stage not in ("grpo", "rm") or not lab.is_swift:
        assert total(ours, "lm_head") <= ranks * 4 * 10  # no row has more than 9 labels
        is_trimmed_by_swift = lab.is_swift and stage in ("sft", "dpo", "kto") and TRANSFORMERS >= (5, 0)
        assert total(ours, "lm_head") < total(plain, "lm_head") / (1 if is_trimmed_by_swift else 4)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp2"])
@pytest.mark.parametrize(
    ("family", "stage"), [("qwen3vl", "dpo"), ("qwen35", "sft"), ("qwen25vl", "dpo"), ("qwen2vl", "sft")]
)
def test_the_gradient_is_the_same_under_each_engine(lab, family, stage, engine):
    if engine != "fsdp2":
        engines.use_side_packages(lab, "deepspeed")
    sharded = engines.fsdp2(lab) if engine == "fsdp2" else engines.zero(lab, int(engine[-1]))
    parts = sharded, TOWER_TRAINED, CHECKPOINTING
    ours, plain = (train(lab, stage, plugin, *parts, kind=family, ranks=2) for plugin in (True, PLAIN))
    assert_same_gradient(ours, plain)
    assert_shared(ours, plain, stage)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stage"), [("qwen3vl", "dpo"), ("qwen35", "sft"), ("qwen25vl", "rm"), ("qwen2vl", "sft")]
)
def test_the_gradient_agrees_in_bf16_on_a_device(lab, family, stage):
    use_device(lab)
    half = {"bf16": True, "swift": {"torch_dtype": "bfloat16"}}
    ours, plain = (train(lab, stage, plugin, half, LORA, kind=family) for plugin in (True, PLAIN))
    assert_same_gradient(ours, plain, within=0.05)
    assert_shared(ours, plain, stage)


@pytest.mark.slow("swift")
def test_a_wrong_attention_function_on_one_rank_turns_sharing_off_on_all(lab):
    ours = train(lab, "sft", True, ranks=2, env={"WRONG_ATTENTION": "1"})
    assert "share_prefix is off on all ranks" in ours.log
    assert "on rank 1, the shared pass differed from the plain one" in ours.log
    assert not json.loads((ours.output / "trainfeed" / "run.json").read_text())["plan"]["share_prefix"]["on"]
    stock = train(lab, "sft", None, ranks=2)
    assert_same_gradient(ours, stock)
    assert total(ours, "norm") == total(stock, "norm")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "dpo", "rm"])
def test_an_evaluation_is_shared_and_gives_the_same_loss(lab, stage):
    file = lab.rows_file(rows_of(lab, stage, 2), "held_out")
    evaluation = {"lf": {"eval_dataset": "held_out"}, "swift": {"val_dataset": str(file)}}
    evaluation.update(eval_strategy="steps", eval_on_start=True, eval_steps=100, per_device_eval_batch_size=2)
    ours, plain = (train(lab, stage, plugin, evaluation) for plugin in (True, PLAIN))
    assert ours.logged("eval_loss")[0] == pytest.approx(plain.logged("eval_loss")[0], rel=1e-5)
    assert total(ours, "evaluated") < 0.8 * total(plain, "evaluated")


@pytest.mark.slow
def test_what_is_not_known_to_be_exact_runs_as_stock_or_is_refused(lab):
    noisy = {"neftune_noise_alpha": 5}
    assert "share_prefix is off, because NEFTune" in train(lab, "sft", True, noisy).log
    refused = train(lab, "sft", {"share_prefix": True}, noisy, ok=False)
    assert "share_prefix cannot apply, because NEFTune" in refused.log


def evaluate_a_copy(note):
    import copy

    from transformers import Trainer

    original = Trainer.prediction_step

    def prediction_step(trainer, model, inputs, *args, **kwargs):
        own = original(trainer, model, copy.copy(inputs), *args, **kwargs)
        note((own[0].item(), original(trainer, copy.deepcopy(model), inputs, *args, **kwargs)[0].item()))
        return own

    Trainer.prediction_step = prediction_step


@pytest.mark.llamafactory
def test_a_copy_of_the_model_runs_as_stock_and_gives_the_same_loss(lab):
    lab.probe(evaluate_a_copy)
    arguments = {"eval_strategy": "epoch", "val_size": 2, "per_device_eval_batch_size": 2}
    own, copied = zip(*lab.train(rows_of(lab, "sft", 4), **arguments).notes, strict=True)
    assert copied == pytest.approx(own, rel=1e-5)


def note_the_graph(note):
    import transformers

    train = transformers.Trainer.train

    def train_watched(trainer, *args, **kwargs):
        block = next(module for name, module in trainer.model.named_modules() if name.endswith("visual.blocks.1"))
        merger = next(module for name, module in trainer.model.named_modules() if name.endswith("visual.merger"))
        merger.register_forward_pre_hook(lambda _, inputs: note(inputs[0].requires_grad) if block.training else None)
        return train(trainer, *args, **kwargs)

    transformers.Trainer.train = train_watched


@pytest.mark.llamafactory
@pytest.mark.skipif(TRANSFORMERS < (5, 0), reason="only version 5 builds that graph")
def test_a_frozen_tower_keeps_no_graph(lab):
    lab.probe(note_the_graph)
    arguments = merged(ONE_STEP, LORA, CHECKPOINTING, {"kind": "qwen25vl"})
    ours, plain = (lab.train(rows_of(lab, "sft", 2), plugin, **arguments) for plugin in (True, PLAIN))
    assert (ours.notes, plain.notes) == ([False], [True])
    assert_same_gradient(ours, plain)
