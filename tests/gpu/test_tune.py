"""`trainfeed tune` on a GPU. This has never been run on one."""

import json

import pytest
from support.data import text_rows


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_under_a_cap_on_the_gpu_the_trials_agree_and_both_configs_train(lab, cuda):
    import torch
    from support.tuning import stock_command, values_in

    rows = text_rows(256)
    rows[250]["messages"][0]["content"] = "q" * 7000
    config = lab.config(
        rows, use_cpu=False, gradient_accumulation_steps=32, lf={"flash_attn": "disabled"}, swift={"attn_impl": "eager"}
    )
    config, _ = lab.switch_on(config, True)
    # The scores of eager attention take 0.4 GB a sample and layer, so a batch of 32 cannot fit in 8 GiB.
    cap_gib, out = min(8, torch.cuda.mem_get_info()[1] / 2**30), lab.folder / "out"
    one_gpu = {"CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(0).uuid}"}
    lab.run(
        ["trainfeed", "tune", lab.write(config), "--minutes", "3", "--out", out, "--memory", cap_gib],
        env=one_gpu,
        real=True,
    )

    trials = json.loads((out / "trials.json").read_text())["trials"]
    ran = [trial for trial in trials if trial["outcome"] == "ran" and "offer" not in trial["choice"]]
    assert len(ran) > 1
    assert {trial["outcome"] for trial in trials} <= {"ran", "out of memory"}
    assert {(trial["facts"]["device"], trial["memory"]["name"]) for trial in ran[:1]} == {("cuda", "GPU memory")}
    assert [trial["loss"] for trial in ran] == pytest.approx([ran[0]["loss"]] * len(ran), rel=2e-2)
    assert values_in(out / "fast.yaml")["per_device_train_batch_size"] > 1
    for name in ("fast", "safe"):
        run = lab.run(stock_command(lab, out / f"{name}.yaml"), env=one_gpu, real=True, name=name)
        assert run.trained() == dict.fromkeys(range(256), 1)
