"""Runs a framework's stock entry point on a tiny real model."""

import contextlib
import functools
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from support import fork_servers
from support.families import FAMILIES
from support.run import Run
from trainfeed.demo.inputs import tiny_config, write_rows

TESTS = Path(__file__).parent.parent
PLUGIN = TESTS.parent / "swift_ext" / "plugin" / "trainfeed_swift_plugin.py"
FRAMEWORKS = [name for name in ("llamafactory", "swift") if find_spec(name)]
IS_SWIFT_3 = "swift" in FRAMEWORKS and version("ms-swift").startswith("3.")
TRANSFORMERS = tuple(int(part) for part in version("transformers").split(".")[:2])
_TIMEOUT_S = 200


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _enter(*args):
    from support import entry

    entry.main(*args)


def once_per_framework(function):
    """Make a fixture that runs once in each framework, so that several tests can check the same slow runs."""
    results = {}

    @functools.wraps(function)
    def shared(lab, **fixtures):
        if lab.framework not in results:
            results[lab.framework] = function(lab, **fixtures)
        return results[lab.framework]

    return pytest.fixture(shared)


class Lab:
    def __init__(self, framework, folder, model):
        self.framework, self.folder, self.model = framework, folder, model
        self.is_swift = framework == "swift"
        self.plugin_file = PLUGIN
        self.side_packages = []  # folders that forked runs search first
        self.arguments = {}  # added to every config
        self.environment = {}  # added to every run's
        self.ddp_backend = "gloo"
        self._runs = 0
        self._probe = None

    def probe(self, function):
        """Later forked runs call `function(note)` first, from its source. What it gives `note` is in `Run.notes`."""
        self._probe = function.__name__, textwrap.dedent(inspect.getsource(function))

    def config(self, rows, kind=None, lf=None, swift=None, **common):
        """`lf` and `swift` hold the arguments that only one framework has. None removes an argument."""
        file = rows if isinstance(rows, Path) else self.rows_file(rows)
        kind = kind or ("qwen3vl" if "videos" in file.read_text()[:100_000] else "text")
        if kind != "text" and not self.is_swift and TRANSFORMERS < (4, 52):
            pytest.skip("LLaMA-Factory's video needs transformers 4.52")
        self._runs += 1
        model, output = self.model(kind, self.is_swift), self.folder / f"run{self._runs}" / "out"
        config = tiny_config(self.framework, kind if kind == "text" else "qwen3vl", model, file, output)
        config.update({} if kind == "text" else FAMILIES[kind].arguments(self.framework))
        config.update({"system" if self.is_swift else "default_system": "s"} if kind == "text" else {})  # for speed
        config.update({**self.arguments, **common, **((swift if self.is_swift else lf) or {})})
        if self.is_swift and IS_SWIFT_3:
            config["train_type"] = config.pop("tuner_type")
        return {name: value for name, value in config.items() if value is not None}

    def rows_file(self, rows, name="rows"):
        return write_rows(self.folder / "data" / f"{name}.jsonl", rows)

    def write(self, config):
        path = self.folder / f"run{self._runs}.yaml"
        path.write_text(yaml.safe_dump(config))
        return str(path)

    def switch_on(self, config, plugin):
        """`plugin` is None for stock, True, or settings. Returns the config, and the variables that go with it."""
        if plugin is None or not self.is_swift:
            return {**config, **({} if plugin is None else {"trainfeed": plugin})}, {}
        settings = {
            f"TRAINFEED_{name.upper()}": str(value) for name, value in ({} if plugin is True else plugin).items()
        }
        return {**config, "custom_register_path": str(self.plugin_file)}, settings

    def train(self, rows, plugin=True, ranks=1, action="sft", env=None, plant=None, ok=True, real=False, **arguments):
        config, settings = self.switch_on(self.config(rows, **arguments), plugin)
        config.update({"ddp_backend": self.ddp_backend} if ranks > 1 and self.ddp_backend else {})
        path = self.write(config)
        command = (
            ["swift", action, *["--config"] * IS_SWIFT_3, path]
            if self.is_swift
            else ["llamafactory-cli", "train", path]
        )
        return self.run(command, config["output_dir"], ranks, {**settings, **(env or {})}, plant, ok, real)

    def trainfeed(self, action, rows, *flags, plugin=None, env=None, ok=True, ranks=1, **arguments):
        config, settings = self.switch_on(self.config(rows, **arguments), plugin)
        return self.run(
            ["trainfeed", action, self.write(config), *flags], None, ranks, {**settings, **(env or {})}, ok=ok
        )

    def run(self, command, output=None, ranks=1, env=None, plant=None, ok=True, real=False, name=None):
        """With `real` the command is started as a user would, and does its own launching. That takes longer."""
        folder = self.folder / (name or f"run{self._runs}")
        while (folder / "log").exists():
            folder = folder.with_name(folder.name + "+")
        folder.mkdir(exist_ok=True)
        environment = {"SPY_FOLDER": str(folder), "SPY_PLANT": json.dumps(plant or {})}
        # Only for speed: by default ms-swift scales small frames up.
        environment.update({"VIDEO_MIN_TOKEN_NUM": "4", "FPS_MAX_FRAMES": "8"} if self.is_swift else {})
        environment.update({**self.environment, **(env or {})})
        if ranks > 1:
            environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo")
            environment.update({"ACCELERATE_TORCH_DEVICE": "cpu"} if self.ddp_backend == "gloo" else {})
        code = (self._start if real else self._fork)(list(map(str, command)), environment, ranks, folder / "log")
        run = Run(folder, Path(output or folder), code, (folder / "log").read_text(errors="replace"))
        assert ok is None or (code == 0) == ok, f"exit status {code}\n{run.log[-6000:]}"
        return run

    def _start(self, command, environment, ranks, log):
        environment.update({"NPROC_PER_NODE": str(ranks), "FORCE_TORCHRUN": "1"} if ranks > 1 else {})
        paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": TESTS / "support" / "site"}
        environment = {**os.environ, **environment}
        environment.update({name: f"{path}:{environment[name]}" for name, path in paths.items()})
        with open(log, "w") as file:
            return subprocess.run(
                command, env=environment, cwd=self.folder, stdout=file, stderr=file, timeout=_TIMEOUT_S
            ).returncode

    def _fork(self, command, environment, ranks, log):
        forks, processes = fork_servers.context_for(self.framework, self.side_packages), []
        for rank in range(ranks):
            place = (
                {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks} if ranks > 1 else {}
            )
            own = {**environment, **{name: str(value) for name, value in place.items()}}
            processes.append(forks.Process(target=_enter, args=(command, own, self.folder, log, self._probe)))
            processes[-1].start()
        deadline = time.monotonic() + _TIMEOUT_S
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in processes]
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert None not in codes, f"It hangs.\n{log.read_text(errors='replace')[-6000:]}"
        assert len({bool(code) for code in codes}) == 1, (
            f"Only some ranks failed.\n{log.read_text(errors='replace')[-6000:]}"
        )
        return codes[0]
