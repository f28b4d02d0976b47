"""The parts that need a GPU, against stand-ins that behave as its libraries are documented to."""

import time
from types import SimpleNamespace

import pytest

from trainfeed.feed.window import Sums
from trainfeed.monitor import facts, resources
from trainfeed.monitor.clock import StepClock
from trainfeed.monitor.spans import Spans


class QueuedDevice:
    """Work returns at once and runs later, in order."""

    def __init__(self):
        self.busy_until = 0.0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, time.perf_counter()) + seconds

    def synchronize(self):
        time.sleep(max(self.busy_until - time.perf_counter(), 0))

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda other: (other.at - event.at) * 1000)
        event.record = lambda: setattr(event, "at", max(self.busy_until, time.perf_counter()))
        return event


def test_queued_work_counts_as_compute_and_in_its_own_part():
    device, clock = QueuedDevice(), StepClock()
    spans = Spans(device)
    clock.begin_fetch()
    clock.end_fetch([0.0], Sums.of([]), False)
    device.launch(0.2)
    with spans.of("forward"):
        device.launch(0.1)
    parts = spans.take()
    clock.end_step(1, 1.0, {}, [parts["forward"]])
    assert parts["forward"] == pytest.approx(0.1, abs=0.05)
    assert clock.close()["compute_s"] >= 0.3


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
    reading = resources.Sampler(None, int, [gpus.use, gpus.power, gpus.memory]).read()
    assert {name: value for name, value in reading.items() if "gpu" in name} == {
        "gpu_use": 30,
        "gpu_memory_gib": 34,
        "gpu_total_gib": 49,
    }
    assert "cpu_idle" in reading
    assert resources.gpu_sources(SimpleNamespace(type="cuda"), 1) == []


def test_credentials_stay_out_of_the_report():
    kept = facts.options({"hub_token": "a", "swanlab_api_key": "b", "swanlab_lark_secret": "c", "max_new_tokens": 5})
    assert kept == {"max_new_tokens": 5}


def test_only_linear_attention_models_need_the_kernels():
    assert (facts.missing_kernels("qwen3_5_moe"), facts.missing_kernels("qwen3_vl")) == (
        ["flash-linear-attention", "causal-conv1d"],
        [],
    )
