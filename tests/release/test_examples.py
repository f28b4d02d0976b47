"""The configs and scripts in examples/, with a tiny model in the real one's place."""

import shutil
from pathlib import Path

import pytest
import yaml
from support.data import barcodes_in, video_rows
from support.run import json_lines

from swift_ext.register import PLUGIN

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = ("model", "model_name_or_path", "model_type", "template", "output_dir", "add_version")
TINY += ("use_cpu", "use_hf", "check_model", "torch_dtype")


@pytest.mark.parametrize("name", ["qwen3vl_lora", "fast", pytest.param("safe", marks=pytest.mark.slow("swift"))])
def test_each_config_trains_on_the_sample_rows(lab, clip, name):
    tiny = lab.config(video_rows(clip, clip))
    shutil.copytree(EXAMPLES / "data", lab.folder / "data", dirs_exist_ok=True)
    config = yaml.safe_load((EXAMPLES / lab.framework / f"{name}.yaml").read_text())
    config.update({key: tiny[key] for key in TINY if key in tiny}, bf16=False)
    config.update(
        {"attn_impl": "sdpa", "dataset_num_proc": 1}
        if lab.is_swift
        else {"flash_attn": "sdpa", "preprocessing_num_workers": 1}
    )
    path = lab.write(config)
    command = (
        ["swift", "sft", path, "--custom_register_path", PLUGIN]
        if lab.is_swift
        else ["llamafactory-cli", "train", path]
    )
    run = lab.run(command, config["output_dir"])
    assert [epoch["trained"] for epoch in run.lines("epochs")] == [2, 2, 2]
    assert run.checkpoints == [1, 2, 3]
    assert len(run.lines("videos")) == 6
    assert any(lab.folder.glob("frame_cache/trainfeed-v1/*")) == (name == "fast")


@pytest.mark.llamafactory  # importing ms-swift changes every Trainer in the process
def test_the_trl_example(lab, clip):
    rows, output = lab.rows_file(video_rows(clip, lab.folder / "gone.mp4", clip)), lab.folder / "out"
    run = lab.run(["python", EXAMPLES / "trl_video.py", lab.model("qwen3vl"), rows, output], output)
    assert run.trained() == {0: 2, 2: 2}
    assert barcodes_in(run.batches()[0]) == [[0, 36, 71, 107, 142, 178, 213, 249]]
    assert run.checkpoints == [3, 6]
    assert run.ledger("row", "action") == [(2, "skipped")] * 2
    assert len(json_lines(output / "trainfeed" / "steps.jsonl")) == 6
