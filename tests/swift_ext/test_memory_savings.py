"""Tests the memory that two patches save. They change no result, so no other test would notice their loss."""

import pytest
from support.clips import encode
from support.data import numbers_in, turns, video_rows

pytestmark = pytest.mark.swift


def note_the_positions_with_logits(note):
    from transformers import Qwen2ForCausalLM

    original = Qwen2ForCausalLM.__init__

    def build(model, *args, **kwargs):
        original(model, *args, **kwargs)
        model.lm_head.register_forward_hook(lambda head, inputs, logits: note(logits.shape[1]))

    Qwen2ForCausalLM.__init__ = build


def test_a_filler_does_not_undo_use_logits_to_keep(lab):
    rows = [{"messages": turns("q" * length, number)} for number, length in enumerate([100, 500, 100])]
    arguments = {"per_device_train_batch_size": 3, "max_length": 200, "lazy_tokenize": True, "num_train_epochs": 2}
    lab.probe(note_the_positions_with_logits)
    few, every = (lab.train(rows, use_logits_to_keep=keep, **arguments) for keep in (True, False))

    for batch in few.batches():
        assert sorted(map(numbers_in, batch["labels"])) == [[0], [2]]
    answer = int((few.batches()[0]["labels"] != -100).sum(axis=1).max())
    assert few.notes == [answer + 1] * 2
    assert min(every.notes) > 100
    assert few.losses == pytest.approx(every.losses, rel=1e-5)


def note_whether_the_collator_copies(note):
    from swift.template import Template

    original = Template.data_collator

    def collate(template, samples, **kwargs):
        own = [sample["pixel_values_videos"].data_ptr() for sample in samples]
        batch = original(template, samples, **kwargs)
        note((len(samples), batch["pixel_values_videos"].data_ptr() not in own))
        return batch

    Template.data_collator = collate


def test_a_batch_s_only_video_is_not_copied(lab):
    rows = video_rows(*[encode(lab.folder / "short.mp4", indices=range(25))] * 3)
    arguments = {"per_device_train_batch_size": 2, "dataloader_num_workers": 0}
    lab.probe(note_whether_the_collator_copies)
    ours, stock = (lab.train(rows, plugin, **arguments) for plugin in (True, None))
    assert set(ours.notes) == {(2, True), (1, False)}
    assert set(stock.notes) == {(2, True), (1, True)}
    assert [batch["pixel_values_videos"].shape for batch in ours.batches()] == [
        batch["pixel_values_videos"].shape for batch in stock.batches()
    ]
