"""Switches `share_prefix` and `label_logits` on for one trainer, as far as its real model and loss allow."""

import math
from collections.abc import Callable
from typing import Any

from accelerate.utils import extract_model_from_parallel
from torch.nn import Module
from transformers import Trainer

from trainfeed.loader.fillers import Batch
from trainfeed.loader.framework import Framework
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.prefix import label_logits, self_check
from trainfeed.prefix.model_hooks import ModelHooks
from trainfeed.prefix.models import ModelParts
from trainfeed.prefix.shared_batch import SharedBatch
from trainfeed.runtime import console
from trainfeed.runtime.json_files import Record
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import Session
from trainfeed.trainer.balance_setup import foreign_code

_SET_TO_FALSE = "it is set to false"
_MODELS = ("model", "ref_model", "teacher_model")
_LOSS_METHODS = ("compute_loss", "concatenated_forward", "get_batch_loss_metrics")


class PrefixSetup:
    """Decides where the two settings apply, hooks the trainer's models, and has them check themselves."""

    def __init__(self, trainer: Trainer, session: Session, framework: Framework) -> None:
        """Raise SettingsError if the user asked for a setting that cannot apply."""
        self._trainer, self._session, self._framework = trainer, session, framework
        self.in_training: Callable[[], BatchMetadata | None] = lambda: None  # the batch that is being trained
        self.keeps_logits = False  # true while an evaluation gathers them
        self._hooks: dict[str, ModelHooks] = {}  # by the trainer's name for the model
        self._is_checked = False
        self._parts = {}
        for name in _MODELS:
            if isinstance(model := getattr(trainer, name, None), Module):
                self._parts[name] = ModelParts.of(extract_model_from_parallel(model))
        self.why_not_shared = self._decide("share_prefix", self._why_no_sharing)
        self._why_all_logits = self._decide("label_logits", self._why_no_label_logits)

    def _decide(self, setting: str, find_reason: Callable[[], str | None]) -> str | None:
        if getattr(self._session.settings, setting) is False:
            return _SET_TO_FALSE
        if why := find_reason():
            self._session.settings.refuse([setting], why)
        return why

    def _why_neither(self) -> str | None:
        args, parallelism = self._trainer.args, getattr(self._trainer.accelerator, "parallelism_config", None)
        if self._parts["model"] is None:
            return "the model is not one of transformers"
        if args.torch_compile or any(hasattr(module, "_orig_mod") for module in self._trainer.model.modules()):
            return "torch.compile would compile the model again for each shape"
        if args.n_gpu > 1:
            return "DataParallel splits each batch among the devices"
        if any(getattr(parallelism, name, False) for name in ("cp_enabled", "sp_enabled")):
            return "each sequence is split among the ranks"
        if foreign := foreign_code(self._trainer, {"trl", *self._framework.packages}, _LOSS_METHODS):
            return f"trainfeed cannot be sure which positions {foreign} reads"
        return None

    def _why_no_sharing(self) -> str | None:
        parts = self._parts["model"]
        if why := (parts and parts.why_no_sharing()) or self._why_neither() or self._framework.why_no_sharing():
            return why
        return "NEFTune gives each sequence noise of its own" if self._trainer.args.neftune_noise_alpha else None

    def _why_no_label_logits(self) -> str | None:
        if why := self._framework.why_no_label_logits() or self._why_neither():
            return why
        if getattr(self._trainer, "label_smoother", None):
            return "it is not known to be exact with label smoothing"
        reasons = (parts.why_no_label_logits() if parts else "a model is unknown" for parts in self._parts.values())
        return next(filter(None, reasons), None)

    def install(self, patches: Patches) -> None:
        """Hook the models for as long as `patches` last. Nothing is shared before `check`."""
        self._hooks, self._is_checked, checks_labels = {}, False, not self._framework.knows_collator
        for name, parts in self._parts.items():
            shares = bool(parts and not self.why_not_shared and not parts.why_no_sharing())
            if parts and (shares or not self._why_all_logits) and not self._has_hooks(parts.with_head):
                hooks = self._hooks[name] = ModelHooks(parts, self._count_pass, checks_labels)
                hooks.install(patches, shares)
        if self._session.settings.label_logits is not False and not self._trainer.args.torch_compile:
            label_logits.free_frozen_towers(patches, self._trainer.model)
        if not self._why_all_logits and (method := self._framework.label_method(self._trainer)) != "compute_loss":
            patches.wrap(self._trainer, method, self._with_short_labels)

    def _has_hooks(self, model: Module) -> bool:
        """Return whether this is a model that we have hooked, or a wrapper around one."""
        return any(module is hooks.parts.with_head for module in model.modules() for hooks in self._hooks.values())

    def _count_pass(self, shared: SharedBatch | None) -> None:
        """Record what the latest forward pass computes of the batch being trained."""
        if metadata := self.in_training():
            metadata.computed_part = len(shared) / math.prod(shared.shape) if shared else 1.0
            metadata.computed_grids = shared.video_grids if shared else None

    def check(self, model: Module) -> None:
        """Start sharing if every rank's shared pass equals its plain one. This is a collective, the first time."""
        if self._is_checked or self.why_not_shared:
            return
        self._is_checked, problems, trainer, world = True, [], self._trainer, self._session.world
        able = {name: hooks for name, hooks in self._hooks.items() if hooks.can_share}
        for name, hooks in able.items():
            wrapped = model if name == "model" else getattr(trainer, name)
            try:
                problem = self_check.why_it_differs(hooks, wrapped, trainer.args.device, trainer.accelerator.autocast)
            except Exception as error:  # the run itself may be sound, and then needs only to go on without sharing
                problem = f"it failed with {error!r}"
            problems += [f"on rank {world.rank}, {problem}" if world.size > 1 else problem] if problem else []
        if problems := world.all_gather_list(problems):
            self.why_not_shared = f"it did not pass this run's own check: {problems[0]}"
            console.say(f"share_prefix is off on all ranks, because {self.why_not_shared}. Please report this.")
        for hooks in able.values():
            hooks.shares = not problems

    def predict(self, original: Original, /, model: Module, inputs: Batch, *args: Any, **kwargs: Any) -> object:
        """Run one batch of an evaluation."""
        self.check(model)
        self.keeps_logits = not (args[0] if args else kwargs["prediction_loss_only"])
        try:
            return original(model, inputs, *args, **kwargs)
        finally:
            self.keeps_logits = False

    def compute_loss(self, original: Original, /, *args: Any, **kwargs: Any) -> object:
        """Compute the loss with few logits, in a trainer whose `compute_loss` calls the model itself."""
        if self._why_all_logits or self._framework.label_method(self._trainer) != "compute_loss":
            return original(*args, **kwargs)
        if self._hooks["model"].parts.has_value_head and self._has_hooks(args[0]):
            return original(args[0], label_logits.without_logits(args[1]), *args[2:], **kwargs)
        return original(*args, **kwargs) if self.keeps_logits else self._with_short_labels(original, *args, **kwargs)

    def _with_short_labels(self, original: Original, model: Module, batch: Batch, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_hooks(model):  # such as a copy with averaged weights, which a callback evaluates
            return original(model, batch, *args, **kwargs)
        with_mask, metadata = type(self._trainer).__name__ == "ORPOTrainer", self.in_training()
        for prefix in [name.removesuffix("labels") for name in batch if name.endswith("labels")]:
            batch = label_logits.shorten(batch, prefix, with_mask, metadata.most_labels if metadata else None)
        return original(model, batch, *args, **kwargs)

    def describe(self) -> list[str]:
        """Return the lines that the plan prints. A text model's plan has them only if a setting was given."""
        parts, lines = self._parts["model"], []
        is_multimodal = bool(parts and len(parts.with_head.config.sub_configs))
        for name, why, effect in (
            ("share_prefix", self.why_not_shared, "sequences of a batch compute their common start once"),
            ("label_logits", self._why_all_logits, "logits are computed only where there is a label"),
        ):
            if is_multimodal or name in self._session.settings.given:
                lines.append(f"{name} is off, because {why}" if why else f"{name} is on: {effect}")
        return lines

    def as_dict(self) -> Record:
        """Return what the logs store of the plan."""
        reasons = {"share_prefix": self.why_not_shared, "label_logits": self._why_all_logits}
        return {name: {"on": why is None, "why": why} for name, why in reasons.items()}
