"""Carries TRAINFEED_ENABLE and the reader's settings to other processes. Ray's agents import it, so it is light."""

import json
import os
from types import ModuleType
from typing import Any

from trainfeed.errors import SettingsError
from trainfeed.runtime import patching
from trainfeed.runtime.patching import Original
from trainfeed.settings import ENABLE_VARIABLE, ENV_PREFIX, READER_SETTINGS, Settings, parse_boolean


def is_enabled() -> bool:
    """Return whether TRAINFEED_ENABLE is on."""
    value = os.environ.get(ENABLE_VARIABLE) or "0"
    try:
        return parse_boolean(value)
    except ValueError as error:
        raise SettingsError(f"{ENABLE_VARIABLE} must be {error}; got {value!r}.") from None


def variables_for(settings: Settings) -> dict[str, str]:
    """Return the variables that give another process this reader. Paths are absolute, since its folder may differ."""
    variables = {ENABLE_VARIABLE: "1"}
    for name in settings.given.intersection(READER_SETTINGS):
        value = getattr(settings, name)
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, tuple) else str(value)
        variables[ENV_PREFIX + name.upper()] = text
    return variables


def reach_ray(ray: ModuleType) -> None:
    """Make `ray.init` pass the variables on. The workers of a cluster that already runs inherit nothing from here."""
    patching.add_switch(ray, "init", _init_ray)


def _init_ray(original: Original, /, *args: object, **kwargs: Any) -> object:
    if not is_enabled():
        return original(*args, **kwargs)
    # Ray refuses a variable that is set both here and by `ray job submit`.
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    taken = job.get("env_vars") or {}
    ours = {name: value for name, value in variables_for(Settings.load()).items() if name not in taken}
    given = kwargs.get("runtime_env") or getattr(kwargs.get("job_config"), "runtime_env", None) or {}
    kwargs["runtime_env"] = {**given, "env_vars": {**ours, **(given.get("env_vars") or {})}}
    return original(*args, **kwargs)
