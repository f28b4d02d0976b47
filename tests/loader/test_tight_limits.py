"""Default settings finish a run under a container's small /dev/shm and a low limit on open files."""

import re

import pytest
from support import limits
from support.clips import encode
from support.data import text_rows, video_row


def apply_limits(note):
    import os
    import shutil

    from support import limits
    from torch.utils.data import DataLoader

    limits.shrink_shared_memory(int(os.environ["SHARED_MB"]))
    limits.limit_open_files(int(os.environ["OPEN_FILES"]))
    original = DataLoader._get_iterator

    def start(loader):
        note((loader.num_workers, shutil.disk_usage("/dev/shm").total >> 20))
        return original(loader)

    DataLoader._get_iterator = start


def train(lab, shared_mb, open_files, long, text, plugin=True, ranks=1, **arguments):
    """A clip of 2 s comes first. Each of the `long` rows after it has 128 frames, which take 9 MiB as bytes."""
    limits.need_namespaces()
    short_clip = encode(lab.folder / "short.mp4", indices=range(4), fps=2)
    long_clip = encode(lab.folder / "long.mp4", indices=range(128), fps=2)
    rows = [video_row(0, short_clip), *(video_row(1 + number, long_clip) for number in range(long))]
    rows += [{**row, "videos": []} for row in text_rows(1 + long + text)[1 + long :]]
    lab.probe(apply_limits)
    environment = {"SHARED_MB": str(shared_mb), "OPEN_FILES": str(open_files), "FPS_MAX_FRAMES": "128"}
    run = lab.train(rows, plugin, ranks, env=environment, **arguments)
    assert run.trained() == dict.fromkeys(range(len(rows)), 1)
    assert {size for _, size in run.notes} == {shared_mb}
    assert run.notes[0][0] > 0, "the batches did not come from a worker"
    return run


@pytest.mark.slow("swift")
def test_a_batch_may_exceed_shared_memory_and_a_step_may_have_more_tensors_than_open_files(lab):
    held_out = lab.rows_file([video_row(0, lab.folder / "long.mp4")], "held")
    evaluation = {"eval_strategy": "epoch", "lf": {"eval_dataset": "held"}, "swift": {"val_dataset": str(held_out)}}
    cache = {"video_cache_dir": str(lab.folder / "cache")}
    run = train(lab, 8, 256, 1, 62, cache, gradient_accumulation_steps=64, **evaluation)
    assert set(run.trained("eval")) == {0}
    assert int(re.search(r"the heaviest batch takes about (\d+) MiB", run.log)[1]) == 9


@pytest.mark.slow
def test_long_clips_after_a_short_one_train_with_docker_s_shared_memory(lab):
    train(lab, 64, 1024, 15, 0, gradient_accumulation_steps=8)


@pytest.mark.slow
def test_a_deep_accumulation_trains_with_the_usual_limit_on_open_files(lab):
    train(lab, 1024, 1024, 0, 383, gradient_accumulation_steps=128)


@pytest.mark.slow
def test_a_stream_on_two_ranks_trains_under_both_limits(lab):
    stream = {"streaming": True, "max_steps": 1, "dataloader_num_workers": 1}
    train(lab, 8, 256, 2, 125, ranks=2, gradient_accumulation_steps=64, **stream)
