"""A loader of an unknown kind keeps its own sampler, and only its collator is guarded."""

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

from trainfeed import Settings
from trainfeed.errors import DataError, VideoError
from trainfeed.loader.framework import Framework
from trainfeed.loader.passthrough import PassthroughLoader
from trainfeed.runtime.session import Session


def items(error, prepare=lambda loader: loader):
    """Return the batches and metadata of four rows, of which the collator fails on the second."""

    def collate(samples):
        if any(sample["labels"] == [1] for sample in samples):
            raise error
        return {"labels": torch.tensor([sample["labels"] for sample in samples])}

    loader = prepare(DataLoader([{"labels": [row]} for row in range(4)], 2, collate_fn=collate))
    return list(PassthroughLoader(loader, Session(Settings()), Framework().provenance.event_queue, True).items(0))


@pytest.mark.parametrize("prepare", [lambda loader: loader, prepare_data_loader], ids=["plain", "accelerate"])
def test_a_bad_row_becomes_a_filler_and_an_event(prepare):
    loaded = items(VideoError("cannot be read"), prepare)
    assert [batch["labels"].ravel().tolist() for batch, _ in loaded] == [[0, -100], [2, 3]]
    assert [event.action for _, metadata in loaded for event in metadata.events] == ["skipped"]


def test_stop_iteration_cannot_pass_for_the_end_of_the_data():
    with pytest.raises(DataError, match="raised StopIteration"):
        items(StopIteration())
