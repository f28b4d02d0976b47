"""`attach`, and how the adapters reach the trainer that their framework builds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from trainfeed import activation, console, patching, ranks, store
from trainfeed.errors import HookError
from trainfeed.host import Host
from trainfeed.libraries import patch_embedding
from trainfeed.loop.evaluation import Evaluation
from trainfeed.loop.training import Training
from trainfeed.schedule import legacy, tuning
from trainfeed.schedule.ledger import Ledger
from trainfeed.schedule.provenance import Origins
from trainfeed.settings import Settings

_KEY = "_trainfeed"


def attach(trainer: Any, **settings: Any) -> None:
    """Give a `transformers.Trainer` the plan, epoch saves, timing and report, and switch the video reader on.

    Call it before `trainer.train()`. The settings are those of `Settings`, over any TRAINFEED_* variables.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"attach needs a transformers.Trainer; got {type(trainer).__name__}.")
    if "PPO" in type(trainer).__name__:
        raise HookError(f"trainfeed cannot attach to {type(trainer).__name__}, which has a training loop of its own.")
    loaded = Settings.load(settings)
    activation.activate("trainfeed.libraries.hooks", loaded)
    activation.announce(type(trainer).__name__)
    # Here the default of 0 workers cannot be told from a choice, and a user's collator may not survive a fork.
    asked = "tune_loader" in loaded.given and not trainer.args.dataloader_num_workers
    _attach(trainer, loaded, Host(unset=(tuning.WORKERS, tuning.PREFETCH) if asked else ()))


def attach_to_every_trainer(host: Host) -> None:
    def on_first_use(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _KEY not in vars(trainer):
            _attach(trainer, activation.settings(), host)
        return original(trainer, *args, **kwargs)

    for name in ("train", "evaluate"):
        patching.wrap(transformers.Trainer, name, on_first_use)


def _attach(trainer: Any, settings: Settings, host: Host) -> None:
    if _KEY not in vars(trainer):
        setattr(trainer, _KEY, Attachment(trainer))
    getattr(trainer, _KEY).configure(settings, host)


class Attachment:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        legacy.mend(trainer)
        self._evaluation = Evaluation(trainer)
        patching.wrap_instance(trainer, "_inner_training_loop", self._train)

    def configure(self, settings: Settings, host: Host) -> None:
        trainer, self._settings, self._host = self._trainer, settings, host
        if settings.drop_last is not None and host.loss_kind_of(trainer) != "groups":
            trainer.args.dataloader_drop_last = settings.drop_last
        elif settings.drop_last is False:
            console.say(
                "drop_last: false does not reach GRPO, which needs whole groups. The plan says what that costs."
            )
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if model is not None:
                patch_embedding.apply(model, settings.linear_patch_embedding)
        self._evaluation.host, self._evaluation.ledger = host, self._new_ledger()

    def _new_ledger(self) -> Ledger:
        names = Origins(self._host.provenance.sources, np.empty(0, np.int64))
        return Ledger(self._folder, names, self._settings.max_bad_rows, ranks.rank() == 0)

    @property
    def _folder(self) -> Path:
        return Path(self._trainer.args.output_dir) / store.FOLDER

    def _train(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        evaluation, resumed = self._evaluation, kwargs.get("resume_from_checkpoint")
        evaluation.ledger = self._new_ledger()
        training = Training(self._trainer, self._settings, self._host, evaluation.ledger, self._folder)
        evaluation.monitor = training.monitor
        try:
            with training.watching(Path(resumed) if resumed else None):
                return original(*args, **kwargs)
        finally:
            evaluation.monitor = None
