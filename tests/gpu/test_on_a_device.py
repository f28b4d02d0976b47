"""What only a GPU can show. With --all, the same logic runs on the CPU where it can."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.device import counting_waits, on_each_device
from support.lab import free_port
from support.run import json_lines

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.step_batches import StepBatches
from trainfeed.monitor import facts
from trainfeed.monitor.run_monitor import Monitor
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.reading.uint8 import with_floats
from trainfeed.runtime.distributed import World
from trainfeed.runtime.heartbeat import Heartbeat
from trainfeed.runtime.patching import Patches
from trainfeed.settings import Settings
from trainfeed.trainer import patch_embedding


@on_each_device
def test_ranks_train_each_row_once_an_epoch_and_exchange_their_counts_over_gloo(device, tmp_path):
    ranks = 2 if device == "cpu" else min(getattr(torch, device).device_count(), 2)
    launch = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", f"--master_port={free_port()}"]
    program = Path(__file__).with_name("train_on_ranks.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        environment["ACCELERATE_TORCH_DEVICE"] = "cpu"
    subprocess.run([sys.executable, *launch, program, device, tmp_path], env=environment, check=True, timeout=250)

    seen = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    assert sorted(row for rank in seen for row in rank["trained"]) == sorted([*range(13)] * 2)
    assert [epoch["trained"] for epoch in json_lines(tmp_path / "trainfeed" / "epochs.jsonl")] == [13, 13]
    assert seen[0]["default"] == {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}[device]
    assert seen[0]["trainfeed"] == ("gloo" if ranks > 1 else None)
    steps = json_lines(tmp_path / "trainfeed" / "steps.jsonl")
    assert [step["step"] for step in steps] == list(range(1, seen[0]["steps"] + 1))
    assert all(step["forward_s"] > 0 and step["other_s"] > -1e-4 for step in steps)
    assert ranks == 1 or all(len(step["rank_forward_s"]) == ranks for step in steps)


def begun_monitor(device, folder):
    session = SimpleNamespace(settings=Settings(), world=World(), heartbeat=Heartbeat(), phases={})
    monitor = Monitor(session, folder, torch.device(device))
    model = facts.ModelFacts(None, device, None, None, [])
    monitor.begin(0, None, facts.RunInfo("test", {}, facts.LoaderFacts(0, None), model, {}))
    return monitor


def take_step(monitor, number, forward):
    monitor.begin_fetch()
    monitor.end_fetch(StepBatches.exchange(World(), [BatchMetadata(samples=1)], 0.0, True, False))
    with monitor.spans.of("passes"), monitor.spans.of("forward"):
        forward()
    monitor.end_step(number, None)
    monitor.clock.averages()


@on_each_device
def test_the_timers_agree_with_the_profiler(device, cuda, tmp_path):
    matrix = torch.randn([1024 if device == "cpu" else 8192] * 2, device=device)
    torch.mm(matrix, matrix).sum().item()  # loads the kernels
    monitor = begun_monitor(device, tmp_path)
    with torch.profiler.profile() as profile:
        for number in (1, 2, 3):
            take_step(monitor, number, lambda: [torch.mm(matrix, matrix) for _ in range(10)])
        monitor.end(None)

    (products,) = (entry for entry in profile.key_averages() if entry.key == "aten::mm")
    profiled_s = (products.cpu_time_total if device == "cpu" else products.device_time_total) / 1e6
    steps = json_lines(tmp_path / "steps.jsonl")
    for part in ("forward_s", "compute_s"):
        assert sum(step[part] for step in steps) == pytest.approx(profiled_s, rel=0.2)


@pytest.mark.gpu
def test_no_step_waits_for_the_device(cuda, tmp_path):
    monitor, slept = begun_monitor("cuda", tmp_path), torch.cuda.Event()

    def sleep():
        torch.cuda._sleep(10**10)  # cycles: several seconds
        slept.record()

    take_step(monitor, 1, sleep)
    for number in (2, 3, 4):
        take_step(monitor, number, lambda: None)
    was_still_busy = not slept.query()
    monitor.end(None)
    assert was_still_busy
    first, *rest = json_lines(tmp_path / "steps.jsonl")
    assert len(rest) == 3
    assert first["forward_s"] > 1 > sum(step["wall_s"] for step in rest)


READ_MEMORY = """
import torch
from support import absent

absent.import_trainfeed()
from trainfeed.monitor import resources

sampler = resources.ResourceSampler(None, int, resources.gpu_sources(torch.device("cuda", 0), 1))
torch.ones(1, device="cuda").item()
before = sampler.read()
held = torch.ones(2**30, dtype=torch.uint8, device="cuda")
print(sampler.read()["gpu_memory_gib"] - before["gpu_memory_gib"])
"""


@pytest.mark.gpu
def test_nvml_reads_the_gpu_that_is_visible(cuda):
    """With two or more GPUs, the last one is not NVML's first."""
    pytest.importorskip("pynvml")
    last = torch.cuda.get_device_properties(torch.cuda.device_count() - 1)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": f"GPU-{last.uuid}"}
    grown_gib = subprocess.check_output([sys.executable, "-c", READ_MEMORY], env=environment, text=True)
    assert float(grown_gib.splitlines()[-1]) == pytest.approx(1, abs=0.2)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_patch_embedding_in_half_precision_equals_the_convolution(device, dtype):
    torch.manual_seed(0)
    exact = torch.nn.Conv3d(3, 64, (2, 16, 16), (2, 16, 16))
    ours = copy.deepcopy(exact).to(device, dtype)
    patch_embedding.apply(Patches(), ours, True)
    assert not isinstance(ours, torch.nn.Conv3d)
    patches, results = torch.randn(32, 3, 2, 16, 16), []
    for layer in (ours, exact):
        output = layer(patches.to(layer.weight))
        output.float().square().sum().backward()
        results.append([output.float().cpu(), layer.weight.grad.float().cpu()])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() < 0.02 * expected.norm()


@on_each_device
@pytest.mark.parametrize("resize", [False, True])
def test_light_pixels_become_the_stock_floats_on_the_device(device, resize):
    """The batch goes as in a loader: from a worker, pinned, moved, and only then turned into floats."""
    from accelerate.utils import send_to_device
    from transformers import Qwen3VLVideoProcessor

    processor = Qwen3VLVideoProcessor(image_mean=[0.2, 0.5, 0.7], image_std=[0.3, 0.25, 0.9])
    video = torch.randint(256, (20, 640, 1152, 3) if device == "cuda" else (4, 64, 96, 3), dtype=torch.uint8).permute(
        0, 3, 1, 2
    )

    def collate(_):
        with recording.record(light=True):
            return dict(processor(videos=[video], do_resize=resize, do_sample_frames=False, return_tensors="pt"))

    stock = collate(None)["pixel_values_videos"]
    with ReadingSession(Settings()):
        batch, second = torch.utils.data.DataLoader(
            [0, 1], collate_fn=collate, num_workers=1, pin_memory=device != "cpu"
        )
        batch = send_to_device(batch, torch.device(device), non_blocking=True)
        assert 4 * batch["pixel_values_videos"].held_bytes == stock.nbytes
        pixels = with_floats(batch, torch.device(device))["pixel_values_videos"]
        if device != "cpu":
            with counting_waits(device) as waits:
                with_floats(second, torch.device(device))
                assert waits() == 0
    assert (type(pixels), pixels.device.type) == (torch.Tensor, device)
    assert torch.equal(pixels.cpu(), stock)
