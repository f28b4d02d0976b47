"""Whatever the loss, neither a filler nor `balance_steps` changes a step's gradient."""

import shutil
from dataclasses import dataclass, field

import numpy as np
import pytest
from support.data import as_pairs, text_rows
from support.lab import FRAMEWORKS, Lab


def watch(note):
    """Record each step's gradient. A row that says BAD fails as its batch is built, as one with a lost video does."""
    import functools
    import os

    import torch
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer

    from trainfeed.errors import VideoError
    from trainfeed.rows.samples import Samples

    step, train = AcceleratedOptimizer.step, transformers.Trainer.train

    def note_gradient(optimizer, *args, **kwargs):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        note(torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]).numpy())
        return step(optimizer, *args, **kwargs)

    def fetch_or_fail(samples, fetch, position):
        sample = fetch(samples, position)
        if "33, 32, 35" in str(sample) or "BAD" in str(sample):  # its tokens, or its text
            raise VideoError("It is gone.", "gone.mp4")
        return sample

    def train_with_bad_rows(trainer, *args, **kwargs):
        for kind in (*Samples.__subclasses__(), Samples):
            kind.fetch = functools.partialmethod(fetch_or_fail, kind.fetch)
        for model in (getattr(trainer, name, None) for name in ("ref_model", "teacher_model")):
            if isinstance(model, torch.nn.Module):  # one that equals the model gives some losses no gradient
                for weight in model.parameters():
                    weight.data *= 1.5
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):  # a value head has one
                module.p = 0.0
        if os.environ.get("OWN_LOSS"):  # it reads every token, goes round the model's outputs, and divides 0 by 0

            def own_loss(outputs, labels, num_items_in_batch, **_):
                count, head = (labels != -100).sum(), trainer.model.get_output_embeddings().weight
                return (outputs["logits"].square().mean() + head.square().sum()) * count / count

            trainer.compute_loss_func = own_loss
        if losses := os.environ.get("DPO_LOSSES", "").split():  # one an epoch, to save starting a run for each

            class NextLoss(transformers.TrainerCallback):
                def on_epoch_begin(self, *args, **kwargs):
                    trainer.loss_type = [losses.pop(0)]

            trainer.add_callback(NextLoss())
        return train(trainer, *args, **kwargs)

    AcceleratedOptimizer.step, transformers.Trainer.train = note_gradient, train_with_bad_rows


@dataclass
class Case:
    framework: str
    arguments: dict = field(default_factory=dict)
    rows: str = "chat"
    action: str = "sft"
    moe: bool = False
    env: dict | None = None
    in_ci: bool = False

    @property
    def has_fillers(self):
        return self.rows in ("chat", "text") and self.action != "rlhf"


def lf(rows="chat", moe=False, in_ci=False, env=None, **arguments):
    return Case("llamafactory", arguments, rows, moe=moe, in_ci=in_ci, env=env)


def swift(rows="chat", action="sft", moe=False, in_ci=False, env=None, **arguments):
    return Case("swift", arguments, rows, action, moe, env, in_ci)


def rlhf(kind, rows="pairs", **arguments):
    return swift(rows, "rlhf", rlhf_type=kind, **arguments)


