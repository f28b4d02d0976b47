"""The loader's own options, and those that trainfeed chooses."""

import re
from collections import Counter

import pytest
from support.clips import encode
from support.data import text_rows, video_rows

# 7 rows make an epoch of 4 steps, so step 6 is in the middle of the second.
EPOCHS = {"per_device_train_batch_size": 2, "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 2}


def order(run):
    return list(run.rows_by_step().values())


def note_each_start_of_workers(note):
    from torch.utils.data import DataLoader

    original = DataLoader._get_iterator

    def start(loader):
        note((loader.num_workers, loader.prefetch_factor))
        return original(loader)

    DataLoader._get_iterator = start


@pytest.mark.slow("swift")
def test_persistent_workers_get_each_epoch_s_order_and_resume(lab):
    # With dropout, the losses also show whether starting the workers moved the random generator.
    arguments = {**EPOCHS, "lf": {"finetuning_type": "lora"}, "swift": {"tuner_type": "lora"}, "lora_dropout": 0.5}
    arguments.update(dataloader_num_workers=1, learning_rate=0.05)
    lab.probe(note_each_start_of_workers)
    fresh, kept = (lab.train(text_rows(7), dataloader_persistent_workers=keep, **arguments) for keep in (False, True))
    assert (len(fresh.notes), len(kept.notes)) == (3, 1)
    assert [kept.trained(epoch=epoch) for epoch in (1, 2, 3)] == [Counter(range(7))] * 3
    assert order(kept) == order(fresh)
    assert order(kept)[:4] != order(kept)[4:8]

    arguments.update(dataloader_persistent_workers=True)
    for step in (4, 6):
        rest = lab.train(text_rows(7), resume_from_checkpoint=str(kept.output / f"checkpoint-{step}"), **arguments)
        assert order(rest) == order(kept)[step:]
        assert rest.losses == kept.losses[step:]


@pytest.mark.slow("swift")
def test_ignore_data_skip_starts_the_epoch_again(lab):
    unbroken = lab.train(text_rows(7), **EPOCHS)
    checkpoint = str(unbroken.output / "checkpoint-6")
    rest = lab.train(text_rows(7), resume_from_checkpoint=checkpoint, ignore_data_skip=True, **EPOCHS)
    assert "this epoch starts again from its first row" in rest.log
    assert list(rest.rows_by_step()) == [f"step {step}" for step in range(7, 13)]
    assert order(rest) == order(unbroken)[4:10]
    assert rest.summary["status"] == "finished"


def test_the_tuned_workers_and_prefetch_reach_the_loader(lab):
    rows = video_rows(encode(lab.folder / "short.mp4", indices=range(25)))
    lab.probe(note_each_start_of_workers)
    # An accumulation this deep needs a longer queue than either framework's default.
    tuned = lab.train(rows, gradient_accumulation_steps=99)
    workers, prefetch = map(int, re.search(r"Loader: (\d+) workers?, prefetch (\d+)", tuned.log).groups())
    assert tuned.notes == [(workers, prefetch)]
    assert workers >= 1
    assert prefetch > 2

    assert lab.train(rows, {"tune_loader": False}, gradient_accumulation_steps=99).notes != tuned.notes
