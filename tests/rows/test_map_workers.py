import os
import signal

import datasets
import multiprocess
import pyarrow
import pytest
import torch

from trainfeed import DataError, Settings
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


def run_map(function):
    with Session(Settings()) as session, traced_map.watching_workers(session, 2, RowCatalog(), "workers"):
        datasets.Dataset.from_dict({"number": [0, 1]}).map(function, num_proc=2)


def test_a_killed_worker_is_explained():
    with pytest.raises(DataError, match=r"was killed.*Lower workers"):
        run_map(lambda row: os.kill(os.getpid(), signal.SIGKILL) if row["number"] else None)


def test_a_worker_s_own_error_is_not_taken_for_a_kill():
    def fail(row):
        raise RuntimeError("its own error")

    with pytest.raises(RuntimeError, match="its own error"):
        run_map(fail)
