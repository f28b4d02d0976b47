"""Maps what `trainfeed tune` tries to ms-swift's and Megatron-SWIFT's arguments. It imports neither of them."""

from pathlib import Path

from swift_ext.modules import is_version_3
from swift_ext.register import PLUGIN, PLUGIN_KEYS
from trainfeed.commands.job import Config, read_config
from trainfeed.commands.tune.adapter import SAVES_MEMORY, SAVES_TIME, Knob, TuneAdapter, is_installed, trainer_knobs
from trainfeed.commands.tune.config_text import Change, as_mapping, with_changes
from trainfeed.commands.tune.records import MOST_STEPS, Facts
from trainfeed.errors import TrainfeedError
from trainfeed.report.rules.data import GENERATING

# By transformers' name: ms-swift's name, and the module that it needs.
_FLASH = {
    "flash_attention_3": ("flash_attention_3", "flash_attn_interface"),
    "flash_attention_2": ("flash_attn", "flash_attn"),
}
_FRAME_DEFAULTS = {"FPS": 2.0, "FPS_MAX_FRAMES": 768}  # of qwen-vl-utils
_OWN_ARGUMENTS = {
    *("micro_batch_size", "global_batch_size", "mcore_model", "mcore_adapter", "train_iters", "recompute_granularity"),
    *(f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "expert_model", "context")),
}
_LAYERS = ("recompute_method", "recompute_num_layers")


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

    def arguments(self) -> list[str]:
        action = "rlhf" if self.config.get("rlhf_type") else "sft"
        return [action, "--config"] if is_version_3() else [action]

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
            "on": [Change("gradient_checkpointing", True, SAVES_MEMORY)],
            "off": [Change("gradient_checkpointing", False, SAVES_TIME)],
        }
        if self.is_set("vit_gradient_checkpointing"):
            checkpointing["off"].append(Change("vit_gradient_checkpointing", False, SAVES_TIME))
        backends = {"sdpa": "sdpa", "eager": "eager"}
        if facts.device != "cpu":
            backends = {name: own for name, (own, module) in _FLASH.items() if is_installed(module)}
            backends.update({} if facts.options.get("padding_free") else {"sdpa": "sdpa"})
        attention = {name: [Change("attn_impl", own, f"{name} attention")] for name, own in backends.items()}
        knobs = trainer_knobs(facts, checkpointing, attention, "use_liger_kernel")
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


def is_megatron(config: Config) -> bool:
    """Return whether these arguments, with the command line's overrides applied, are Megatron-SWIFT's."""
    return any(config.get(name) is not None for name in _OWN_ARGUMENTS)


def arguments_of(path: Path, overrides: list[str]) -> Config:
    """Read an ms-swift config, and apply the command line's overrides to it."""
    return with_changes(read_config(path), SwiftTuneAdapter.overrides(overrides))


class MegatronTuneAdapter(SwiftTuneAdapter):
    """Writes the trial configs and command lines of Megatron-SWIFT."""

    name = "Megatron-SWIFT"
    has_a_trainer = False
    program, module = "megatron", "swift.cli._megatron.main"

    def for_a_trial(self, output: Path, is_first: bool) -> list[Change]:
        return [
            Change("output_dir", str(output)),
            Change("report_to", "tensorboard"),  # it has no "none"
            Change("tensorboard_dir", str(output / "runs")),
            Change("train_iters", 2 * MOST_STEPS),
            Change("num_train_epochs", None),
            Change("finetune", True),  # start from step 0, whatever the checkpoint says
            *(Change(name, None) for name in ("lr_warmup_iters", "lr_decay_iters")),  # they could lie past its end
            *self.common_trial_changes(is_first),
        ]

    def batch(self, size: int, facts: Facts) -> list[Change]:
        why = "better GPU utilization" if size > facts.batch else "less memory"
        return [Change("micro_batch_size", size, f"{why}, at the same global_batch_size")]

    def why_batch_matters(self, size: int, facts: Facts) -> str | None:
        if facts.samples % size != facts.samples % facts.batch:
            return "Megatron's sampler shuffles only the rows that fill whole micro-batches"
        return super().why_batch_matters(size, facts)

    def step_of_packs(self, packs: int, facts: Facts) -> list[Change]:
        return [Change("micro_batch_size", 1), Change("global_batch_size", packs * facts.ranks)]

    def knobs(self, facts: Facts) -> dict[str, Knob]:
        def partly(granularity: str, why: str) -> list[Change]:
            layers = [Change(name, None, "used only with recompute_granularity: full") for name in _LAYERS]
            return [Change("recompute_granularity", granularity, why), *layers]

        checkpointing = {
            "full": [
                Change("recompute_granularity", "full", SAVES_MEMORY),
                Change("recompute_method", "uniform", "needed with recompute_granularity: full"),
                Change("recompute_num_layers", 1, "needed with recompute_granularity: full"),
            ],
            "selective": partly("selective", "only the attention is computed again"),
            "none": partly("none", SAVES_TIME),
        }
        backends = ["flash", "fused"] if is_installed("flash_attn") else ["fused"]
        attention = {name: [Change("attention_backend", name, f"{name} attention")] for name in backends}
        knobs = {
            "recomputation": Knob(facts.recomputation or "none", checkpointing),
            "attention": Knob(str(facts.attention), attention),
        }
        if facts.experts:
            knobs["expert parallelism"] = self._expert_parallelism(facts)
            if not facts.options.get("moe_permute_fusion"):
                knobs["permute fusion"] = Knob("off", {"on": [Change("moe_permute_fusion", True, "a fused kernel")]})
        return knobs

    def _expert_parallelism(self, facts: Facts) -> Knob:
        """Return the possible sizes of expert parallelism, those nearest to the current size first."""

        def size_of(kind: str) -> int:
            return int(facts.options.get(f"{kind}_parallel_size") or 1)

        now, room = size_of("expert_model"), facts.processes // size_of("pipeline_model") // size_of("expert_tensor")
        sizes = [size for size in range(1, room + 1) if room % size == 0 and facts.experts % size == 0]
        sizes.sort(key=lambda size: max(size / now, now / size))
        why = "tokens travel between fewer ranks, or experts take less memory"
        return Knob(str(now), {str(size): [Change("expert_model_parallel_size", size, why)] for size in sizes})

    def packing(self, facts: Facts) -> list[Change]:
        return [Change("packing", True)]
