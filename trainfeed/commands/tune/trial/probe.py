"""Times each step of a trial, reads the memory, and ends the run when it has enough.

Any training loop can use `Probe`. `TrainerProbe` connects it to a `transformers.Trainer`.
"""

import dataclasses
import functools
import hashlib
import itertools
import statistics
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from trainfeed.balance import loss_rules
from trainfeed.balance.lengths import Lengths
from trainfeed.commands.tune.records import MOST_STEPS, NO_MEMORY, Facts, Role, Step, Weighting
from trainfeed.commands.tune.trial import channel
from trainfeed.commands.tune.trial.channel import SEVERAL_GPUS, Meter
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import IGNORED
from trainfeed.loader.loaders import MapStyleLoader
from trainfeed.loader.sampler import Batches, BatchSlot, ExactBatchSampler, MergedBatch
from trainfeed.loader.step_batches import StepBatches
from trainfeed.monitor.facts import RunInfo
from trainfeed.rows.samples import Samples
from trainfeed.runtime import machine
from trainfeed.runtime.patching import Patches
from trainfeed.runtime.session import RunHooks
from trainfeed.schedule.layout import ceil_div
from trainfeed.trainer import balance_setup
from trainfeed.trainer.attachment import FrameworkSession

_YARDSTICK_ROUNDS, _YARDSTICK_OPERATIONS = 5, 40
_MOST_CANDIDATES = 50_000  # for the heaviest batch


@dataclass(frozen=True)
class HeavySteps:
    """A trial's heavy steps. They come after step 1, so that the optimizer's state is already in memory."""

    heavy: list[int]  # see `Facts.heavy`
    batch: int
    accumulation: int
    ranks: int
    epoch_samples: int | None  # None where steps run across the ends of epochs

    def _is_full(self, step: int) -> bool:
        """Return whether the step has a full global batch. An epoch's short last step is not the worst case."""
        size = self.batch * self.accumulation * self.ranks
        if self.epoch_samples is None or self.epoch_samples <= size or self.epoch_samples % size == 0:
            return True
        return step % ceil_div(self.epoch_samples, size) != 0

    def role(self, step: int) -> Role:
        """Return the role of a step, counted from 1. The roles are the same at any batch size."""
        if step == 1:
            return "check"
        heaviest, mixed = [number for number in range(2, 6) if self._is_full(number)][:2]
        return "heaviest" if step == heaviest else "mixed" if step == mixed else "timed"

    def samples(self, step: int, place: int, is_merged: bool = False) -> list[int] | None:
        """Return the samples that replace the step's micro-batch number `place` (from 0), or None to keep it."""
        *heavy, lightest = self.heavy
        role = self.role(step)
        # The heaviest batch comes second if it can, when the first one's gradients are in memory.
        batches = ceil_div(self.epoch_samples, self.batch * self.ranks) if self.epoch_samples else self.accumulation
        offset = place if is_merged else (place - 1) % min(self.accumulation, batches)  # it may be the only pass
        if role == "heaviest":
            return [heavy[at % len(heavy)] for at in range(offset * self.batch, (offset + 1) * self.batch)]
        if role == "mixed" and offset == 0 and self.batch > 1:
            # Padding, masks and the logits that ms-swift keeps all grow with the gap between a batch's lengths.
            return [*(heavy[at % len(heavy)] for at in range(self.batch - 1)), lightest]
        return None


class Loop(NamedTuple):
    """The facts about a run that only its training loop knows."""

    device: torch.device
    models: list[torch.nn.Module]
    ranks: int
    batch: int
    accumulation: int
    epoch_samples: int | None  # see `HeavySteps`
    drops_last: bool
    weighting: Weighting
    weighting_why: str
    experts: int = 0


class _RankStep(NamedTuple):
    """One rank's part of a step's record."""

    seconds: float
    yardstick_s: float
    rows: list[int | None]
    filled_cache: bool


