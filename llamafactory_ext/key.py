"""Teaches LLaMA-Factory's parsers the `trainfeed` key. Until a run sets it, nothing else is imported or patched."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from trainfeed import activation, patching
from trainfeed.errors import SettingsError
from trainfeed.settings import Settings, parse_boolean

KEY = "trainfeed"


def add_key(parser_module: Any) -> None:
    patching.wrap(parser_module, "_parse_args", _parse, permanent=True)


def _parse(original: Callable[..., Any], /, parser: Any, args: Any = None, *rest: Any, **kwargs: Any) -> Any:
    args = patching.module("llamafactory.hparams.parser").read_args(args)
    if isinstance(args, Mapping):
        # A copy: the same dict is parsed twice, and sent to Ray's workers.
        value, args = args.get(KEY), {name: value for name, value in args.items() if name != KEY}
    else:
        value, args = _take_flag(list(args))
        parser.add_argument(f"--{KEY}", nargs="?", help="Switch trainfeed on: true, or its settings as JSON.")
    settings = settings_from(value)
    parsed = original(parser, args, *rest, **kwargs)
    parsed = parsed[: len(parser.dataclass_types)]
    if any(hasattr(group, "per_device_train_batch_size") for group in parsed):
        if settings is None:
            activation.deactivate()  # an earlier `run_exp` in this process may have had it on
        else:
            from llamafactory_ext.hooks import switch_on

            switch_on(settings, args, *parsed)
    return parsed


def _take_flag(args: list[str]) -> tuple[Any, list[str]]:
    for at, word in enumerate(args):
        flag, equals, value = word.partition("=")
        if flag == f"--{KEY}":
            takes_next = not equals and at + 1 < len(args) and not args[at + 1].startswith("--")
            return value if equals else args[at + 1] if takes_next else True, args[:at] + args[at + 1 + takes_next :]
    return None, args


def settings_from(value: Any) -> Settings | None:
    """None when trainfeed is off."""
    try:
        value = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value
        is_on = isinstance(value, Mapping) or (value is not None and parse_boolean(value))
    except ValueError:
        raise SettingsError(f"{KEY} must be true, false or a mapping of settings; got {value!r}.") from None
    return Settings.load(value if isinstance(value, Mapping) else None) if is_on else None


def refuse_v1(parser_module: Any) -> None:
    def parse(original: Callable[..., Any], parser: Any, /, args: Any, *rest: Any, **kwargs: Any) -> Any:
        if settings_from(args.get(KEY)):
            raise SettingsError(
                "trainfeed cannot apply to LLaMA-Factory v1. Unset USE_V1, or remove the trainfeed key."
            )
        return original(parser, {name: value for name, value in args.items() if name != KEY}, *rest, **kwargs)

    patching.wrap(parser_module.HfArgumentParser, "parse_dict", parse, permanent=True)
