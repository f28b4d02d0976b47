import os

import multiprocess
import pyarrow
import torch

from trainfeed import Settings
from trainfeed.rows.preprocessing import traced_map
from trainfeed.rows.row_ids import RowCatalog
from trainfeed.runtime import machine
from trainfeed.runtime.session import Session


def test_a_worker_keeps_to_its_share_of_the_cores(monkeypatch):
    def pools():
        threads = Session.current().decoder_threads()
        return torch.get_num_threads(), pyarrow.cpu_count(), threads, os.environ["TOKENIZERS_PARALLELISM"]

    monkeypatch.setattr(machine, "own_cores", lambda: set(range(112)))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    own = torch.get_num_threads(), pyarrow.cpu_count()
    torch.set_num_threads(8)
    pyarrow.set_cpu_count(8)
    with Session(Settings()) as session, traced_map.watching_workers(session, 56, RowCatalog(), "workers"):
        receiving, sending = multiprocess.Pipe()
        multiprocess.get_context("fork").Process(target=lambda: sending.send(pools())).start()
        seen = receiving.recv()
    torch.set_num_threads(own[0])
    pyarrow.set_cpu_count(own[1])
    assert seen == (1, 1, 2, "false")
