"""With a plain `Trainer` and losses of each kind: what is recorded, and that nothing else changes."""

import os
from unittest import mock

import pandas
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import trainfeed

pytestmark = pytest.mark.contract
ROWS = [{"input_ids": [*range(5, 9 + n)], "labels": [-100] * 3 + [*range(8, 9 + n)]} for n in range(6)]


def collate(samples):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(one[name]) for one in samples], True, value)

    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}


def new_model(kind=transformers.Qwen2ForCausalLM, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    return kind(transformers.Qwen2Config(vocab_size=101, num_hidden_layers=1, pad_token_id=0, **sizes, **more))


@pytest.fixture(scope="module")
def alone():
    return [new_model()(**collate([row])).loss.item() for row in ROWS]


@mock.patch.dict(os.environ)  # transformers 4 keeps `bf16` in a variable, where later trainers find it
def train(folder, model, settings=None, rows=ROWS, collator=collate, **arguments):
    AcceleratorState._reset_state(True)
    common = {"per_device_train_batch_size": 3, "learning_rate": 0.0, "num_train_epochs": 1, "save_strategy": "no"}
    args = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **{**common, **arguments})
    trainer = transformers.Trainer(model, args, collator, rows)
    trainfeed.attach(trainer, **(settings or {}))
    trainer.train()
    path = folder / "trainfeed" / "row_losses"
    return pandas.read_parquet(path).sort_values("row") if any(path.glob("*")) else None


class CountingLogits(TorchDispatchMode):
    """Counts the new tensors that are as wide as the vocabulary."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += torch.is_tensor(result) and result.shape[-1:] == (101,) and not operator.is_view
        return result


@pytest.mark.parametrize("bf16", [False, True])
def test_recording_changes_no_weight_and_makes_no_copy_of_the_logits(tmp_path, bf16):
    results = []
    for is_on in (True, False):
        with CountingLogits() as logits:
            table = train(tmp_path, model := new_model(), {"row_losses": is_on}, learning_rate=0.1, bf16=bf16)
        assert (table is not None) == is_on  # and the second run has removed the first one's
        results.append((logits.count, [weight.tolist() for weight in model.parameters()]))
    assert results[0] == results[1] and results[0][0] > 0
    assert functional.cross_entropy.__code__.co_name == "cross_entropy"


def test_label_smoothing_records_the_plain_loss(tmp_path, alone):
    table = train(tmp_path, new_model(), label_smoothing_factor=0.3)
    assert table.loss.tolist() == pytest.approx(alone) and table.is_exact.all()


def own_loss(logits, labels, num_items_in_batch=None, **_):
    """A loss that does not call `cross_entropy`, as a kernel does not."""
    targets = labels[:, 1:]
    losses = -logits[:, :-1].log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0] * (targets >= 0)
    return losses.sum() / ((targets >= 0).sum() if num_items_in_batch is None else num_items_in_batch)


class Fused(transformers.Qwen2ForCausalLM):
    def forward(self, input_ids, labels, **options):
        loss = own_loss(super().forward(input_ids).logits, labels, options.get("num_items_in_batch"))
        return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fused_loss_gives_the_mean_of_the_batch_and_says_so(tmp_path, alone, capsys, batch):
    table = train(tmp_path, new_model(Fused), per_device_train_batch_size=batch, gradient_accumulation_steps=2)
    table["total"] = table.tokens * alone
    sums = table.groupby(["step", "batch"])[["total", "tokens"]].transform("sum")
    assert table.loss.tolist() == pytest.approx((sums.total / sums.tokens).tolist())
    assert table.is_exact.tolist() == [batch == 1] * 6
    assert ("cannot see the loss of each single row" in capsys.readouterr().err) == (batch > 1)
    assert ("could not be seen by itself" in (tmp_path / "trainfeed" / "report.html").read_text()) == (batch > 1)


def test_a_loss_that_takes_the_tokens_in_another_order_is_not_matched_to_the_wrong_rows(tmp_path, alone):
    def by_position(logits, labels, **_):
        return functional.cross_entropy(
            input=logits[:, :-1].transpose(0, 1).flatten(0, 1), target=labels.T[1:].flatten()
        )

    (model := new_model()).loss_function = by_position
    assert not train(tmp_path, model).is_exact.any()


def test_a_compiled_loss_is_compiled_no_more_often(tmp_path, alone):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    def mean_loss(logits, targets):
        return functional.cross_entropy(logits, targets)

    (model := new_model()).loss_function = lambda logits, labels, **_: mean_loss(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )
    table = train(tmp_path, model, per_device_train_batch_size=2)
    assert len(graphs) == 1 and table.loss.tolist() == pytest.approx(alone)


def test_a_classifier_s_rows_have_their_own_loss(tmp_path):
    rows = [{"input_ids": [5, 6, 7 + n], "labels": n % 3} for n in range(6)]
    model, collator = (
        new_model(transformers.Qwen2ForSequenceClassification, num_labels=3),
        transformers.default_data_collator,
    )
    expected = [model(**collator([row])).loss.item() for row in rows]
    assert train(tmp_path, model, rows=rows, collator=collator).loss.tolist() == pytest.approx(expected)
