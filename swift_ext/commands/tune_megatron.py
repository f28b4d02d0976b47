"""Maps what `trainfeed tune` tries to Megatron-SWIFT's arguments."""

from pathlib import Path

from swift_ext.commands.tune import SwiftTuneAdapter
from trainfeed.commands.job import Config, read_config
from trainfeed.commands.tune.adapter import KEPT, RECOMPUTED, Knob, is_installed
from trainfeed.commands.tune.config_text import Change, with_changes
from trainfeed.commands.tune.records import MOST_STEPS, Facts

_OWN_ARGUMENTS = {
    *("micro_batch_size", "global_batch_size", "mcore_model", "mcore_adapter", "train_iters", "recompute_granularity"),
    *(f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "expert_model", "context")),
}
_LAYERS = ("recompute_method", "recompute_num_layers")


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
                Change("recompute_granularity", "full", RECOMPUTED),
                Change("recompute_method", "uniform", "needed with recompute_granularity: full"),
                Change("recompute_num_layers", 1, "needed with recompute_granularity: full"),
            ],
            "selective": partly("selective", "only the attention is computed again"),
            "none": partly("none", KEPT),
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