SWIFT_DPO = "sigmoid hinge ipo exo_pair nca_pair robust sppo_hard aot aot_unpaired apo_zero apo_down discopop sft"
CASES = {
    "lf-sft": lf(),
    "lf-asft": lf(use_asft_loss=True, in_ci=True),
    "lf-dft": lf(use_dft_loss=True),
    "lf-eaft": lf(use_eaft_loss=True),
    "lf-smoothing": lf(label_smoothing_factor=0.1),
    "lf-own-tokens": lf(average_tokens_across_devices=False),
    "lf-own-loss": lf(env={"OWN_LOSS": "1"}, in_ci=True),
    "lf-pt": lf("text", stage="pt", packing=False, in_ci=True),
    "lf-packing": lf(packing=True, cutoff_len=80),
    "lf-neat-packing": lf(neat_packing=True, cutoff_len=80),
    "lf-router": lf(moe=True, moe_aux_loss_coef=1.0, in_ci=True),
    "lf-lora-checkpointing": lf(finetuning_type="lora", disable_gradient_checkpointing=False),
    "lf-dpo-ftx": lf("pairs", stage="dpo", pref_ftx=0.5, dpo_label_smoothing=0.1, ld_alpha=0.5, in_ci=True),
    "lf-dpo-bco": lf("pairs", stage="dpo", pref_bco_weight=0.5),
    **{
        f"lf-dpo-{loss}": lf("pairs", stage="dpo", pref_loss=loss)
        for loss in ("sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo")
    },
    "lf-kto": lf("votes", stage="kto", pref_ftx=0.5),
    "lf-rm": lf("pairs", stage="rm"),
    "swift-sft": swift(),
    "swift-pt": swift("text", "pt", system=None),
    "swift-cross-entropy": swift(loss_type="cross_entropy"),
    "swift-loss-scale": swift(loss_scale="last_round+hermes+ignore_empty_think"),
    "swift-loss-scale-react": swift(loss_scale="react"),
    "swift-loss-scale-all": swift(loss_scale="all"),
    "swift-dft": swift(enable_dft_loss=True),
    "swift-channel": swift(enable_channel_loss=True),
    "swift-all-logits": swift(use_logits_to_keep=False),
    "swift-padding-free": swift(padding_free=True),
    "swift-smoothing": swift(label_smoothing_factor=0.1, in_ci=True),
    "swift-own-tokens": swift(average_tokens_across_devices=False),
    "swift-router": swift(moe=True, router_aux_loss_coef=1.0, in_ci=True),
    "swift-router-dft": swift(moe=True, router_aux_loss_coef=1.0, enable_dft_loss=True, padding_free=True),
    "swift-seq-cls": swift("classes", task_type="seq_cls", num_labels=2, in_ci=True),
    "swift-regression": swift("scores", task_type="seq_cls", num_labels=1, problem_type="regression"),
    "swift-infonce": swift("triples", task_type="embedding", loss_type="infonce"),
    **{
        f"swift-{loss}": swift("scored pairs", task_type="embedding", loss_type=loss)
        for loss in ("cosine_similarity", "contrastive", "online_contrastive")
    },
    **{
        f"swift-{loss}": swift("triples", task_type="reranker", loss_type=loss)
        for loss in ("pointwise_reranker", "listwise_reranker")
    },
    "swift-dpo": rlhf("dpo", env={"DPO_LOSSES": SWIFT_DPO}, num_train_epochs=len(SWIFT_DPO.split())),
    "swift-dpo-rpo": rlhf("dpo", rpo_alpha=0.5, ld_alpha=0.5, label_smoothing=0.1, in_ci=True),
    "swift-orpo": rlhf("orpo"),
    "swift-simpo": rlhf("simpo"),
    "swift-cpo": rlhf("cpo"),
    "swift-rm": rlhf("rm", center_rewards_coefficient=0.1),
    "swift-kto": rlhf("kto", "votes", loss_type="apo_zero_unpaired"),
}
ON_TWO_RANKS = ["lf-dft", "lf-smoothing", "lf-own-tokens", "lf-rm", "swift-router", "swift-own-tokens", "swift-seq-cls"]


def make_rows(framework, kind, questions):
    rows = []
    for question in questions.split():
        asked = [{"role": "user", "content": question}]
        chat = {"messages": [*asked, {"role": "assistant", "content": "R1R" + question[3::2]}]}
        near, far = ([[{"role": "assistant", "content": text}]] for text in ("near", "far"))
        plain = {"messages": [{"role": "assistant", "content": question * 3}]}
        forms = {
            "chat": chat,
            "text": plain if framework == "swift" else {"text": question * 3},
            "pairs": as_pairs(framework, [chat])[0],
            "votes": {**chat, "label": question == "one"},
            "classes": {"messages": asked, "label": int(question == "one")},
            "scores": {"messages": asked, "label": float(question == "one")},
            "scored pairs": {"messages": asked, "positive_messages": near, "label": 1.0},
            "triples": {"messages": asked, "positive_messages": near, "negative_messages": far},
        }
        rows.append(forms[kind])
    return rows


@pytest.fixture(scope="session")
def moe_model(model, tmp_path_factory):
    import torch
    import transformers

    folder = shutil.copytree(model("text", False), tmp_path_factory.mktemp("moe") / "model")
    dense = transformers.AutoConfig.from_pretrained(folder)
    names = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = {name: getattr(dense, name) for name in names}
    config = transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2)
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    return str(folder)


def train(name, questions, ranks, request, settings=None, **arguments):
    """Train at a learning rate of 0, so that all steps start from the same weights."""
    case = CASES[name]
    folder = request.getfixturevalue("tmp_path_factory").mktemp("loss")
    lab = Lab(case.framework, folder, request.getfixturevalue("model"))
    lab.probe(watch)
    arguments.update(case.arguments, learning_rate=0.0, max_grad_norm=1e9, dataloader_num_workers=0)
    arguments.update(lf={"disable_shuffling": True}, swift={"train_dataloader_shuffle": False})
    arguments["swift"].update(dataset_shuffle=False, dataloader_drop_last=False, lazy_tokenize=True)
    if case.moe:
        moe = request.getfixturevalue("moe_model")
        arguments["lf"].update(model_name_or_path=moe)
        arguments["swift"].update(model=moe, model_type="qwen3_moe")
    rows, plant = make_rows(lab.framework, case.rows, questions), {"no_flash_attention": "padding_free" in arguments}
    return lab.train(rows, {"max_bad_rows": 100, **(settings or {})}, ranks, case.action, case.env, plant, **arguments)


def gradients(name, questions, ranks, request, **arguments):
    """Return the gradient of each step."""
    run = train(name, questions, ranks, request, **arguments)
    steps = run.lines("steps")
    assert [action for (action,) in run.ledger("action")].count("skipped") >= questions.count("BAD")
    assert len(steps) == 2 * CASES[name].arguments.get("num_train_epochs", 1)
    return run.notes[: len(steps)]


