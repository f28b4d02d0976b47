"""Switches trainfeed on once ms-swift has its arguments. `model_kwargs` reach the environment after plugins load."""

import argparse
import os
from pathlib import Path
from typing import Any

from swift_ext.modules import swift_module
from trainfeed.commands.tune import TRIAL_VARIABLE
from trainfeed.commands.tune.records import side_of_verify
from trainfeed.runtime import packages, patching
from trainfeed.runtime.patching import Original
from trainfeed.runtime.session import Session
from trainfeed.settings import Settings

PLUGIN = Path(__file__).parent / "plugin" / "trainfeed_swift_plugin.py"
PLUGIN_KEYS = ("external_plugins", "custom_register_path")
_TRAINING = {"SftArguments", "TrainArguments", "MegatronSftArguments", "MegatronTrainArguments"}
_EXPORTS = {"ExportArguments", "MegatronExportArguments"}
# `swift app` and `swift eval` start `swift deploy` in a new process. `swift rollout` gets its model from a trainer.
_NO_MODEL_HERE = {"AppArguments", "EvalArguments", "RolloutArguments"}
_MAX_LENGTH = "_trainfeed_max_length"  # on the arguments, so that it goes with them to such a process
_files: set[str] = set()


def register(file: str) -> None:
    """Switch trainfeed on in each run that names the plugin `file`."""
    _files.add(os.path.realpath(file))
    arguments = packages.module("swift.arguments.base_args.base_args", "swift.llm.argument.base_args.base_args")
    patching.add_switch(arguments.BaseArguments, "_init_model_kwargs", _start)
    pipeline = swift_module("pipeline").SwiftPipeline
    # In both versions, this is the only call between a pipeline's complete arguments and the loading of its model.
    patching.add_switch(pipeline, "_compat_dsw_gradio", _start_inference)
    patching.add_switch(pipeline, "main", _run_export)


def _is_ours(plugin: str) -> bool:
    return os.path.realpath(os.path.expanduser(plugin)) in _files


def _load_replaced_plugins(args: Any) -> None:
    """Load the config's own plugin files, where the flag that switches trainfeed on has replaced them.

    ms-swift turns a config into flags. Of a flag that is given twice, it keeps only the last.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for key in PLUGIN_KEYS:
        parser.add_argument(f"--{key}", f"--{key.replace('_', '-')}", nargs="*", action="append", default=[])
    for uses in vars(parser.parse_known_args()[0]).values():
        if len(uses) > 1 and uses[-1] and all(map(_is_ours, uses[-1])):
            for plugin in (plugin for plugin in uses[-2] if not _is_ours(plugin)):
                packages.module("swift.utils").import_external_file(plugin)
                args.external_plugins.append(plugin)


def _class_names(instance: object) -> set[str]:
    return {kind.__name__ for kind in type(instance).__mro__}


def _names_our_plugin(args: Any) -> bool:
    return any(map(_is_ours, [*args.external_plugins, *(args.custom_register_path or ())]))


def _start(original: Original, args: Any, /) -> None:
    original(args)
    if not _TRAINING & _class_names(args):
        setattr(args, _MAX_LENGTH, args.max_length)
        return
    Session.close_all()  # an earlier run in this process may have had it on
    if _names_our_plugin(args):
        _load_replaced_plugins(args)
        _switch_on(Settings.load(), args)


def _start_inference(original: Original, args: Any, /) -> None:
    original(args)
    kinds = _class_names(args)
    if "InferArguments" not in kinds or kinds & _NO_MODEL_HERE:
        return
    Session.close_all()
    if _names_our_plugin(args):
        from swift_ext.inference import start

        start.switch_on(args, getattr(args, _MAX_LENGTH, None), serves="DeployArguments" in kinds)


def _run_export(original: Original, pipeline: Any, /) -> object:
    if not _class_names(pipeline.args) & _EXPORTS or not _names_our_plugin(pipeline.args):
        return original(pipeline)
    from swift_ext.inference import start

    return start.export(original, pipeline)


def _switch_on(settings: Settings, args: Any) -> None:
    from swift_ext.patches import MEGATRON, SwiftSession, switch_on

    if side := side_of_verify():
        from swift_ext import verify_run
        from trainfeed.commands.verify.in_run import with_own_cache

        if side != "trainfeed":
            verify_run.start_reference(side, settings)
            return
        settings = with_own_cache(settings)
    switch_on(settings, args)
    session = SwiftSession.current()
    if side:
        verify_run.start_first_run(session)
    elif TRIAL_VARIABLE in os.environ:
        from swift_ext.megatron.trial import MegatronProbe
        from trainfeed.commands.tune.trial.probe import TrainerProbe

        session.hooks = (MegatronProbe if session.framework.name == MEGATRON else TrainerProbe)(session)
