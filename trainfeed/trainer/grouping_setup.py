"""Switches `group_by_video` on for one loop, if its real trainer, model and engine keep each row's weight."""

import inspect
from collections.abc import Callable

from transformers import Trainer

from trainfeed.grouping.grouper import NOT_SHARED, Grouping
from trainfeed.loader.framework import Framework
from trainfeed.loader.loaders import MapStyleLoader, TrackedLoader
from trainfeed.runtime.session import Session
from trainfeed.schedule.plan import Plan
from trainfeed.trainer import balance_setup
from trainfeed.trainer.step import losses

WhyNotShared = Callable[[], str | None]  # the run's own check can turn sharing off before the first step


def switch_on(
    trainer: Trainer,
    session: Session,
    framework: Framework,
    tracked: TrackedLoader,
    plan: Plan,
    why_not_shared: WhyNotShared,
) -> Grouping:
    """Give the batch sampler a grouper if the user asked for one. This is a collective."""
    settings, rules = session.settings, balance_setup.rules_of(trainer, framework)
    why_not = framework.why_no_grouping(trainer.args, settings)
    if not why_not and (why := why_not_shared()):
        why_not = NOT_SHARED.format(why)
    if not why_not and rules.moves != "samples" and rules.term:
        why_not = _why_no_row_weights(trainer, framework)
    samples = tracked.collator.samples if isinstance(tracked, MapStyleLoader) else None
    ids = {
        kind: getattr(getattr(trainer.model, "config", None), f"{kind}_token_id", None) for kind in ("video", "image")
    }
    tokens = framework.media_tokens or {kind: token for kind, token in ids.items() if token is not None}
    grouping = Grouping.decide(settings, why_not, rules, plan, samples, tokens, session.world)
    if grouping.grouper:
        grouping.grouper.may_merge = lambda: not why_not_shared()
        tracked.slots.grouper = grouping.grouper
    return grouping


def _why_no_row_weights(trainer: Trainer, framework: Framework) -> str | None:
    """Return why a loss that takes the mean of each batch cannot keep its rows' weights in a larger pass."""
    if framework.loss_kind_of(trainer) != "tokens":
        return None if framework.averages_over_samples(trainer) else "the loss is not known to be a mean over rows"
    if trainer.label_smoother or trainer.compute_loss_func:
        return "label smoothing, or a compute_loss_func, takes the mean of a whole pass"
    model = losses.language_model(trainer.model)
    # FSDP2 gives the model a subclass, and Liger replaces its class's `forward`.
    forward = inspect.unwrap(type(model).forward)
    is_stock = forward.__module__.startswith("transformers.") and "loss_function" in forward.__code__.co_names
    if not is_stock or getattr(trainer.args, "use_liger_kernel", False):
        return "a fused loss, such as Liger's, takes the mean of a whole pass"
    return None