class Probe(RunHooks):
    """Measures a trial on one rank. All ranks must call `begin`, and end each step, together."""

    repeats_rows = True
    # These exist once the loop has begun.
    stress: HeavySteps
    collator: FaultTolerantCollator | None
    _run_info: RunInfo
    _step_batches: StepBatches
    _meter: Meter
    _loop: Loop

    def __init__(self, session: FrameworkSession) -> None:
        self._session, self.channel = session, channel.Channel()
        self._spec = self.channel.spec
        self._without_dropout = Patches()
        self._steps, self._timed_steps, self._timed_s = 0, 0, 0.0
        self._step_began = 0.0
        self._usual_yardstick_s = self._last_yardstick_s = 1.0

    def on_begin(self, run_info: RunInfo, collator: FaultTolerantCollator | None) -> None:
        self._run_info, self.collator = run_info, collator

    def on_batches(self, step_batches: StepBatches) -> None:
        self._step_batches = step_batches
        # A run skips a row that it has no memory to read, and continues. A trial counts that as out of memory.
        if starved := next((event for event in step_batches.events if NO_MEMORY.search(event.detail)), None):
            self.channel.end(self._session.world, starved=starved.detail)

    def begin(self, loop: Loop) -> None:
        """Report the run's facts and start measuring. Call this after `Lifecycle.begin`, before the first batch."""
        assert self.collator
        session, run_info, samples = self._session, self._run_info, self.collator.samples
        heavy, unmeasured = (self._spec.heavy, 0) if self._spec.heavy else self._heaviest(loop)
        self._loop, self.stress = loop, HeavySteps(heavy, loop.batch, loop.accumulation, loop.ranks, loop.epoch_samples)
        self._last_yardstick_s = _yardstick_s(loop.device)
        self._usual_yardstick_s = self._spec.yardstick_s or max(session.world.all_gather_list([self._last_yardstick_s]))
        video = session.settings.video
        channel.switch_dropout_off(self._without_dropout, loop.models)  # for the first step
        facts = Facts(
            device=loop.device.type,
            ranks=loop.ranks,
            processes=session.world.size,
            batch=loop.batch,
            accumulation=loop.accumulation,
            samples=len(samples.dataset),
            drops_last=loop.drops_last,
            weighting=loop.weighting,
            weighting_why=loop.weighting_why,
            workers=run_info.loader.workers,
            prefetch=run_info.loader.prefetch,
            most_workers=machine.most_loader_workers(machine.cores_per_rank(session.world.local_size)),
            attention=run_info.model.attention,
            recomputation=run_info.model.recomputation,
            has_videos=samples.has_videos,
            can_sample_fast=video is not None and video.sampling == "exact",
            has_dropout=bool(self._without_dropout.names),
            is_half_precision=channel.reduced_precision(run_info.options, loop.models) is not None,
            heavy=heavy,
            heaviest_rows=self.collator.name(heavy[:1]),
            unmeasured=unmeasured,
            yardstick_s=self._usual_yardstick_s,
            experts=loop.experts,
            missing_kernels=run_info.model.missing_kernels,
            options=run_info.options,
            grouping_saves=run_info.plan.get("grouping", {}).get("saving"),
        )
        self.channel.tell(facts=dataclasses.asdict(facts))
        self._meter = Meter(loop.device, self._spec, session.world.local_size)
        self._step_began = time.perf_counter()

    def _heaviest(self, loop: Loop) -> tuple[list[int], int]:
        """Return the values for `Facts.heavy` and `Facts.unmeasured`."""
        assert self.collator
        session, collator = self._session, self.collator
        lengths = Lengths(session, session.world, collator.samples, collator.row_ids, session.framework.lengths_key())
        everything = np.arange(len(lengths.tokens))
        if lengths.is_lazy:  # in any order, so that a part of the data stands for all of it
            lengths.measure(np.random.default_rng(0).permutation(everything), self._spec.measuring_s)
        usable = np.flatnonzero(lengths.tokens > 0)
        if not len(usable):
            self.channel.refuse("No sample's length could be found, so the heaviest batch is not known.")
        by_weight = usable[np.argsort(-lengths.tokens[usable], kind="stable")].tolist()
        heavy = _with_other_media(collator.samples, by_weight, loop.batch * loop.accumulation)
        return [*heavy, by_weight[-1]], len(lengths.untried(everything))

    def logged(self, logs: dict[str, float]) -> None:
        """Report the first step's loss and gradient norm. Any rank may, since in a pipeline only the last has them."""
        if self._steps == 1 and "loss" in logs:
            norm = None if logs.get("grad_norm") is None else float(logs["grad_norm"])
            self.channel.events.append([{"loss": float(logs["loss"]), "gradient_norm": norm}])

    def on_step_end(self) -> None:
        channel.wait_for(self._loop.device)
        self._steps += 1
        step = self._step_record(time.perf_counter() - self._step_began)
        self.channel.tell(step=dataclasses.asdict(step))
        self._without_dropout.undo()
        if step.role == "timed":
            self._timed_steps, self._timed_s = self._timed_steps + 1, self._timed_s + step.seconds
        has_enough = self._timed_steps >= self._spec.least_steps and self._timed_s >= self._spec.least_s
        is_done = has_enough or self._steps >= MOST_STEPS
        if is_done or step.role in ("heaviest", "mixed"):
            gauges = self._session.world.all_gather_list([self._meter.fullest()])
            self.channel.tell(memory=dataclasses.asdict(max(gauges, key=lambda gauge: gauge.share)))
        if is_done:
            self.channel.end(self._session.world, done=True)
        self._step_began = time.perf_counter()

    def _step_record(self, seconds: float) -> Step:
        """Return the step's measurements, which are the same on every rank."""
        batches, video = self._step_batches, self._session.settings.video
        has_cache = video is not None and video.cache_dir is not None
        missed = any(not read.cache_hit for metadata in batches.metadata for read in metadata.reads)
        before_s, self._last_yardstick_s = self._last_yardstick_s, _yardstick_s(self._loop.device)
        yardstick_s = (before_s + self._last_yardstick_s) / 2
        own_rows = [row for metadata in batches.metadata for row in metadata.rows]
        own = _RankStep(seconds, yardstick_s, own_rows, has_cache and missed)
        shares = self._session.world.all_gather_list([own])
        rows = sorted({row for share in shares for row in share.rows if row is not None})
        slowness = max(share.yardstick_s for share in shares) / self._usual_yardstick_s
        return Step(
            number=self._steps,
            role=self.stress.role(self._steps),
            seconds=max(share.seconds for share in shares) / slowness,
            wait_s=max(batches.waits) / slowness,
            build_s=batches.totals.build_s / self._loop.ranks / slowness,
            rows=len(rows),
            rows_digest=hashlib.sha256(str(rows).encode()).hexdigest()[:16],
            tokens=round(batches.totals.tokens),
            slowness=slowness,
            filled_cache=any(share.filled_cache for share in shares),
        )


