"""How often a run decodes a video that several rows, generations or workers want."""

from collections import Counter

import pytest
from support.clips import encode
from support.data import barcodes_in, video_rows
from support.engines import IN_ORDER


def note_each_decode(note):
    import os
    import time

    from trainfeed.reading.cache import shared_reads
    from trainfeed.video.open_video import Video

    original = Video.read
    if "AS_IF_LARGE" in os.environ:
        shared_reads.MAX_BYTES = 0

    def read(video, *args):
        note(os.path.basename(video.source.name))
        time.sleep(float(os.environ.get("DECODE_S", 0)))
        return original(video, *args)

    Video.read = read


@pytest.fixture
def videos(lab):
    lab.probe(note_each_decode)
    return [encode(lab.folder / f"{n}.mp4", indices=range(100 * n, 100 * n + 25)) for n in range(4)]


@pytest.mark.swift
@pytest.mark.every_stack
def test_grpo_decodes_each_prompt_s_video_once(lab, videos):
    """Two prompts a round, for three generations, two iterations, a reference model and evaluation."""
    rows = [{"messages": row["messages"][:1], "videos": row["videos"]} for row in video_rows(*videos)]
    arguments = {"rlhf_type": "grpo", "reward_funcs": "repetition", "num_generations": 3, "max_completion_length": 2}
    arguments.update(per_device_train_batch_size=3, gradient_accumulation_steps=2, num_iterations=2, beta=0.1)
    arguments.update(val_dataset=str(lab.rows_file(rows[2:], "val")), per_device_eval_batch_size=6)
    run = lab.train(rows[:2], action="rlhf", env={"AS_IF_LARGE": "1"}, eval_strategy="steps", eval_steps=2, **arguments)
    assert (len(run.lines("steps")), len(run.logged("eval_loss"))) == (2, 1)
    assert Counter(run.notes) == {video.name: 1 for video in videos}


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_rows_close_together_share_a_read(lab, videos, workers):
    order = [0, 0, 1, 1, 0, 1]
    env = {"DECODE_S": str(2 * (workers - 1))}  # so that the second worker comes while the first still reads
    run = lab.train(video_rows(*(videos[n] for n in order)), env=env, dataloader_num_workers=workers, **IN_ORDER)
    assert Counter(run.notes) == {"0.mp4": 1, "1.mp4": 1}
    assert [barcodes_in(batch)[0][0] for batch in run.batches()] == [100 * n for n in order]
    assert sum(read["shared"] for read in run.lines("videos")) == 4
