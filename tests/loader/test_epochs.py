"""Every row once per epoch, judged by the labels that reach the model."""

import json
from collections import Counter

import numpy as np
import pytest
from support.data import text_rows, turns
from support.lab import TRANSFORMERS

pytestmark = [pytest.mark.every_stack, pytest.mark.stacks("old")]


def once(count):
    return Counter(range(count))


@pytest.mark.stacks("oldest")
def test_605_rows_take_100_steps_and_save_every_10(lab):
    arguments = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 4, "num_train_epochs": 10}
    arguments.update(save_strategy="epoch", save_only_model=True)
    run = lab.train(text_rows(605), **arguments)
    assert run.checkpoints == list(range(10, 101, 10)) == run.summary["plan"]["saves"]
    assert all(run.trained(epoch=epoch) == once(605) for epoch in range(1, 11))
    assert "10 steps an epoch; the last has 29 samples" in run.log
    assert "Epoch 10: 605 rows trained" in run.log
    stored = json.loads((run.output / "checkpoint-30" / "trainfeed_plan.json").read_text())
    assert (stored["epoch"], stored["ends_epoch"], stored["plan"]["total_steps"]) == (3, True, 100)
    if TRANSFORMERS < (4, 52):
        stock = lab.train(text_rows(605), None, **arguments)
        assert len(stock.losses) == 90
        assert stock.trained().total() < 6050


@pytest.mark.parametrize("ranks", [1, 2])
def test_text_losses_are_the_same_with_and_without(lab, ranks):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    ours, stock = (lab.train(text_rows(16), plugin, ranks, **arguments) for plugin in (True, None))
    assert len(ours.losses) == 16 // 2 // ranks
    assert ours.losses == pytest.approx(stock.losses, rel=1e-6)  # label_logits adds up in another order
    assert "trainfeed" not in stock.log.replace("trainfeed-tests", "")
    assert not (stock.output / "trainfeed").exists()


def test_two_ranks_neither_lose_nor_repeat_a_row(lab):
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    ours, stock = (lab.train(text_rows(13), plugin, 2, **arguments) for plugin in (True, None))
    assert ours.trained(epoch=1) == ours.trained(epoch=2) == once(13)
    assert np.isfinite(ours.losses).all()
    if lab.is_swift:
        assert len(stock.trained()) == 12
    else:
        assert stock.trained(epoch=1).total() == 16


def test_fewer_rows_than_ranks_train_as_on_one_rank(lab):
    arguments = {"num_train_epochs": 3, "save_strategy": "epoch", "max_grad_norm": 0, "optim": "sgd"}
    two, one = (lab.train(text_rows(1), True, ranks, **arguments) for ranks in (2, 1))
    assert two.trained() == {0: 3}
    assert two.losses == pytest.approx(one.losses, abs=1e-3)
    for name, weight in one.weights().items():
        np.testing.assert_allclose(two.weights()[name], weight, atol=1e-6)


def test_an_epoch_of_no_steps_is_refused(lab):
    arguments = {"per_device_train_batch_size": 16, "dataloader_drop_last": True, "max_steps": 5}
    refused = lab.train(text_rows(10), ok=False, **arguments)
    assert "10 samples cannot fill 1 rank x batch 16" in refused.log
    assert not lab.train(text_rows(10), None, ok=None, **arguments).batches()
    assert lab.train(text_rows(10), {"drop_last": False}, **arguments).trained(epoch=1) == once(10)


def test_drop_last_names_the_rows_that_it_costs(lab):
    run = lab.train(text_rows(11), True, 2, per_device_train_batch_size=2, dataloader_drop_last=True)
    missing = sorted(set(range(11)) - set(run.trained()))
    assert "drop_last costs 3 samples an epoch" in run.log
    assert run.ledger("row", "action", "reason", "epoch") == [(row + 1, "dropped", "drop_last", 1) for row in missing]


def test_epoch_saves_work_beside_save_steps(lab):
    arguments = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 6, "save_only_model": True}
    run = lab.train(text_rows(7), {"save_every_epochs": 0.5}, **arguments)
    assert run.checkpoints == [4, 6, 7, 11, 12, 14] == run.summary["plan"]["saves"]


def test_stop_iteration_cannot_pass_for_the_end_of_an_epoch(lab):
    arguments = {"plant": {"stop_iteration_at": 4}, "dataloader_num_workers": 0}
    assert len(lab.train(text_rows(8), None, **arguments).batches()) < 8
    run = lab.train(text_rows(8), ok=False, **arguments)
    assert "The collator failed on row" in run.log
    assert run.summary["status"] == "failed"


def test_evaluation_counts_each_row_once(lab):
    lab.rows_file(text_rows(5), "held")
    arguments = {"eval_strategy": "epoch", "learning_rate": 0, "per_device_eval_batch_size": 1}
    arguments.update(lf={"eval_dataset": "held"}, swift={"val_dataset": str(lab.folder / "data" / "held.jsonl")})
    two, one = lab.train(text_rows(2), True, 2, **arguments), lab.train(text_rows(2), None, **arguments)
    assert two.trained("eval").keys() == set(range(5))
    assert len(set(two.trained("eval").values())) == 1
    assert two.logged("eval_loss")[0] == pytest.approx(one.logged("eval_loss")[0], abs=1e-3)


def test_the_ledger_names_rows_dropped_and_cut_in_preprocessing(lab):
    rows = text_rows(6)
    rows[1] = {"messages": turns("long " * 200, 1)}
    rows[4] = {"messages": [{"role": "robot", "content": "?"}, *turns("q", 4)[1:]]}
    file = lab.rows_file(rows)
    file.write_text(file.read_text().replace("\n", "\n\n", 1))
    workers = {"lf": {"cutoff_len": 200, "preprocessing_num_workers": 2}}
    run = lab.train(file, swift={"max_length": 200, "truncation_strategy": "left", "dataset_num_proc": 2}, **workers)
    assert run.trained().keys() == {0, 1, 2, 3, 5}
    assert run.ledger("file", "row", "line", "action") == [(str(file), 2, 3, "cut"), (str(file), 5, 6, "dropped")]
    assert "6 rows in the files" in run.log


@pytest.mark.swift
def test_an_over_length_row_is_not_swapped_for_another(lab):
    rows = [*text_rows(5), {"messages": turns("long " * 200, 5)}]
    arguments = {"max_length": 200, "lazy_tokenize": True, "num_train_epochs": 2}
    assert lab.train(rows, None, **arguments).trained(epoch=1).total() == 6
    run = lab.train(rows, {"max_bad_rows": 0}, **arguments)
    assert run.trained(epoch=1) == run.trained(epoch=2) == once(5)
    assert run.ledger("row", "action", "epoch", "bad") == [(6, "skipped", 1, False), (6, "skipped", 2, False)]
    assert np.isfinite(run.losses).all()
