import multiprocessing
import os

import pyarrow
import torch

from trainfeed import machine, scratch
from trainfeed.preprocess import workers


def _pools():
    torch.set_num_threads(8)
    pyarrow.set_cpu_count(8)
    workers.settle()
    return torch.get_num_threads(), pyarrow.cpu_count(), machine.decoder_threads(), os.environ["TOKENIZERS_PARALLELISM"]


def test_a_worker_keeps_to_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 112)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    scratch.create()
    with workers.watched(56, None, "workers"), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(_pools) == (1, 1, 2, "false")
