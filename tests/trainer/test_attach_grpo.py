"""`attach` on TRL's own GRPOTrainer."""

import datasets
import pytest
from support.lab import TRANSFORMERS
from support.run import json_lines

import trainfeed


@pytest.mark.contract
@pytest.mark.slow
def test_rows_count_once_and_generation_has_its_own_time(model, tmp_path):
    trl = pytest.importorskip("trl", "0.29" if TRANSFORMERS >= (5, 0) else "0.24")  # 0.24 fails on transformers 5
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_generations": 2}
    arguments.update(max_completion_length=2, num_train_epochs=1, use_cpu=True, bf16=False, report_to="none")
    trainer = trl.GRPOTrainer(
        str(model("text", False)),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(str(tmp_path), save_strategy="no", **arguments),
        datasets.Dataset.from_dict({"prompt": list("abcde")}),
    )
    trainfeed.attach(trainer)
    try:
        trainer.train()
    finally:
        trainfeed.detach(trainer)
    (epoch,) = json_lines(tmp_path / "trainfeed" / "epochs.jsonl")
    assert (epoch["trained"], epoch["dropped"]) == (4, 1)
    steps = json_lines(tmp_path / "trainfeed" / "steps.jsonl")
    assert [step["samples"] for step in steps] == [4, 4]
    assert all(8 <= step["tokens"] <= 12 and step["generation_s"] > 0 and step["rewards_s"] > 0 for step in steps)
