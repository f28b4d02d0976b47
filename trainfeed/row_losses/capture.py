"""Reads each row's loss out of a trainer's own computation, with no change to its result and no wait for the device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module, functional

from trainfeed.loader.fillers import IGNORED, Batch
from trainfeed.monitor.spans import HostCopy
from trainfeed.runtime.console import never_fatal
from trainfeed.runtime.patching import Original, Patches

# Each returns the losses, and the rewards of the chosen and the rejected answers. A trainer's first one is used.
_PREFERENCE_METHODS = ("compute_preference_loss", "dpo_loss", "cpo_loss", "odds_ratio_loss", "kto_loss")
_REWARD_TRAINERS = {"PairwiseTrainer", "RewardTrainer"}
_TOKENS_AT_ONCE = 128  # where we must compute the loss ourselves: 80 MB for each copy, with Qwen's vocabulary


class Capture:
    """Collects what one micro-batch computes. `values` gets some of these, each as a flat tensor:

    - "token_losses" and "targets": the cross-entropy of each position, and its label.
    - "batch_loss": the model's own loss, and "batch_tokens" if that is a sum divided by this count.
    - "losses" and "margins": one for each pair. In KTO the desirable rows come first, and "tags" says which they are.
    - "rewards": one for each generation.
    """

    def __init__(self) -> None:
        self.values: dict[str, HostCopy] = {}
        self._token_losses: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []
        self._preferences: list[tuple[torch.Tensor, ...]] = []
        self._margins: list[torch.Tensor] = []
        self._logits: object = None
        self._passes = 0

    def keep(self, **values: torch.Tensor) -> None:
        """Start copying values to the host."""
        self.values.update({name: HostCopy(value.detach().float().flatten()) for name, value in values.items()})

    def run(self, trainer: Any, compute_loss: Callable[[], object], model: Module, inputs: Batch, labels: int) -> Any:
        """Return `compute_loss()`, and capture its parts. The batch has `labels` labelled tokens."""
        given = dict(inputs) if isinstance(inputs, Mapping) else {}  # trainers take the labels out
        method = next((name for name in _PREFERENCE_METHODS if hasattr(trainer, name)), None)
        # Liger can replace torch's function with one that overwrites the logits.
        is_plain = getattr(functional.cross_entropy, "__module__", None) == functional.__name__
        is_one_thread = trainer.args.n_gpu <= 1  # DataParallel has one for each device
        with Patches() as patches:
            if method:
                patches.wrap(trainer, method, self._preference_loss)
            elif not _REWARD_TRAINERS.isdisjoint(kind.__name__ for kind in type(trainer).__mro__):
                patches.wrap(functional, "logsigmoid", self._logsigmoid)
            else:
                patches.on_undo(model.register_forward_hook(self._after_model, with_kwargs=True).remove)
                if is_plain and is_one_thread and not trainer.args.torch_compile:
                    patches.wrap(functional, "cross_entropy", self._cross_entropy)
            result = compute_loss()
        if is_plain and not self._targets:
            self._compute_from_logits(trainer.model, given.get("labels"), labels)
        self._logits = None
        self._finish(trainer, method, given)
        return result

    def _cross_entropy(self, original: Original, /, input: Any, target: Any, *args: Any, **options: Any) -> object:
        """Compute `cross_entropy` as the two calls that torch makes inside it, so that its log-softmax serves twice."""
        if torch.compiler.is_compiling() or args or not _is_plain_call(input, target, options):
            return original(input, target, *args, **options)
        log_probabilities = functional.log_softmax(input, dim=1)
        loss = functools.partial(functional.nll_loss, target=target, ignore_index=options.get("ignore_index", IGNORED))
        self._token_losses.append(loss(log_probabilities.detach(), reduction="none"))
        self._targets.append(target)
        return loss(log_probabilities, reduction=options.get("reduction", "mean"))

    def _logsigmoid(self, original: Original, /, input: torch.Tensor) -> object:
        if not torch.compiler.is_compiling():
            self._margins.append(input.detach())
        return original(input)

    def _preference_loss(self, original: Original, /, *args: object, **kwargs: object) -> object:
        self._preferences.append(result := original(*args, **kwargs))
        return result

    @never_fatal
    def _after_model(self, _: Module, __: object, inputs: Mapping[str, Any], outputs: Any) -> None:
        self._passes += 1
        if self._passes > 1 or not isinstance(outputs, Mapping):  # a later pass may be a reference model's
            return
        self._logits = outputs.get("logits")
        loss: Any = outputs.get("loss")
        if torch.is_tensor(loss) and loss.numel() == 1:
            self.keep(batch_loss=loss)
            if (tokens := inputs.get("num_items_in_batch")) is not None:
                self.keep(batch_tokens=torch.as_tensor(tokens))

    @never_fatal
    def _compute_from_logits(self, model: Module, labels: Any, count: int) -> None:
        """Compute the cross-entropy of the labelled tokens, for a loss that did not call torch's."""
        logits: Any = self._logits
        if not (torch.is_tensor(logits) and torch.is_tensor(labels) and logits.shape[:-1] == labels.shape):
            return
        if labels.dim() != 2 or hasattr(logits, "to_local") or not _predicts_next_token(model):
            return
        targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten().to(logits.device)
        # With the count from the host, no shape depends on the device's values.
        for places in (targets == IGNORED).int().argsort(stable=True)[:count].split(_TOKENS_AT_ONCE):
            chosen = logits.detach()[places // labels.shape[1], places % labels.shape[1]].float()
            self._token_losses.append(functional.cross_entropy(chosen, targets[places], reduction="none"))
            self._targets.append(targets[places])

    @never_fatal
    def _finish(self, trainer: Any, method: str | None, inputs: Mapping[str, Any]) -> None:
        if self._targets:
            self.keep(token_losses=torch.cat(self._token_losses), targets=torch.cat(self._targets))
        elif len(self._margins) == 1:
            self.keep(losses=-functional.logsigmoid(self._margins[0].float()), margins=self._margins[0])
        elif method == "kto_loss" and self._preferences:
            losses, desirable, undesirable = self._preferences[0][:3]
            tags = torch.as_tensor(inputs.get("kto_tags", inputs.get("label")))
            self.keep(losses=losses, margins=torch.cat([desirable, -undesirable]), tags=tags)
        elif self._preferences:
            weights = getattr(trainer, "loss_weights", None) or [1.0] * len(self._preferences)  # DPO can mix losses
            terms = list(zip(weights, self._preferences, strict=False))
            sign = -1 if method == "odds_ratio_loss" else 1  # the trainer subtracts that one
            losses = sum(sign * weight * term[0].detach() for weight, term in terms)
            self.keep(losses=losses, margins=sum(weight * (term[1] - term[2]).detach() for weight, term in terms))
        self._token_losses, self._targets, self._preferences, self._margins = [], [], [], []


def _is_plain_call(logits: torch.Tensor, target: torch.Tensor, options: Mapping[str, object]) -> bool:
    """Return whether torch computes this cross-entropy as a log-softmax and an NLL loss, even under autocast."""
    has_plain_inputs = logits.dim() == 2 and logits.dtype == torch.float32 and not target.is_floating_point()
    is_weighted = options.get("weight") is not None or options.get("label_smoothing")
    has_old_options = "size_average" in options or "reduce" in options
    return has_plain_inputs and not (is_weighted or has_old_options or hasattr(logits, "to_local"))


def _predicts_next_token(model: Module) -> bool:
    """Return whether each logit is for the next label. In other models, such as T5 and BERT, it is for its own."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
