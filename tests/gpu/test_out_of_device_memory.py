"""An allocation that really fails on the device."""

import re

import pytest
import torch
from support.greedy import greedy_trainer


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_error_keeps_its_type_so_that_a_smaller_batch_can_still_be_found(device, tmp_path):
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError) as raised:
        greedy_trainer(device, tmp_path / "fixed").train()
    assert re.search(
        r"(?s)ran out of memory in step 1, on a batch of 6 tokens.*row 2 of .*: 3 tokens", str(raised.value)
    )
    assert greedy_trainer(device, tmp_path / "found", auto_find_batch_size=True).train().global_step == 6
