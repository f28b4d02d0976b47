"""`balance_steps` in a real Trainer on real ranks: resuming, fillers, measuring as training goes, and refusals."""

import time
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from support import toy

from trainfeed import Settings
from trainfeed.balance import balancer
from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.balancer import Balance
from trainfeed.schedule.layout import Layout
from trainfeed.schedule.plan import Plan

ON = {"balance_steps": True, "max_bad_rows": 9}


@dataclass
class Rows(toy.Rows):
    """Gives rows of many lengths, with one label each."""

    fetch_s: float = 0.0

    def __getitem__(self, row):
        super().__getitem__(row)
        time.sleep(self.fetch_s)
        return {"input_ids": [row] * (1 + row * row % 23), "labels": [row]}

    def collate(self, samples):
        return super().collate([{**sample, "input_ids": sample["input_ids"][:1]} for sample in samples])


def rows_by_step(run):
    return {number: step["rows"] for number, step in run.steps.items()}


def first_rank(folder):
    return [step["rows"] for step in toy.json_lines(folder / "start0" / "rank0.jsonl")]


def weights(run):
    from safetensors.torch import load_file

    return load_file(run.checkpoint / "model.safetensors")["weight"]


def test_steps_fillers_and_resumes_are_those_of_a_run_without_it(tmp_path):
    """The second start has other ranks and another batch, so its first step has empty places."""
    runs = {}
    for name, settings in (("on", ON), ("off", {"max_bad_rows": 9})):
        rows, arguments = Rows(47, {4: [1, 2], 9: [1]}), {"num_train_epochs": 2, "settings": settings}
        first = toy.train(tmp_path / name, rows, 2, 2, 2, stop_at=2, **arguments)
        runs[name] = first, toy.train(tmp_path / name, rows, 3, 1, 3, resume=first.checkpoint, stop_at=12, **arguments)
    for on, off in zip(runs["on"], runs["off"], strict=True):
        assert "balance_steps is on: whole batches move within a step" in on.log
        assert rows_by_step(on) == rows_by_step(off)
        torch.testing.assert_close(weights(on), weights(off), rtol=1e-5, atol=0)
    assert first_rank(tmp_path / "on") != first_rank(tmp_path / "off")
    first, rest = runs["on"]
    assert first.trained(1) + rest.trained(1) == Counter(set(range(47)) - {4, 9})
    assert rest.lines("epochs") == runs["off"][1].lines("epochs")


@pytest.mark.parametrize(("share", "workers"), [(100.0, 1), (1e-9, 0)])
def test_lengths_are_measured_in_stretches_and_no_row_depends_on_them(tmp_path, monkeypatch, share, workers):
    monkeypatch.setattr(balancer, "LONGEST_STRETCH_S", 0.1)
    monkeypatch.setattr(balancer, "SHORTEST_STRETCH_S", 0.01)
    monkeypatch.setattr(balancer, "MOST_TIME_SHARE", share)
    monkeypatch.setattr(balancer.Forecast, "saved", 200.0)
    arguments = {"num_train_epochs": 1, "dataloader_num_workers": workers}
    run = toy.train(tmp_path, Rows(40, fetch_s=0.02), 2, 1, 2, settings=ON, **arguments)
    assert run.trained(1) == Counter(range(40))
    assert (run.log.count("balance_steps measured") > 1) == (share > 1)


def test_only_the_samples_that_the_run_reaches_are_measured(tmp_path):
    assert "balance_steps measured 8 samples" in toy.train(tmp_path, Rows(99), 2, 1, 2, settings=ON, max_steps=2).log


def own_loss(trainer):
    trainer.compute_loss_func = lambda outputs, labels, num_items_in_batch: outputs["loss"]


def own_trainer(trainer):
    trainer.__class__ = type("Mine", (type(trainer),), {"compute_loss": lambda *_, **__: None})


def batch_norm(trainer):
    trainer.model.norm = torch.nn.BatchNorm1d(1)


class Untokenized(Rows):
    def __getitem__(self, row):
        return {"text": "a"}


@pytest.mark.parametrize(
    ("rows", "prepare", "reason"),
    [
        (Rows, own_loss, "cannot be sure that your compute_loss_func"),
        (Rows, own_trainer, "cannot be sure that Mine.compute_loss"),
        (Rows, batch_norm, "cannot be sure that a model with batch normalisation"),
        (Untokenized, None, "no sample of the dataset gives input_ids"),
    ],
)
def test_asking_for_it_where_it_cannot_apply_is_refused(tmp_path, rows, prepare, reason):
    run = toy.train(tmp_path, rows(8), 2, 1, 2, settings=ON, prepare=prepare, ok=False)
    assert "balance_steps cannot apply, because" in run.log
    assert reason in run.log


@pytest.mark.parametrize(
    ("shape", "rules", "is_on"),
    [
        ((1, 1, 8), BalanceRules("samples", ""), False),
        ((1, 2, 8), BalanceRules("samples", ""), True),
        ((1, 2, 8), BalanceRules("batches", ""), False),
        ((8, 1, 1), BalanceRules("samples", "", lockstep=True), False),
        ((8, 2, 1), BalanceRules("samples", ""), True),
        ((8, 1, 2), BalanceRules("batches", ""), True),
        ((8, 1, 2), BalanceRules("batches", "", crosses_ranks=False), False),
        ((8, 1, 2), BalanceRules("batches", "", crosses_ranks=False, lockstep=True), True),
        ((8, 1, 2), BalanceRules("nothing", ""), False),
    ],
)
def test_by_default_it_is_on_with_media_where_an_arrangement_can_be_faster(shape, rules, is_on):
    layout = Layout(99, *shape[:2], False)
    plan = Plan(layout, layout.batches, *shape, 1)
    with_media, text = (Balance.decide(Settings(), rules, plan, has_media) for has_media in (True, False))
    assert with_media.is_on == is_on
    assert with_media.describe()[0].startswith("balance_steps is on" if is_on else "balance_steps is off, because")
    assert (text.is_on, text.describe()) == (False, [])
    assert (with_media.would_help, text.would_help) == (False, is_on)
