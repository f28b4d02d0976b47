"""Imported once by a fork server. Each run is a fork of it, which calls the framework's stock entry point."""

import contextlib
import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys

_SIDE_PACKAGES = json.loads(os.environ.get("LAB_SIDE_PACKAGES", "[]"))
sys.path[:0] = _SIDE_PACKAGES
if "deepspeed" in map(os.path.basename, _SIDE_PACKAGES):
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed.ops").__compatible_ops__ = {}  # so it compiles nothing, and uses plain gloo
if "transformers-5.8" in map(os.path.basename, _SIDE_PACKAGES):
    os.environ["DISABLE_VERSION_CHECK"] = "1"  # LLaMA-Factory 0.9.5 allows no more than 5.6

import transformers  # noqa: E402

from support import spy  # noqa: E402

_FRAMEWORK_MODULES = {
    "llamafactory": ["llamafactory.train.tuner", "llamafactory.launcher"],
    "swift": ["swift.cli.main", "swift.pipelines.train.sft", "swift.llm.train", "swift.trainers.seq2seq_trainer"],
}
_MODELS = [f"transformers.models.{family}.modeling_{family}" for family in ("qwen2", "qwen2_5_vl", "qwen3_vl")]
_PROCESSORS = [
    "transformers.models.qwen3_vl.processing_qwen3_vl",
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
]
_LIBRARIES = ["torch._dynamo", "av", "natsort", "scipy.io", "jinja2.sandbox", "torchdata.stateful_dataloader"]
for name in [*_FRAMEWORK_MODULES[os.environ["LAB_FRAMEWORK"]], *_MODELS, *_PROCESSORS, *_LIBRARIES]:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
if os.environ["LAB_FRAMEWORK"] == "llamafactory":  # it imports every model's config, which is a third of a tiny run
    transformers.AutoModelForImageTextToText._model_mapping.keys()

gc.freeze()  # or each fork copies every page that the collector walks


def _start_probe(name, source):
    defined = {}
    exec(source, defined)
    defined[name](lambda value: spy.record(kind="note", value=value))


def main(command, environment, folder, log, probe):
    multiprocessing.set_start_method("fork", force=True)
    sys.path[:0] = _SIDE_PACKAGES  # each fork is given pytest's path
    os.setsid()
    os.environ.update(environment)
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    faulthandler.enable()
    spy.install(transformers.Trainer)
    if probe:
        _start_probe(*probe)
    program, action, *arguments = command
    if program == "llamafactory-cli" and "RANK" in environment:  # what its torchrun relaunch runs
        sys.argv = [program, *arguments]
        runpy.run_path(sys.modules["llamafactory.launcher"].__file__, run_name="__main__")
    elif program == "swift":  # its command line turns the YAML into flags, and starts this file with them
        cli = sys.modules["swift.cli.main"]
        (getattr(cli, "parse_yaml_args", None) or cli.prepare_config_args)(arguments)
        sys.argv = [program, *arguments]
        runpy.run_module(f"swift.cli.{action}", run_name="__main__")
    elif (program, action) == ("python", "-m"):
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__")
    elif program == "python":
        sys.argv = [action, *arguments]
        runpy.run_path(action, run_name="__main__")
    else:
        sys.argv = command
        sys.exit(
            importlib.import_module(
                {"llamafactory-cli": "llamafactory.cli", "trainfeed": "trainfeed.cli"}[program]
            ).main()
        )
