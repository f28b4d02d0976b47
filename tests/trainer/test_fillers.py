"""A filler leaves no trace in the gradient or in a metric."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.clips import encode
from support.data import video_rows


def test_a_video_filler_adds_nothing_to_the_gradient(lab):
    rows = video_rows(*(encode(lab.folder / f"{n}.mp4", indices=range(100 * n, 100 * n + 25)) for n in range(3)))
    # One step of plain SGD at a rate of 1, so that a weight's change is its gradient.
    arguments = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0, "max_grad_norm": 0, "save_strategy": "epoch"}
    arguments.update(
        lf={"freeze_vision_tower": False, "freeze_multi_modal_projector": False},
        swift={"freeze_vit": False, "freeze_aligner": False},
    )
    two = lab.train(rows, True, 2, gradient_accumulation_steps=2, **arguments)
    one = lab.train(rows, gradient_accumulation_steps=3, **arguments)
    assert two.trained() == one.trained() == {0: 1, 1: 1, 2: 1}
    assert ["pixel_values_videos" in batch for batch in two.batches()] == [True] * 4
    assert two.losses == pytest.approx(one.losses, rel=1e-5)

    start, weights = load_file(lab.model("qwen3vl", lab.is_swift) / "model.safetensors"), two.weights()
    moved = []
    for name, expected in one.weights().items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-6, err_msg=name)
        if name in start and np.abs(expected - start[name]).max() > 1e-4:
            moved.append(name)
    assert any("visual.patch_embed" in name for name in moved)


def note_what_the_metric_sees(note):
    from llamafactory.train.sft.metric import ComputeAccuracy
    from support.data import numbers_in

    original = ComputeAccuracy.__call__

    def compute(metric, prediction, **kwargs):
        note((len(prediction.predictions), [numbers_in(labels) for labels in prediction.label_ids]))
        return original(metric, prediction, **kwargs)

    ComputeAccuracy.__call__ = compute


@pytest.mark.llamafactory
def test_compute_metrics_sees_each_row_once_and_no_filler(lab):
    held = [encode(lab.folder / f"{n}.mp4", indices=range(25)) for n in range(5)]
    lab.rows_file(video_rows(*held), "held")
    rows = lab.rows_file(video_rows(held[0], held[0]))
    arguments = {"eval_dataset": "held", "eval_strategy": "epoch", "compute_accuracy": True}
    lab.train(rows, **arguments)
    # Its tokens are cached, so the row is found bad only in evaluation, where a filler takes its place.
    held[1].write_bytes(bytes(held[1].stat().st_size))

    lab.probe(note_what_the_metric_sees)
    run = lab.train(rows, True, 2, per_device_eval_batch_size=2, **arguments)
    assert sum(len(batch["labels"]) for batch in run.batches("eval")) >= 8
    assert run.notes[0] == (4, [[0], [2], [3], [4]])
    assert np.isfinite(run.logged("eval_accuracy")[0])
