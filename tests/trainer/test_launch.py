"""The ways in which a run is started, each as a user would type it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.data import text_rows, video_rows
from support.lab import IS_SWIFT_3, free_port

from swift_ext.register import PLUGIN

FEW_FRAMES = {"lf": {"video_maxlen": 4}}


def served(run):
    return [read["backend"] for read in run.lines("videos")]


@pytest.mark.slow("swift")
def test_the_stock_command_relaunches_on_two_ranks(lab, clip):
    run = lab.train(video_rows(clip, clip, clip), {"video_sampling": "fast"}, 2, real=True, **FEW_FRAMES)
    assert served(run) == ["pyav"] * 4  # a filler has a video too
    assert run.trained() == {0: 1, 1: 1, 2: 1}
    assert run.log.count("is on, in") == run.log.count("Video: pyav, fast sampling") == 1


def test_settings_as_overrides(lab):
    config = lab.config(text_rows(2))
    flags = ["--external_plugins", PLUGIN, "--model_kwargs", '{"trainfeed_save_every_epochs": 0.5}']
    command = ["swift", "sft", *["--config"] * IS_SWIFT_3] if lab.is_swift else ["llamafactory-cli", "train"]
    run = lab.run(
        [*command, lab.write(config), *(flags if lab.is_swift else ["trainfeed.save_every_epochs=0.5"])],
        config["output_dir"],
    )
    assert run.checkpoints == [1, 2]


def test_a_misspelt_setting_stops_the_run_before_the_model_loads(lab):
    run = lab.train(text_rows(2), {"video_cache": "x"}, ok=False)
    assert "did you mean" in run.log.lower()
    assert "safetensors" not in run.log


@pytest.mark.slow("swift")
def test_it_holds_in_spawned_workers(lab, clip):
    workers = {
        "lf": {"preprocessing_num_workers": 1, "video_maxlen": 4},
        "swift": {"lazy_tokenize": False, "dataset_num_proc": 1},
    }
    rows = video_rows(clip, lab.folder / "gone.mp4")
    run = lab.train(rows, plant={"start_method": "spawn"}, kind="qwen25vl", dataloader_num_workers=1, **workers)
    assert served(run) == ["pyav"]
    assert run.ledger("row", "reason") == [(2, "unreadable video")]


@pytest.mark.slow
@pytest.mark.llamafactory
def test_the_fallback_launcher_works_where_the_hook_does_not_run(lab):
    config = lab.config(text_rows(3), trainfeed=True, ddp_backend="gloo")
    command = ["python", "-m", "llamafactory_ext", "train", lab.write(config)]
    run = lab.run(command, config["output_dir"], 2, {"TRAINFEED_NO_HOOK": "1"}, real=True)
    assert run.trained() == {0: 1, 1: 1, 2: 1}


@pytest.mark.llamafactory
def test_run_exp_from_python(lab):
    config = lab.config(text_rows(2), trainfeed={"timing": True})
    (script := lab.folder / "script.py").write_text(
        f"from llamafactory.train.tuner import run_exp\nrun_exp({config!r})"
    )
    assert len(lab.run(["python", script], config["output_dir"]).lines("steps")) == 2


@pytest.mark.llamafactory
@pytest.mark.slow
def test_v1_is_told_that_it_cannot_apply(lab):
    code = "from llamafactory.v1.config.arg_parser import get_args; get_args({'trainfeed': True})"
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "USE_V1": "1"}, capture_output=True, text=True
    )
    assert "trainfeed cannot apply to LLaMA-Factory v1" in done.stderr


@pytest.mark.slow
@pytest.mark.llamafactory
def test_two_nodes_on_loopback(lab, clip):
    config = lab.config(video_rows(clip, clip, clip), trainfeed=True, ddp_backend="gloo", **FEW_FRAMES)
    command, port = ["llamafactory-cli", "train", lab.write(config)], free_port()
    shared = {
        "NNODES": "2",
        "NPROC_PER_NODE": "1",
        "FORCE_TORCHRUN": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }

    def node(rank):
        variables = {**shared, "NODE_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        return lab.run(command, config["output_dir"], env=variables, real=True, name=f"node{rank}")

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, (0, 1))
    assert first.trained() + second.trained() == {0: 1, 1: 1, 2: 1}
    assert served(first) == ["pyav"] * 4  # a filler has a video too


@pytest.mark.slow
@pytest.mark.llamafactory
def test_ray_on_a_local_cluster(lab, clip):
    pytest.importorskip("ray")
    config = lab.config(video_rows(clip, clip), trainfeed=True, ddp_backend="gloo", **FEW_FRAMES)
    config.update(
        master_addr="127.0.0.1", ray_num_workers=1, ray_init_kwargs={"num_cpus": 10, "include_dashboard": False}
    )
    (script := lab.folder / "script.py").write_text(
        "from llamafactory.train import tuner\n"
        "from ray._private.node import Node\n"
        "Node.start_api_server = lambda *_, **__: None  # that process contacts the clouds' metadata services\n"
        "place = tuner.get_placement_group  # with no GPU it asks for ten CPUs for each CPU, and waits for ever\n"
        "tuner.get_placement_group = lambda devices: place(1)\n"
        f"tuner.run_exp({config!r})"
    )
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    run = lab.run(["python", script], config["output_dir"], env={"USE_RAY": "1", **loopback}, real=True)
    assert served(run) == ["pyav"] * 2
