"""Tests properties of pre-training's packer on seeded inputs."""

import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from llamafactory_ext.data.pretraining import Packer
from trainfeed.rows.row_ids import ROW

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@seeded
@given(st.lists(st.integers(2, 40), min_size=1, max_size=30), st.integers(3, 20), st.integers(1, 9), st.booleans())
def test_packing_loses_no_token_whatever_the_batch_size(lengths, size, batch, adds_bos):
    tokens = itertools.count()
    documents = [{"input_ids": list(itertools.islice(tokens, length)), ROW: row} for row, length in enumerate(lengths)]
    tokenizer = SimpleNamespace(add_bos_token=adds_bos, bos_token_id=-1)
    processor = SimpleNamespace(tokenizer=tokenizer, data_args=SimpleNamespace(cutoff_len=size))
    packer = Packer(processor, len(documents))
    blocks = [block for at in range(0, len(documents), batch) for block in packer.pack(documents[at : at + batch])]
    assert blocks == Packer(processor, len(documents)).pack(documents)
    assert [token for block in blocks for token in block["input_ids"][adds_bos:]] == list(range(sum(lengths)))
    assert all(2 <= len(block["input_ids"]) <= size for block in blocks)
    assert all(len(block["input_ids"]) == size for block in blocks[:-2])
