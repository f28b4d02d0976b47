"""Connects the probe to a `transformers.Trainer`, inside a trial."""

import functools
import itertools

import transformers
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from trainfeed.balance import loss_rules
from trainfeed.commands.tune.records import Weighting
from trainfeed.commands.tune.trial.channel import SEVERAL_GPUS
from trainfeed.commands.tune.trial.probe import Loop, Probe
from trainfeed.loader.fillers import IGNORED
from trainfeed.loader.loaders import MapStyleLoader
from trainfeed.loader.sampler import Batches, BatchSlot, ExactBatchSampler
from trainfeed.rows.samples import Samples
from trainfeed.schedule.layout import ceil_div
from trainfeed.trainer import balance_setup
from trainfeed.trainer.attachment import FrameworkSession


class TrainerProbe(Probe):
    """Measures a Trainer's run as a trial."""

    def before_training(self, trainer: Trainer) -> None:
        start_loss_scale_at(trainer, power=0)
        trainer.add_callback(_Driver(self._session, self, trainer))


def start_loss_scale_at(trainer: Trainer, power: int) -> None:
    """Make the first fp16 step a real one, by starting the loss scale at 2**power. Call it before `train`.

    At the usual 2**16 the first steps overflow and are skipped. They have no gradient to compare, and they leave the
    optimizer without its state, which must be in memory beside the heaviest batch.
    """
    if trainer.is_deepspeed_enabled:
        fp16 = trainer.accelerator.state.deepspeed_plugin.deepspeed_config.get("fp16", {})
        fp16["initial_scale_power"] = power
    elif (scaler := trainer.accelerator.scaler) is not None and scaler.is_enabled():
        scaler.load_state_dict({**scaler.state_dict(), "scale": 2.0**power})


class _Driver(transformers.TrainerCallback):
    """Calls the probe from the Trainer's events. It is the last callback, so it can cancel saves and evaluations."""

    def __init__(self, session: FrameworkSession, probe: Probe, trainer: Trainer) -> None:
        self._session, self._probe, self._trainer = session, probe, trainer
        self._epochs = itertools.count()

    def on_train_begin(self, args: TrainingArguments, *_: object, **given: object) -> None:
        loader, trainer, channel = given["train_dataloader"], self._trainer, self._probe.channel
        if not isinstance(loader, MapStyleLoader) or self._session.framework.loss_kind_of(trainer) == "groups":
            channel.refuse("trainfeed cannot choose this loader's rows, so it cannot try the heaviest batch.")
        if args.n_gpu > 1:
            channel.refuse(SEVERAL_GPUS)
        layout = loader.slots.layout
        geometry = layout.ranks, layout.batch_size, args.gradient_accumulation_steps, layout.samples - layout.dropped
        self._probe.begin(Loop(args.device, [trainer.model], *geometry, layout.drop_last, *self._weighting(loader)))
        loader.slots.swap_batches = functools.partial(self._with_heavy_batches, loader.slots)

    def _weighting(self, loader: MapStyleLoader) -> tuple[Weighting, str]:
        """Return what has equal weight in a step's loss, and why."""
        trainer, layout = self._trainer, loader.slots.layout
        rules = balance_setup.rules_of(trainer, self._session.framework)
        has_router = getattr(trainer.model.config, "output_router_logits", False)
        if rules.term == "model" and not has_router:
            # A model that ignores the step's count of tokens has a loss that grows with the accumulation, which the
            # comparison of losses shows.
            rules = loss_rules.by_tokens(trainer.args)
        # Unless the samples are sharded to the ranks in turn, another batch size gives a rank other rows.
        stays_alike = rules.crosses_ranks or layout.ranks == 1 or layout.strided
        if rules.moves == "samples" and stays_alike:
            return "tokens", rules.why
        if rules.term == "mean":
            by_samples = self._session.framework.loss_kind_of(trainer) == "samples"
            if by_samples or _has_equal_labels(loader.collator.samples):
                return "samples", rules.why
        return "batches", rules.why

    def _with_heavy_batches(self, sampler: ExactBatchSampler, batches: Batches) -> Batches:
        stress = self._probe.stress
        steps_before = next(self._epochs) * ceil_div(len(sampler), stress.accumulation)
        for number, slots in enumerate(batches):
            step, place = divmod(number, stress.accumulation)
            heavy = stress.samples(steps_before + step + 1, place)
            yield slots if heavy is None else [BatchSlot(index) for index in heavy]

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object) -> None:
        assert isinstance(given["logs"], dict)
        self._probe.logged(given["logs"])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save = control.should_evaluate = False

    on_epoch_end = on_step_end


def _has_equal_labels(samples: Samples) -> bool:
    """Return whether all samples have equally many tokens in the loss. Then a mean of batch means is the step's."""
    import pyarrow.compute as pc

    if samples.packed or "labels" not in getattr(samples.base, "column_names", ()):
        return False
    counts: set[int] = set()
    for part in samples.base.select_columns("labels").with_format("arrow").iter(1000):
        labels = part["labels"].combine_chunks()
        owners = pc.list_parent_indices(labels).filter(pc.not_equal(pc.list_flatten(labels), IGNORED))
        by_sample = pc.value_counts(owners).field("counts").to_pylist()
        counts.update(by_sample, [0] if len(by_sample) < len(labels) else [])
        if len(counts) > 1:
            return False
    return True
