"""Tests the parts that need a GPU, against fakes that behave as its libraries are documented to."""

from types import SimpleNamespace

from trainfeed.monitor import facts, resources


def test_a_source_that_fails_leaves_only_a_gap():
    def unsupported(_):
        raise RuntimeError("Not Supported")

    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=int,
        nvmlDeviceGetUtilizationRates=lambda gpu: SimpleNamespace(gpu=20 * gpu),
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=gpu * 17 * 2**30, total=49 * 2**30),
        nvmlDeviceGetPowerUsage=unsupported,
    )
    gpus = resources.Gpus(nvml, ["1", "2"])
    reading = resources.ResourceSampler(None, int, [gpus.use, gpus.power, gpus.memory]).read()
    assert {name: value for name, value in reading.items() if "gpu" in name} == {
        "gpu_use": 30,
        "gpu_memory_gib": 34,
        "gpu_total_gib": 49,
    }
    assert "cpu_idle" in reading


def test_a_gpu_that_cannot_be_read_has_no_sources():
    assert resources.gpu_sources(SimpleNamespace(type="cuda"), 1) == []


def test_credentials_stay_out_of_the_report():
    kept = facts.options({"hub_token": "a", "swanlab_api_key": "b", "swanlab_lark_secret": "c", "max_new_tokens": 5})
    assert kept == {"max_new_tokens": 5}


def test_only_linear_attention_models_need_the_kernels():
    assert (facts.missing_kernels("qwen3_5_moe"), facts.missing_kernels("qwen3_vl")) == (
        ["flash-linear-attention", "causal-conv1d"],
        [],
    )
