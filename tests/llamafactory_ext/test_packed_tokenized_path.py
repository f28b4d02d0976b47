"""Tests that a tokenized_path of packs trains with and without trainfeed."""

import pytest
from support.data import turns

pytestmark = pytest.mark.llamafactory


def note_shares(note):
    from transformers import Trainer

    stock = Trainer.train

    def train(self, *args, **kwargs):
        note([pack.get("trainfeed_pack") for pack in self.train_dataset])
        return stock(self, *args, **kwargs)

    Trainer.train = train


@pytest.mark.stacks("old")
def test_stock_trains_on_our_packs_and_we_still_know_their_rows(lab):
    rows = lab.rows_file([{"messages": turns("q" * length, number)} for number, length in enumerate((70, 5, 20))])
    arguments = {"packing": True, "cutoff_len": 128, "per_device_train_batch_size": 2}
    arguments["tokenized_path"] = str(lab.folder / "tokens")
    lab.trainfeed("prepare", rows, **arguments)
    lab.probe(note_shares)
    stock, ours = lab.train(rows, None, **arguments), lab.train(rows, **arguments)
    assert stock.trained() == ours.trained() == {0: 1, 1: 1, 2: 1}
    [[[first], [third, second]]] = ours.notes
    assert [first[0] - second[0], third[0] - second[0]] == [65, 15] and first[1:] == [0, 0, 0]
