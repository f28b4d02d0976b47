"""Adds the `trainfeed` key to LLaMA-Factory's parsers. Until a run sets it, nothing else is imported or patched."""

import json
import os
import sys
import typing
from collections.abc import Mapping, Sequence
from types import ModuleType, NoneType, UnionType
from typing import Any

from trainfeed.commands.tune import TRIAL_VARIABLE
from trainfeed.commands.tune.records import side_of_verify
from trainfeed.errors import SettingsError
from trainfeed.runtime import packages, patching, workers
from trainfeed.runtime.patching import Original
from trainfeed.runtime.session import Session
from trainfeed.settings import Settings, parse_boolean

KEY = "trainfeed"
Given = Mapping[str, object] | Sequence[str]  # a config, or a command line


def add_key(parser_module: ModuleType) -> None:
    """Make the parser accept the key. These patches last as long as the process."""
    patching.add_switch(parser_module, "_parse_args", _parse)
    # Without the start-up hook, other modules have already imported this function by name.
    for name in ("llamafactory.hparams", "llamafactory.train.tuner"):
        if hasattr(sys.modules.get(name), "read_args"):
            patching.add_switch(sys.modules[name], "read_args", _read_keeping_settings)
    patching.add_switch(parser_module, "read_args", _read_keeping_settings)


def only_switches_on(value: object) -> bool:
    """Return whether this value of the key is a form of `true`, and so says nothing about the settings."""
    try:
        return parse_boolean(value)
    except ValueError:
        return False


def _read_keeping_settings(original: Original, /, args: Given | None = None) -> Given:
    """Read the arguments. The override `trainfeed=true` does not replace the config's block of settings."""
    given: Given = original(args)
    if args is not None or not isinstance(given, Mapping) or not only_switches_on(given.get(KEY)):
        return given
    with patching.replaced(sys, "argv", [word for word in sys.argv if not _is_switch(word)]):
        settings = original(None).get(KEY)
    return {**given, KEY: settings} if settings_from(settings) else given


def _is_switch(override: str) -> bool:
    key, _, value = override.partition("=")
    return key == KEY and only_switches_on(value)


def _parse(original: Original, /, parser: Any, args: Given | None = None, *rest: Any, **kwargs: Any) -> Any:
    args = typing.cast(Given, packages.module("llamafactory.hparams.parser").read_args(args))
    if isinstance(args, Mapping):
        # A copy: the same dict is parsed twice, and sent to Ray's workers.
        value, args = args.get(KEY), {name: value for name, value in args.items() if name != KEY}
    else:
        value, args = _take_flag(list(args))
        parser.add_argument(f"--{KEY}", nargs="?", help="Switch trainfeed on: true, or its settings as JSON.")
    settings = settings_from(value)
    if settings is not None and isinstance(args, Mapping):
        _refuse_text_for_numbers(parser.dataclass_types, args)
    parsed = original(parser, args, *rest, **kwargs)
    parsed = parsed[: len(parser.dataclass_types)]
    if any(hasattr(group, "per_device_train_batch_size") for group in parsed):
        Session.close_all()  # an earlier `run_exp` in this process may have had it on
        if settings is not None:
            _switch_on(settings, args, *parsed)
    elif any(hasattr(group, "max_new_tokens") for group in parsed):
        if value is None and workers.is_enabled():  # scripts/vllm_infer.py has no way to pass the key
            settings = Settings.load()
        _start_inference(settings, args, *parsed[:2])
    return parsed


def _start_inference(settings: Settings | None, given: Given, model: Any, data: Any) -> None:
    """Switch on for a chat or a server. An export keeps a local model's record even without the key."""
    if model.export_dir and (tuner := sys.modules.get("llamafactory.train.tuner")):
        folder = (model.adapter_name_or_path or [model.model_name_or_path])[-1]
        if settings or os.path.isfile(os.path.join(folder, model.adapter_folder or "", "trainfeed_video.json")):
            from llamafactory_ext.inference import load_for_export

            patching.add_switch(tuner, "load_model", load_for_export)
    elif settings is not None:
        from llamafactory_ext.patches import switch_on_for_chat

        Session.close_all()
        switch_on_for_chat(settings, given, model, data)


def _switch_on(settings: Settings, given: Given, *groups: Any) -> None:
    from llamafactory_ext.patches import LlamaFactorySession, switch_on

    if side := side_of_verify():
        from llamafactory_ext import verify_run
        from trainfeed.commands.verify.in_run import with_own_cache

        if side != "trainfeed":
            verify_run.start_reference(side, settings, groups[1])
            return
        settings = with_own_cache(settings)
    switch_on(settings, given, *groups)
    session = LlamaFactorySession.current()
    if side:
        verify_run.start_first_run(session)
    elif TRIAL_VARIABLE in os.environ:
        from trainfeed.commands.tune.trial.probe import TrainerProbe

        session.hooks = TrainerProbe(session)


def _refuse_text_for_numbers(groups: Sequence[type], config: Mapping[str, object]) -> None:
    """Refuse text where a number is needed. LLaMA-Factory accepts it, and fails later without naming the argument."""
    wrong = []
    for group in groups:
        for name, hint in typing.get_type_hints(group).items():
            is_union = typing.get_origin(hint) in (typing.Union, UnionType)
            is_number = set(typing.get_args(hint) if is_union else [hint]) <= {int, float, NoneType}
            if is_number and isinstance(config.get(name), str):
                wrong.append(f"{name}: {config[name]!r}")
    if wrong:
        raise SettingsError(
            f"The config has text where a number is needed ({', '.join(wrong)}). Write each without quotes."
        )


def _take_flag(args: list[str]) -> tuple[str | bool | None, list[str]]:
    for at, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if flag != f"--{KEY}":
            continue
        before, after = args[:at], args[at + 1 :]
        if equals:
            return value, before + after
        if after and not after[0].startswith("--"):
            return after[0], before + after[1:]
        return True, before + after
    return None, args


def settings_from(value: object) -> Settings | None:
    """Return the settings that a value of the key gives, or None if it leaves trainfeed off."""
    try:
        value = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
        is_on = isinstance(value, Mapping) or (value is not None and parse_boolean(value))
    except ValueError:
        raise SettingsError(f"{KEY} must be true, false or a mapping of settings; got {value!r}.") from None
    return Settings.load(value if isinstance(value, Mapping) else None) if is_on else None


def refuse_v1(parser_module: ModuleType) -> None:
    """Make LLaMA-Factory v1 refuse a config that switches trainfeed on, and accept one that switches it off."""

    def parse(original: Original, parser: object, /, args: Mapping[str, object], *rest: Any, **kwargs: Any) -> object:
        if settings_from(args.get(KEY)):
            raise SettingsError(
                "trainfeed cannot apply to LLaMA-Factory v1 through this key. Unset USE_V1, or remove the key. "
                "For the video reader alone, set TRAINFEED_ENABLE=1."
            )
        return original(parser, {name: value for name, value in args.items() if name != KEY}, *rest, **kwargs)

    patching.add_switch(parser_module.HfArgumentParser, "parse_dict", parse)
