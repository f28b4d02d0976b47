"""Tensors on their way from a real loader worker to the main process."""

import pickle
import resource
from multiprocessing.reduction import ForkingPickler

import datasets
import psutil
import pytest
import torch
from support import toy
from torch.utils.data import DataLoader

import trainfeed
from trainfeed.reading import uint8
from trainfeed.runtime.batch_transfer import SPARE_FILES
from trainfeed.runtime.session import Session
from trainfeed.settings import Settings


def from_a_worker(make, count=1, **options):
    with Session(Settings()):
        return list(DataLoader(range(count), batch_size=None, collate_fn=make, num_workers=1, timeout=60, **options))


def awkward_tensors(_=None):
    grid = torch.arange(24.0).reshape(2, 3, 4)
    frames = uint8.allocate_shared(24)
    frames[:] = range(24)
    return {
        "permuted": grid.permute(2, 0, 1),
        "slice": grid[1, :, 1::2],
        "expanded": torch.arange(3).expand(5, 3),
        "bfloat16": grid.bfloat16(),
        "bool": grid > 3,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 3),
        "frames": uint8.as_tensor(frames.reshape(2, 3, 4)).permute(0, 2, 1),
    }


def leave_few_files(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 16,) * 2)


def forbid_large_files(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4))


@pytest.mark.contract
@pytest.mark.parametrize("limit", [None, leave_few_files, forbid_large_files])
def test_tensors_arrive_equal_and_hold_no_file_open(limit):
    expected, open_before = awkward_tensors(), psutil.Process().num_fds()
    batches = from_a_worker(awkward_tensors, 40, prefetch_factor=40, worker_init_fn=limit)
    assert psutil.Process().num_fds() < open_before + 20
    assert len(batches) == 40
    for batch in batches:
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    batches[0]["permuted"] += 1
    assert torch.equal(pickle.loads(ForkingPickler.dumps(batches[0]["permuted"])), expected["permuted"] + 1)


def leave_a_hundred_files(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100,) * 2)


@pytest.mark.parametrize("kind", ["tensors that the main process has not taken yet", "frames in shared memory"])
def test_a_worker_that_runs_far_ahead_can_still_open_videos(kind):
    def run_ahead(_):
        held = [
            uint8.allocate_shared(8) if "frames" in kind else ForkingPickler.dumps(torch.ones(2)) for _ in range(300)
        ]
        return len(held), resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds()

    [(held, free_files)] = from_a_worker(run_ahead, worker_init_fn=leave_a_hundred_files)
    assert held == 300
    assert free_files >= SPARE_FILES - 2


def test_cached_frames_are_read_when_open_files_run_short():
    gathered = from_a_worker(
        lambda _: bytes(uint8.gather_shared([memoryview(b"ab")], 2)), worker_init_fn=leave_few_files
    )
    assert gathered == [b"ab"]


def test_a_view_travels_without_the_rest_of_its_storage():
    whole = torch.arange(10**6)
    (part,) = from_a_worker(lambda _: whole[10:13])
    assert (part.tolist(), part.untyped_storage().nbytes()) == ([10, 11, 12], 24)


@pytest.mark.contract
def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match=r"(?s)dataloader_num_workers: 0.*cannot pickle 'generator'"):
        from_a_worker(lambda _: {"rows": (row for row in ())})


def test_no_workers_are_added_for_batches_that_cannot_be_pickled(tmp_path):
    def add_a_generator(trainer):
        collate = trainer.data_collator
        trainer.train_dataset = datasets.Dataset.from_list([{"input_ids": [0], "labels": [0], "videos": ["v"]}])
        trainer.data_collator = lambda samples: {**collate(samples), "extra": (row for row in ())}
        trainer.model.register_forward_pre_hook(lambda _, args, kwargs: kwargs.pop("extra") and None, with_kwargs=True)
        trainer.args.remove_unused_columns = False
        trainfeed.attach(trainer, tune_loader=True, timing=False)

    run = toy.train(tmp_path, toy.Rows(1), prepare=add_a_generator, num_train_epochs=1)
    assert "Loader: 0 workers" in run.log
    assert run.trained(1) == {0: 1}