def assert_same(with_filler, without):
    assert np.isfinite(with_filler).all()
    assert np.abs(without).max() > 0
    np.testing.assert_allclose(with_filler, without, rtol=0, atol=1e-4 * np.abs(without).max())


def marked(name, in_ci):
    marks = [pytest.mark.e2e, getattr(pytest.mark, CASES[name].framework)]
    return pytest.param(name, marks=marks if in_ci else [*marks, pytest.mark.slow])


@pytest.mark.parametrize(
    "name", [marked(name, case.in_ci) for name, case in CASES.items() if case.framework in FRAMEWORKS]
)
def test_a_filler_adds_nothing(name, request):
    if CASES[name].has_fillers:  # one beside real rows, and a whole batch of them
        batch, questions = 3, "one two BAD  BAD BAD BAD  one two"
    elif name in ("swift-orpo", "swift-simpo", "swift-cpo", "swift-rm"):  # they always shuffle
        batch, questions = 1, "one one one BAD"
    else:  # a loss over the whole batch may get a repeat beside real rows
        batch, questions = 2, "one two  BAD BAD  one two  one two"
    if "packing" in name:  # two rows fill a pack
        questions = " ".join(f"{question} {question}" for question in questions.split())
    steps = gradients(name, questions, 1, request, per_device_train_batch_size=batch, gradient_accumulation_steps=2)
    for with_fillers, without in zip(steps[::2], steps[1::2], strict=True):
        assert_same(with_fillers, without)


@pytest.mark.parametrize("name", [marked(name, False) for name in ON_TWO_RANKS if CASES[name].framework in FRAMEWORKS])
def test_a_rank_with_only_a_filler_adds_nothing(name, request):
    with_filler, without = gradients(name, "one BAD  one one", 2, request)
    if name == "lf-smoothing":  # its loss is a sum over the ranks
        without = without / 2
    assert_same(with_filler, without)


# What `balance_steps` may move, and whether to another rank. None: it is refused.
MOVES = {
    **dict.fromkeys(["lf-dft", "lf-eaft", "swift-sft", "swift-cross-entropy", "swift-dft"], ("samples", True)),
    **dict.fromkeys(["swift-loss-scale", "swift-padding-free"], ("samples", True)),
    **dict.fromkeys(["lf-sft", "lf-pt", "lf-smoothing", "lf-router", "lf-dpo-ftx", "lf-rm"], ("batches", True)),
    **dict.fromkeys(["swift-smoothing", "swift-router", "swift-seq-cls", "swift-dpo-rpo"], ("batches", True)),
    **dict.fromkeys(["swift-orpo", "swift-simpo", "swift-rm"], ("batches", True)),
    **dict.fromkeys(["lf-asft", "lf-own-tokens"], ("batches", False)),
    "swift-own-tokens": ("samples", False),
    **dict.fromkeys(["lf-own-loss", "lf-kto", "lf-dpo-bco", "swift-kto", "swift-infonce"]),
}


@pytest.mark.parametrize("name", [marked(name, False) for name in MOVES if CASES[name].framework in FRAMEWORKS])
def test_balance_steps_leaves_the_gradient_as_it_is_or_is_refused(name, request):
    # A whole step with a bad row, and a short one with an odd row out.
    sizes = [40, 2, 30, 4, 6, 1, 9, 3, 25, 5, 35, 0, 20, 1, 2, 3, 30, 4, 8]
    questions = " ".join("one" + "x" * size if size else "BAD" for size in sizes)
    step = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "include_num_input_tokens_seen": True}
    on = train(name, questions, 2, request, {"balance_steps": True}, ok=MOVES[name] is not None, **step)
    if MOVES[name] is None:
        assert "balance_steps cannot apply, because" in on.log
        return
    balance = on.summary["plan"]["balance"]
    assert (balance["moves"], balance["crosses_ranks"]) == MOVES[name]
    off = train(name, questions, 2, request, **step)
    assert [str(batch) for batch in on.batches()] != [str(batch) for batch in off.batches()]
    for arranged, stock in zip(on.notes, off.notes, strict=True):
        assert_same(arranged, stock)


@pytest.mark.llamafactory
def test_asft_on_two_ranks_with_an_odd_row_out(lab):
    # At a rate of 0 every step starts from the same weights.
    rows, arguments = text_rows(5), {"use_asft_loss": True, "disable_shuffling": True, "learning_rate": 0.0}
    two = lab.train(rows, True, 2, max_grad_norm=1e9, **arguments)
    alone = lab.train(rows[4:], max_grad_norm=1e9, **arguments)
    assert two.trained() == dict.fromkeys(range(5), 1)
    assert two.logged("grad_norm")[2] == pytest.approx(alone.logged("grad_norm")[0], rel=1e-4)
    assert two.losses[2] == pytest.approx(alone.losses[0], rel=1e-4)
