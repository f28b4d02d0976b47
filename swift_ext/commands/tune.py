"""Maps what `trainfeed tune` tries to ms-swift's arguments. It imports nothing from the framework."""

import sys
from pathlib import Path

from swift_ext.modules import is_version_3
from swift_ext.register import PLUGIN, PLUGIN_KEYS
from trainfeed.commands.tune.adapter import KEPT, RECOMPUTED, Knob, TuneAdapter, is_installed
from trainfeed.commands.tune.config_text import Change, as_mapping
from trainfeed.commands.tune.records import Facts
from trainfeed.errors import TrainfeedError
from trainfeed.report.rules.batches import GENERATING

# By transformers' name: ms-swift's name, and the module that it needs.
_FLASH = {
    "flash_attention_3": ("flash_attention_3", "flash_attn_interface"),
    "flash_attention_2": ("flash_attn", "flash_attn"),
}
_FRAME_DEFAULTS = {"FPS": 2.0, "FPS_MAX_FRAMES": 768}  # of qwen-vl-utils


def _value_of(word: str) -> object:
    """Parse a value, but only if it gives the same text again: ms-swift turns each value back into text."""
    if word.isascii() and word.isdecimal() and word == str(int(word)):
        return int(word)
    return {"true": True, "false": False}.get(word, word)


class SwiftTuneAdapter(TuneAdapter):
    """Writes the trial configs and command lines of ms-swift."""

    name = "ms-swift"
    length_limit = "max_length"
    program, module = "swift", "swift.cli.main"

    @staticmethod
    def overrides(words: list[str]) -> list[Change]:
        given: dict[str, list[object]] = {}
        values: list[object] | None = None
        for word in words:
            if word.startswith("--"):
                key, equals, value = word[2:].partition("=")
                given[key.replace("-", "_")] = values = [_value_of(value)] if equals else []
            elif values is None:
                raise TrainfeedError(f"{word!r} is neither an option nor an override, --key value.")
            else:
                values.append(_value_of(word))
        return [Change(key, found if len(found) > 1 else [*found, True][0]) for key, found in given.items()]

    def _arguments(self) -> list[str]:
        action = "rlhf" if self.config.get("rlhf_type") else "sft"
        return [action, "--config"] if is_version_3() else [action]

    def command(self) -> list[str]:
        return [sys.executable, "-m", self.module, *self._arguments()]

    def typed_command(self) -> list[str]:
        return [self.program, *self._arguments()]

    def flags_to_switch_on(self) -> str:
        if any(Path(plugin).name == PLUGIN.name for key in PLUGIN_KEYS for plugin in self._listed(key)):
            return ""
        free_key = "external_plugins" if self._listed("custom_register_path") else "custom_register_path"
        return f'--{free_key} "$(trainfeed swift-plugin)"'

    def variable(self, name: str) -> str | None:
        in_config = as_mapping(self.config.get("ENV")).get(name)
        return super().variable(name) or (None if in_config is None else str(in_config))

    def _listed(self, key: str) -> list[str]:
        value = self.config.get(key) or []
        return list(map(str, value if isinstance(value, list) else [value]))

    def refuse_what_cannot_be_tuned(self) -> None:
        super().refuse_what_cannot_be_tuned()
        if self.config.get("rlhf_type") in GENERATING:
            raise TrainfeedError(
                f"{self.config['rlhf_type']} generates as it trains, so no two trials could be compared. "
                "tune supports only supervised and preference training."
            )

    def for_a_trial(self, output: Path, is_first: bool) -> list[Change]:
        changes = [*super().for_a_trial(output, is_first), *self.common_trial_changes(is_first)]
        return changes + [Change(name, None) for name in ("create_checkpoint_symlink", "use_flash_ckpt")]

    def common_trial_changes(self, is_first: bool) -> list[Change]:
        """Return the changes that every trial needs, in Megatron-SWIFT too."""
        return [
            Change("external_plugins", [*self._listed("external_plugins"), str(PLUGIN)]),
            Change("add_version", False),
            Change("check_model", False),  # it asks the hub
            Change("callbacks", None),
            *([] if is_first else [Change("load_from_cache_file", True)]),
        ]

    def why_batch_matters(self, size: int, facts: Facts) -> str | None:
        if facts.options.get("rpo_alpha") or facts.options.get("rlhf_type") in ("orpo", "cpo", "simpo"):
            return "the loss can have a term that is the mean over a batch's tokens"
        return super().why_batch_matters(size, facts)

    def knobs(self, facts: Facts) -> dict[str, Knob]:
        checkpointing = {
            "on": [Change("gradient_checkpointing", True, RECOMPUTED)],
            "off": [Change("gradient_checkpointing", False, KEPT)],
        }
        if self.is_set("vit_gradient_checkpointing"):
            checkpointing["off"].append(Change("vit_gradient_checkpointing", False, KEPT))
        backends = {"sdpa": "sdpa", "eager": "eager"}
        if facts.device != "cpu":
            backends = {name: own for name, (own, module) in _FLASH.items() if is_installed(module)}
            backends.update({} if facts.options.get("padding_free") else {"sdpa": "sdpa"})
        attention = {name: [Change("attn_impl", own, f"{name} attention")] for name, own in backends.items()}
        knobs = {
            "recomputation": Knob("on" if facts.recomputation else "off", checkpointing),
            "attention": Knob(str(facts.attention), attention),
        }
        if facts.device != "cpu" and is_installed("liger_kernel") and not facts.options.get("use_liger_kernel"):
            knobs["liger"] = Knob("off", {"on": [Change("use_liger_kernel", True, "fused kernels")]})
        if set(backends) & set(_FLASH) and not facts.options.get("padding_free"):
            knobs["padding-free"] = Knob("off", {"on": [Change("padding_free", True, "a batch needs no padding")]})
        return knobs

    def _set_variable(self, name: str, value: object) -> Change:
        """Set a variable in `model_kwargs`. That overrides the environment and ENV, and exists in version 3 too."""
        given = {str(key).upper(): key for key in as_mapping(self.config.get("model_kwargs"))}
        return Change(f"model_kwargs.{given.get(name, name.lower())}", value)

    def fast_sampling(self) -> list[Change]:
        return [self._set_variable("TRAINFEED_VIDEO_SAMPLING", "fast")]

    def fewer_frames(self, facts: Facts) -> list[Change]:
        now = {name: float(facts.options.get(name, usual)) for name, usual in _FRAME_DEFAULTS.items()}
        return [
            self._set_variable("FPS", now["FPS"] / 2),
            self._set_variable("FPS_MAX_FRAMES", max(int(now["FPS_MAX_FRAMES"]) // 4 * 2, 2)),  # frames come in pairs
        ]

    def packing(self, facts: Facts) -> list[Change]:
        if facts.device == "cpu" or not is_installed("flash_attn"):
            return []
        has_flash = facts.attention in _FLASH
        return [Change("packing", True), *([] if has_flash else [Change("attn_impl", "flash_attn")])]