def _yardstick_s(device: torch.device) -> float:
    """Return the time of a fixed piece of work. Only the ratio of two readings has a meaning.

    A virtual machine's cores can be half as fast for seconds at a time, when a neighbour is busy. That would decide
    between two configs, so step times on a CPU are scaled by this reading. A GPU is not shared in that way.

    It is this thread's own time, so a config whose workers take the core from the loop still pays for that.
    """
    if device.type != "cpu":
        return 1.0
    return statistics.median(_round_s() for _ in range(_YARDSTICK_ROUNDS))


def _round_s() -> float:
    values, began = torch.ones(32, 32), time.thread_time()  # too small for a second thread
    for _ in range(_YARDSTICK_OPERATIONS):
        values = (values @ values).tanh() / 32 + 0.1
    return max(time.thread_time() - began, 1e-9)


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
        number = 0
        for slots in batches:
            step, place = divmod(number, stress.accumulation)
            number += 1 + (slots.saved_batches if isinstance(slots, MergedBatch) else 0)
            heavy = stress.samples(steps_before + step + 1, place, isinstance(slots, MergedBatch))
            if heavy is None:
                yield slots
            elif sampler.grouper and isinstance(slots, MergedBatch):
                own = [BatchSlot(member) for index in heavy for member in sampler.grouper.group_of(index)]
                yield MergedBatch(own, slots.batches[:1] * len(own), slots.saved_batches)
            else:
                yield [BatchSlot(index) for index in heavy]

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object) -> None:
        assert isinstance(given["logs"], dict)
        self._probe.logged(given["logs"])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save = control.should_evaluate = False

    on_epoch_end = on_step_end


def _with_other_media(samples: Samples, by_weight: list[int], count: int) -> list[int]:
    """Return the `count` heaviest samples that start with different media, and others only if there are too few.

    The longest rows are often questions about one video. `share_prefix` would make a light batch of those.
    """
    firsts: dict[object, int] = {}
    for index in by_weight[:_MOST_CANDIDATES]:
        firsts.setdefault(samples.first_media(index) or index, index)
        if len(firsts) == count:
            break
    return list(dict.fromkeys([*firsts.values(), *by_weight[:count]]))[:count]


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
