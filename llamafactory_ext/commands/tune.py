"""Maps what `trainfeed tune` tries to LLaMA-Factory's arguments. It imports nothing from the framework."""

from pathlib import Path

import yaml

from llamafactory_ext.key import KEY, only_switches_on, settings_from
from trainfeed.commands.tune.adapter import SAVES_MEMORY, SAVES_TIME, Knob, TuneAdapter, is_installed, trainer_knobs
from trainfeed.commands.tune.config_text import Change
from trainfeed.commands.tune.records import Facts
from trainfeed.errors import TrainfeedError

_ATTENTION = {"eager": "disabled", "sdpa": "sdpa", "flash_attention_2": "fa2"}  # by transformers' name


def _merged(key: str, value: object) -> list[Change]:
    """Return the changes of one override. LLaMA-Factory merges a mapping into the config's, key by key."""
    if not (isinstance(value, dict) and value):
        return [Change(key, value)]
    return [change for name, part in value.items() for change in _merged(f"{key}.{name}", part)]


class LlamaFactoryTuneAdapter(TuneAdapter):
    """Writes the trial configs and command lines of LLaMA-Factory."""

    name = "LLaMA-Factory"
    program, module = "llamafactory-cli", "llamafactory_ext"  # the module needs no start-up hook
    length_limit = "cutoff_len"

    @staticmethod
    def overrides(words: list[str]) -> list[Change]:
        changes = []
        for word in words:
            key, equals, value = word.partition("=")
            try:
                if not equals or not key or key.startswith("-"):
                    raise yaml.YAMLError
                changes += _merged(key, yaml.safe_load(value))
            except yaml.YAMLError:
                raise TrainfeedError(f"{word!r} is neither an option nor an override, key=value.") from None
        # `trainfeed=true` would replace the config's block of settings. Where there is none, `switch_on` adds it.
        return [change for change in changes if not (change.key == KEY and only_switches_on(change.value))]

    def arguments(self) -> list[str]:
        return ["train"]

    def refuse_what_cannot_be_tuned(self) -> None:
        super().refuse_what_cannot_be_tuned()
        if not self.is_set("do_train"):
            raise TrainfeedError("The config does not train. Set do_train: true.")
        if self.config.get("stage") == "ppo" or self.is_set("use_hyper_parallel"):
            raise TrainfeedError("This config has a training loop of its own, which a trial cannot measure.")

    def switch_on(self) -> list[Change]:
        return [] if settings_from(self.config.get(KEY)) else [Change(KEY, True, "the trials ran with trainfeed on")]

    def for_a_trial(self, output: Path, is_first: bool) -> list[Change]:
        changes = super().for_a_trial(output, is_first)
        changes += [Change(name, None) for name in ("use_swanlab", "enable_torch_profiler", "profile_modules")]
        saved = self.config.get("tokenized_path")
        if saved and not Path(str(saved)).exists():  # a trial would write it
            changes.append(Change("tokenized_path", None))
        if not is_first:
            changes.append(Change("overwrite_cache", None))
        return changes

    def knobs(self, facts: Facts) -> dict[str, Knob]:
        checkpointing = {
            "on": [Change("disable_gradient_checkpointing", False, SAVES_MEMORY)],
            "off": [Change("disable_gradient_checkpointing", True, SAVES_TIME)],
        }
        if self.is_set("gradient_checkpointing"):  # the trainer's own switch would turn it on again
            checkpointing["off"].append(Change("gradient_checkpointing", False, SAVES_TIME))
        backends = ["sdpa", "eager"] if facts.device == "cpu" else ["sdpa"]
        if facts.device != "cpu" and is_installed("flash_attn"):
            backends.insert(0, "flash_attention_2")
        attention = {name: [Change("flash_attn", _ATTENTION[name], f"{name} attention")] for name in backends}
        return trainer_knobs(facts, checkpointing, attention, "enable_liger_kernel")

    def fast_sampling(self) -> list[Change]:
        return [Change(f"{KEY}.video_sampling", "fast"), Change("tokenized_path", None)]

    def fewer_frames(self, facts: Facts) -> list[Change]:
        return [
            Change("video_fps", facts.options["video_fps"] / 2),
            Change("video_maxlen", max(facts.options["video_maxlen"] // 2, 1)),
            Change("tokenized_path", None),
        ]

    def packing(self, facts: Facts) -> list[Change]:
        if facts.options.get("stage") != "sft":
            return []
        return [Change("packing", True), Change("neat_packing", True), Change("tokenized_path", None)]
