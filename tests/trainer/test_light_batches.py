"""With `light_batches` on and off, the bytes of a step's batches differ, and nothing that a model gets does."""

import pytest
from support import engines
from support.data import as_pairs
from support.engines import TOWER_TRAINED, merged
from support.lab import TRANSFORMERS


def note_the_pixels(note):
    import hashlib
    import sys

    import torch
    import transformers
    from support import engines
    from transformers import Trainer

    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if parser := sys.modules.get("llamafactory.hparams.parser"):
        parser.is_torch_bf16_gpu_available = lambda: True
    engines.hide_videos()
    engines.allow_fsdp_on_cpu()

    def before_forward(module, inputs):
        if type(module).__name__.endswith("PatchEmbed"):
            (pixels,) = inputs
            digest = hashlib.sha256(pixels.detach().float().numpy().tobytes()).hexdigest()
            note(("model", type(pixels).__name__, str(pixels.dtype), digest))

    torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    original = Trainer.get_batch_samples

    def fetch(*args, **kwargs):
        batches, tokens = original(*args, **kwargs)
        for name, pixels in (item for batch in batches for item in batch.items() if "pixel_values" in item[0]):
            note(("step", name, getattr(pixels, "held_bytes", None) or pixels.nbytes, pixels.numel()))
        return batches, tokens

    Trainer.get_batch_samples = fetch


def compare(lab, rows, ranks=1, light_bytes=(1,), **arguments):
    lab.probe(note_the_pixels)

    def train(**settings):
        engines.restore_videos(lab.folder)
        return lab.train(rows, {"max_bad_rows": 9, **settings}, ranks, **arguments)

    light, plain = train(), train(light_batches=False)
    got, expected = ([note[1:] for note in run.notes if note[0] == "model"] for run in (light, plain))
    assert [pixels[1:] for pixels in got] == [pixels[1:] for pixels in expected]
    assert {kind for kind, _, _ in got} <= {"Tensor", "WatchedPixels"}  # the video guard watches the first batch
    assert light.losses == plain.losses
    assert light.logged("eval_loss") == plain.logged("eval_loss")

    def bytes_a_value(run):
        held = (note[1:] for note in run.notes if note[0] == "step")
        return {size / values for name, size, values in held if "videos" in name or TRANSFORMERS >= (5, 0)}

    assert bytes_a_value(light) == set(light_bytes)
    assert min(bytes_a_value(plain)) >= 2
    return light


@pytest.mark.every_stack
def test_mixed_rows_fillers_and_evaluation_reach_the_model_as_before(lab):
    rows = engines.mixed_rows(lab.folder, "vivvtvbivv")
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    arguments.update(eval_strategy="epoch", per_device_eval_batch_size=2)
    held_out = {"lf": {"val_size": 0.3}, "swift": {"split_dataset_ratio": 0.3}}
    run = compare(lab, rows, **merged(arguments, held_out, TOWER_TRAINED))
    assert run.logged("eval_loss")


@pytest.mark.slow
@pytest.mark.every_stack
def test_half_precision_packs_of_qwen_2_5_on_two_ranks(lab):
    if TRANSFORMERS < (4, 57):
        pytest.skip("needs video processors")
    packing = {"lf": {"cutoff_len": 400, "pure_bf16": True}, "swift": {"max_length": 400, "torch_dtype": "bfloat16"}}
    rows, plant = engines.mixed_rows(lab.folder, "vivvtvv"), {"no_flash_attention": lab.is_swift}
    compare(lab, rows, 2, kind="qwen25vl", packing=True, bf16=True, plant=plant, **packing)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_an_engine_casts_the_same_floats(lab, engine):
    engines.use_side_packages(lab, "deepspeed")
    arguments = engines.zero(lab, 3) if engine == "zero3" else engines.fsdp2(lab)
    compare(lab, engines.mixed_rows(lab.folder, "vivv"), 2, **{**arguments, "bf16": True, "fp16": False})


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_a_reference_model_gets_the_floats_too(lab, stage):
    rows = engines.mixed_rows(lab.folder, "vviv")
    rows = as_pairs(lab.framework, rows) if stage == "dpo" else [{**row, "label": n < 2} for n, row in enumerate(rows)]
    arguments = {"lf": {"stage": stage}, "swift": {"rlhf_type": stage}, "per_device_train_batch_size": 2}
    of_pairs = (0.5,) if lab.is_swift else (0.5, 1)  # a half, where a pair holds its pixels once
    light_bytes = of_pairs if stage == "dpo" else (1,)
    compare(lab, rows, light_bytes=light_bytes, action="rlhf", **arguments)


@pytest.mark.slow
def test_generation_in_evaluation_gets_floats(lab):
    engines.use_side_packages(lab, "jieba", *([] if lab.is_swift else ["rouge-chinese"]))
    arguments = {"predict_with_generate": True, "max_new_tokens": 8, "eval_strategy": "epoch"}
    own = {"lf": {"val_size": 0.5, "generation_max_length": 200}, "swift": {"split_dataset_ratio": 0.5}}
    kind = "qwen3vl" if lab.is_swift else "qwen25vl"  # LLaMA-Factory then gives Qwen3-VL no positions
    run = compare(lab, engines.mixed_rows(lab.folder, "vvvv"), kind=kind, **arguments, **own)
    assert run.logged("eval_bleu-4")


@pytest.mark.slow
def test_a_stream_refuses_the_request(lab):
    rows = engines.mixed_rows(lab.folder, "vv")
    run = lab.train(rows, {"light_batches": True}, streaming=True, max_steps=1, ok=False)
    assert "light_batches cannot apply, because this run has a stream" in run.log
