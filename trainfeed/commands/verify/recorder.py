"""Records, inside both runs of `verify`, what the model gets from each sample and the figures of each step."""

import dataclasses
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import transformers
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from trainfeed.balance.lengths import max_encoders
from trainfeed.commands.tune.trial import channel
from trainfeed.commands.tune.trial.in_trainer import start_loss_scale_at
from trainfeed.commands.tune.trial.memory import Meter
from trainfeed.commands.verify import fingerprints
from trainfeed.loader.fillers import Batch
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.reading.uint8.tensor import with_floats
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Patches

T = TypeVar("T")
ROWS_FILE = "rows.pickle"  # from the first run to the second
_MOST_WORKERS = 8
_LOSS_SCALE_POWER = 4  # low enough not to overflow, and not 0, so that a fault in unscaling would show


@dataclass
class BuiltSample:
    """The result of building one sample as a batch of its own."""

    index: int
    error: str | None = None  # why there is no batch
    tokens: int = 0
    # Only the run with trainfeed knows these.
    name: str = ""
    frames: int = 0
    causes: list[str] = field(default_factory=list)  # keys of `causes.CAUSES`
    form_that_stock_lacks: str | None = None


def in_workers(work: Callable[[int], T], indices: Sequence[int], world: World) -> Iterator[T]:
    """Do this rank's share of the work in forked processes, so that the main process reads no video."""
    own = indices[world.rank :: world.size]
    # As bytes, because a tensor would need room in /dev/shm.
    loader = torch.utils.data.DataLoader(
        own,
        batch_size=None,
        collate_fn=lambda index: pickle.dumps(work(index)),
        num_workers=max(min(max_encoders(world.local_size), _MOST_WORKERS, len(own)), 1),
        prefetch_factor=1,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # it would draw from the global one
    )
    return map(pickle.loads, loader)


class Recorder(transformers.TrainerCallback):
    """Sends a run's measurements to `verify`. It is the last callback, so it can cancel saves and evaluations."""

    # These exist once training is asked for.
    world: World
    trainer: Trainer
    _meter: Meter

    def __init__(self) -> None:
        self.channel = channel.Channel()
        self.steps = self.channel.spec.least_steps
        self._began = self._seconds = 0.0

    def follow(self, trainer: Trainer) -> None:
        """Add this callback to a trainer that is about to train."""
        if trainer.args.n_gpu > 1:
            self.channel.refuse(channel.SEVERAL_GPUS)
        self.trainer, self.world = trainer, World.join(trainer.args.ddp_timeout)
        start_loss_scale_at(trainer, _LOSS_SCALE_POWER)
        trainer.add_callback(self)

    def record_samples(
        self, build: Callable[[int], tuple[BuiltSample, Batch]], indices: Sequence[int]
    ) -> list[BuiltSample]:
        """Build each sample alone, and save its fingerprint. All ranks must call this, and get all the samples.

        A training batch would not do: `balance_steps` gives it other rows than stock's, and no rule splits the batch
        of every model into its rows.
        """
        own: list[BuiltSample] = []
        self.channel.tell(doing="reading the samples")
        for built, batch in in_workers(build, indices, self.world):
            if batch is not None:
                (metadata := BatchMetadata()).count_tokens(batch)
                built.tokens = metadata.tokens
                floats = with_floats(batch, self.trainer.args.device)  # made on the device, as in a step
                fingerprints.save(floats, fingerprints.path_of(self.channel.folder, built.index))
            own.append(built)
            doing = f"reading sample {min(len(own) * self.world.size, len(indices))} of {len(indices)}"
            self.channel.tell(doing=doing)
        samples = self.world.all_gather_list(own)
        self.channel.tell(samples=[dataclasses.asdict(built) for built in samples])
        return samples

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        models = [model for model in (self.trainer.model, getattr(self.trainer, "ref_model", None)) if model]
        channel.switch_dropout_off(without_dropout := Patches(), models)
        is_fp16 = args.fp16 and args.device.type != "cpu"  # on a CPU, accelerate ignores it
        precision = channel.reduced_precision({**vars(args), "fp16": is_fp16}, models)
        run = {"device": args.device.type, "ranks": self.world.size, "has_dropout": bool(without_dropout.names)}
        self.channel.tell(run={**run, "precision": precision}, doing="in step 1")
        self._meter = Meter(args.device, self.channel.spec, self.world.local_size)
        self._began = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        channel.wait_for(args.device)
        self._seconds = time.perf_counter() - self._began
        control.should_save = control.should_evaluate = False
        control.should_log = True

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object) -> None:
        logs, step = given["logs"], state.global_step
        if not isinstance(logs, dict) or "loss" not in logs:
            return
        gauges = sorted(self.world.all_gather_list(self._meter.read()), key=lambda gauge: gauge.used)
        measured = {
            "loss": float(logs["loss"]),
            "gradient_norm": None if logs.get("grad_norm") is None else float(logs["grad_norm"]),
            "seconds": max(self.world.all_gather_list([self._seconds])),
            "memory": {gauge.name: gauge.used for gauge in gauges},  # of each kind, the fullest rank's
        }
        self.channel.tell(measured=measured, doing=f"in step {step + 1}")
        if step >= self.steps:
            self.channel.end(self.world, done=True)
        self._began = time.perf_counter()
