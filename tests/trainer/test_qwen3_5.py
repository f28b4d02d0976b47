"""Qwen3.5 has the features of Qwen3-VL."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import engines
from support.clips import encode, read_barcode
from support.data import barcodes_in, times_in, video_rows, videos_in
from support.engines import IN_ORDER, TOWER_TRAINED, assert_same_weights, merged, rows_of_steps
from support.lab import once_per_framework
from support.shown import show

FPS, LIMIT = 10, 160
FITTED = {"kind": "qwen35", "lf": {"cutoff_len": LIMIT}, "swift": {"max_length": LIMIT}}
ALL_FRAMES = {"FPS_MAX_FRAMES": "768"}


def note_pixels_and_gradients(note):
    import functools

    import torch
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers import Trainer

    fetch, step = Trainer.get_batch_samples, AcceleratedOptimizer.step

    @functools.wraps(fetch)  # balance_steps stays off if a stranger has replaced it
    def noting_fetch(trainer, *args, **kwargs):
        batches, tokens = fetch(trainer, *args, **kwargs)
        for pixels in (batch["pixel_values_videos"] for batch in batches):
            note(("bytes a value", (getattr(pixels, "held_bytes", None) or pixels.nbytes) / pixels.numel()))
        note(("embedding", type(trainer.model.model.visual.patch_embed.proj).__name__))
        return batches, tokens

    def noting_step(optimizer, *args, **kwargs):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        note(("gradient", torch.cat([weight.grad.flatten() for weight in weights if weight.grad is not None]).numpy()))
        return step(optimizer, *args, **kwargs)

    Trainer.get_batch_samples, AcceleratedOptimizer.step = noting_fetch, noting_step


def noted(run, name):
    return [value for kind, value in run.notes if kind == name]


@once_per_framework
def runs(lab):
    """A fitted run on two ranks with every feature, the same without them, and the page of its first row."""
    long, short = (encode(lab.folder / f"{n}.mp4", indices=range(n), fps=FPS) for n in (100, 10))
    rows = lab.rows_file(video_rows(long, short, long, short))  # in this order, one rank would get both long ones
    lab.probe(note_pixels_and_gradients)
    step = {"gradient_accumulation_steps": 2, "max_grad_norm": 1e9, "average_tokens_across_devices": True}
    arguments = {**merged(FITTED, step, IN_ORDER, TOWER_TRAINED), "env": ALL_FRAMES}
    run = lab.train(rows, {"fit_videos": True, "linear_patch_embedding": True}, 2, **arguments)
    plain = lab.train(rows, {"fit_videos": True, "light_batches": False, "balance_steps": False}, 2, **arguments)
    page = show(lab, rows, "--rows", "1", plugin={"fit_videos": True}, env=ALL_FRAMES, **FITTED)
    return SimpleNamespace(run=run, plain=plain, batch=run.by_row()[0], page=page)


def test_a_fitted_video_keeps_its_span_and_true_times(runs):
    run, batch = runs.run, runs.batch
    [codes], times = barcodes_in(batch), times_in(batch["input_ids"])
    assert LIMIT * 0.7 < batch["input_ids"].size <= LIMIT
    assert (codes[0], codes[-1]) == (0, 99)
    assert np.abs(codes - np.linspace(0, 99, len(codes))).max() <= 1
    assert times == pytest.approx(np.reshape(codes, (-1, 2)).mean(axis=1) / FPS, abs=0.051)
    assert run.lines("epochs")[0]["fitted"] == 2


def test_uint8_batches_give_the_same_pixels(runs):
    run, plain, batch = runs.run, runs.plain, runs.batch
    assert (set(noted(run, "bytes a value")), set(noted(plain, "bytes a value"))) == ({1}, {4})
    np.testing.assert_array_equal(batch["pixel_values_videos"], plain.by_row()[0]["pixel_values_videos"])
    assert (set(noted(run, "embedding")), set(noted(plain, "embedding"))) == ({"PatchProduct"}, {"Conv3d"})


def test_balanced_steps_give_the_plain_gradient(runs):
    run, plain = runs.run, runs.plain

    def long_rows_by_rank(run):
        return [sum(row % 2 == 0 for [row] in batches) for batches in run.rows_by_step()["step 1"].values()]

    assert (long_rows_by_rank(run), long_rows_by_rank(plain)) == ([1, 1], [2, 0])
    ours, expected = noted(run, "gradient")[0], noted(plain, "gradient")[0]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def test_show_has_the_frames_and_times_of_the_batch(runs):
    page, batch = runs.page, runs.batch
    [codes], times = barcodes_in(batch), times_in(batch["input_ids"])
    [video] = page.all("medium")
    np.testing.assert_array_equal(video.pictures, videos_in(batch)[0].round())
    assert video.captions(r"frame (\d+)") == [read_barcode(frame) for frame in video.pictures] == codes
    assert video.captions(r"timestamp in the prompt: ([\d.]+) s") == list(np.repeat(times, 2))
    assert page.tokens["answer"] == (batch["labels"] != -100).sum()


@pytest.mark.slow
def test_a_rank_with_text_beside_one_with_video_gives_the_weights_of_one_rank(lab):
    rows = lab.rows_file(engines.mixed_rows(lab.folder, "vttvtv"))
    arguments = merged({"kind": "qwen35", "save_strategy": "epoch", "adam_epsilon": 1e-4}, IN_ORDER, TOWER_TRAINED)
    two, one = lab.train(rows, True, 2, **arguments), lab.train(rows, gradient_accumulation_steps=2, **arguments)
    assert rows_of_steps(two) == rows_of_steps(one) == {1: [0, 1], 2: [2, 3], 3: [4, 5]}
    assert_same_weights(two.weights(), one.weights(), 2e-5)
