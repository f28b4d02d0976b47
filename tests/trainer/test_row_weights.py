"""Each row gets the weight that it has in a plain mean, whatever evens out the ranks or shortens a step."""

import json

import numpy as np
import pytest
from support import toy
from support.data import as_pairs, text_rows

# One step of plain SGD at a rate of 1, so that a weight's change is its gradient.
SGD = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0, "max_grad_norm": 0, "save_strategy": "epoch"}


def note_the_gradient(note):
    import torch
    import transformers

    torch.nn.Dropout.forward = lambda _, values: values  # LLaMA-Factory's value head has one

    class Gradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            note(torch.cat([weight.grad.ravel() for weight in model.parameters() if weight.grad is not None]).numpy())

    transformers.trainer.DEFAULT_CALLBACKS.append(Gradient)


@pytest.mark.parametrize(
    ("stage", "rows", "batch"),
    [
        ("dpo", 3, 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("dpo", 3, 1), ("rm", 3, 2), ("rm", 4, 3)]),
    ],
)
def test_a_pair_that_evens_out_the_ranks_has_no_weight_in_training_or_evaluation(lab, stage, rows, batch):
    pairs = as_pairs(lab.framework, text_rows(rows))
    held = lab.rows_file(pairs, "held")
    arguments = {**SGD, "learning_rate": 0.01, "action": "rlhf", "eval_strategy": "epoch", "save_strategy": "no"}
    arguments.update(lf={"stage": stage, "eval_dataset": "held"}, swift={"rlhf_type": stage, "val_dataset": str(held)})
    lab.probe(note_the_gradient)
    passes = -(-rows // (2 * batch))
    sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
    two = lab.train(pairs, True, 2, gradient_accumulation_steps=passes, **sizes, **arguments)
    one = lab.train(pairs, None, per_device_train_batch_size=rows, per_device_eval_batch_size=1, **arguments)
    assert np.abs(one.notes[0]).max() > 0
    np.testing.assert_allclose(two.notes[0], one.notes[0], rtol=0, atol=1e-4 * np.abs(one.notes[0]).max())
    for name in ("eval_loss", "eval_accuracy"):
        assert two.logged(name) == pytest.approx(one.logged(name), rel=1e-4)
    assert one.logged("eval_loss")
    assert not two.lines("rows")


def test_kto_repeats_no_row_to_even_out_the_ranks(lab):
    rows = [{**row, "label": bool(number % 2)} for number, row in enumerate(text_rows(7))]
    stage = {"lf": {"stage": "kto"}, "swift": {"rlhf_type": "kto"}}
    run = lab.train(rows, True, 2, "rlhf", per_device_train_batch_size=2, **stage)
    assert run.trained(key="completion_labels" if lab.is_swift else "labels") == dict.fromkeys(range(7), 1)
    assert np.isfinite(run.losses).all()


@pytest.mark.stacks("oldest", "old", "newest")
def test_a_short_last_step_has_the_weight_of_a_full_one(tmp_path):
    def prepare(trainer):
        trainer.model.weight.register_hook(lambda gradient: print("gradient", json.dumps(gradient.sum().item())))

    run = toy.train(tmp_path, toy.Rows(5), 1, 1, 4, prepare=prepare, num_train_epochs=1)
    assert [float(line.split()[1]) for line in run.log.splitlines() if line.startswith("gradient")] == [*[0.25] * 4, 1]
