"""What the core asks of a framework. The defaults suit a plain `transformers.Trainer`."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from trainfeed.schedule.dealer import Dealing, accelerate_dealing
from trainfeed.schedule.provenance import Provenance
from trainfeed.schedule.rows import Rows

# tokens: a sample's loss can be switched off through its labels. samples: it cannot. groups: GRPO and its kin.
LossKind = Literal["tokens", "samples", "groups"]


@dataclass
class Host:
    name: str = "transformers"
    loss_kind: LossKind | None = None
    unset: Collection[str] = ()  # the loader arguments that the user left to the framework
    options: dict[str, Any] = field(default_factory=dict)  # its own arguments, beside the trainer's
    provenance: Provenance = field(default_factory=Provenance)

    def rows(self, dataset: Any) -> Rows:
        return Rows(dataset)

    def dealing(self, loader: Any) -> Dealing | None:
        """How the loader shares rows among ranks, or None if we cannot tell."""
        return accelerate_dealing(loader)

    def loss_kind_of(self, trainer: Any) -> LossKind:
        if self.loss_kind:
            return self.loss_kind
        if hasattr(trainer, "num_generations"):
            return "groups"
        from_trl = {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
        only_sft = not from_trl or ("SFTTrainer" in from_trl and "GKDTrainer" not in from_trl)
        can_generate = getattr(trainer.model, "can_generate", bool)
        return "tokens" if only_sft and can_generate() else "samples"
