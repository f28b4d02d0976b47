"""The code that runs inside the two runs of `verify`. In both, `Recorder` records the model's inputs and each step.

`FirstRun` has trainfeed on: it chooses the samples and saves their rows. The second run trains a `Replay` of those
rows, with the framework's own encoding, loader and loop.
"""

import copy
import dataclasses
import itertools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
import transformers
from torch.utils.data import Dataset, SequentialSampler
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from trainfeed.balance.lengths import max_encoders
from trainfeed.commands.survey import on_each_read
from trainfeed.commands.tune.records import TrialSpec
from trainfeed.commands.tune.trial import channel
from trainfeed.commands.tune.trial.channel import Meter
from trainfeed.commands.tune.trial.probe import start_loss_scale_at
from trainfeed.commands.verify import causes, fingerprints
from trainfeed.errors import DataError
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Batch, Sample
from trainfeed.loader.loaders import MapStyleLoader, base_loader
from trainfeed.loader.metadata import BatchMetadata
from trainfeed.loader.sampler import BatchSlot, OrderSpec, ShardingSpec
from trainfeed.loader.step_batches import StepBatches
from trainfeed.reading.reader import RunVideo
from trainfeed.reading.session import ReadingSession
from trainfeed.reading.uint8 import with_floats
from trainfeed.rows import video_names
from trainfeed.rows.events import NOT_TRAINED
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.runtime.session import RunHooks
from trainfeed.schedule.layout import ceil_div
from trainfeed.settings import Settings
from trainfeed.trainer.attachment import FrameworkSession
from trainfeed.video.sources import places

T = TypeVar("T")
ROWS_FILE = "rows.pickle"  # from the first run to the second
_MOST_WORKERS = 8
_LOSS_SCALE_POWER = 4  # low enough not to overflow, and not 0, so that a fault in unscaling would show
_USUAL_STD = 0.5  # of the normalization of pixels
RowsOf = Callable[[FaultTolerantCollator, int], list[Row]]  # a sample's rows, just before the framework encodes them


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
        self.batches: list[BatchMetadata] = []  # of the latest step, in the run with trainfeed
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
        own = [sum(batch.padded_tokens for batch in self.batches), sum(batch.computed_tokens for batch in self.batches)]
        padded_tokens, computed_tokens = map(sum, self.world.all_gather_floats(own))
        measured = {
            "padded_tokens": round(padded_tokens),
            "computed_tokens": round(computed_tokens),
            "loss": float(logs["loss"]),
            "gradient_norm": None if logs.get("grad_norm") is None else float(logs["grad_norm"]),
            "seconds": max(self.world.all_gather_list([self._seconds])),
            "memory": {gauge.name: gauge.used for gauge in gauges},  # of each kind, the fullest rank's
        }
        self.channel.tell(measured=measured, doing=f"in step {step + 1}")
        if step >= self.steps:
            self.channel.end(self.world, done=True)
        self._began = time.perf_counter()


def with_own_cache(settings: Settings) -> Settings:
    """Replace the user's frame cache with a new one, so that theirs is not touched and caching is still tested."""
    if settings.video_cache_dir is None:
        return settings
    return dataclasses.replace(settings, video_cache_dir=str(TrialSpec.path().with_name("frames")))


class FirstRun(RunHooks):
    """Trains the first usable samples of the run's own order, in full steps.

    Stock has no fillers. So a bad row is left out, and a short epoch starts again to fill the last step.
    """

    _sharding_spec: ShardingSpec

    def __init__(self, session: FrameworkSession, rows_of: RowsOf, processor_of: Callable[[Trainer], object]) -> None:
        self._session, self._rows_of, self._processor_of = session, rows_of, processor_of
        self._recorder = Recorder()
        self._order: list[int] = []
        self._step_samples = 0
        self._earlier_actions: dict[int | None, list[str]] = {}  # what preprocessing did to each row

    def before_training(self, trainer: Trainer) -> None:
        self._recorder.follow(trainer)

    def adjust_sharding(self, sharding_spec: ShardingSpec) -> ShardingSpec:
        """Return a spec that shards the chosen samples, in full steps."""
        if self._order:  # a second loader, for a callback
            return sharding_spec
        self._sharding_spec = sharding_spec
        layout, accumulation = sharding_spec.layout, self._recorder.trainer.args.gradient_accumulation_steps
        self._step_samples = layout.ranks * layout.batch_size * accumulation
        layout = dataclasses.replace(layout, samples=self._recorder.steps * self._step_samples)
        return dataclasses.replace(self._sharding_spec, layout=layout, order=lambda _: self._order)

    def on_loader(self, loader: object) -> None:
        """Choose and record the samples, and save their rows for the second run. All ranks must call this."""
        if not isinstance(loader, MapStyleLoader):
            self._recorder.channel.refuse("trainfeed cannot choose this loader's rows, so it cannot compare two runs.")
        recorder, collator, wanted = self._recorder, loader.collator, loader.slots.layout.samples
        order = recorder.world.broadcast_from_rank0(lambda: self._sharding_spec.order(OrderSpec()))
        if grouper := loader.slots.grouper:  # here, so that stock is given the same order
            order, grouper.keeps_order = grouper.order(np.array(order), self._sharding_spec.layout).tolist(), True
        waiting = iter(dict.fromkeys(order))
        provenance, usable = self._session.framework.provenance, list[int]()
        for event in provenance.events:
            self._earlier_actions.setdefault(event.row, []).append(event.action)
        while candidates := list(itertools.islice(waiting, wanted - len(usable))):
            samples = recorder.record_samples(lambda index: self._build(collator, index), candidates)
            failed = {built.index for built in samples if built.error}
            usable += [index for index in candidates if index not in failed]
        if not usable:
            recorder.channel.refuse("No row can be used. `trainfeed check` says why.")
        self._order = list(itertools.islice(itertools.cycle(usable), wanted))
        if recorder.world.is_rank0:
            rows = {index: list(map(_as_stock_has_it, self._rows_of(collator, index))) for index in usable}
            (recorder.channel.folder.parent / ROWS_FILE).write_bytes(pickle.dumps((self._order, rows)))
            is_encoded = "input_ids" in rows[usable[0]][0]
            chosen = {"order": self._order, "step_samples": self._step_samples, "shares_tokens": is_encoded}
            accumulation = recorder.trainer.args.gradient_accumulation_steps
            chosen["epoch_steps"] = ceil_div(self._sharding_spec.layout.batches, accumulation)
            dropped = [provenance.catalog.describe(event) for event in provenance.events if event.bad]
            recorder.channel.tell(chosen={**chosen, "dropped": dropped, "level": self._level()})

    def on_batches(self, step_batches: StepBatches) -> None:
        self._recorder.batches = step_batches.metadata

    def _level(self) -> float:
        """Return how far one level of 255 moves a normalized pixel."""
        images = getattr(self._processor_of(self._recorder.trainer), "image_processor", None)
        spread = getattr(images, "image_std", None)
        return 1 / 255 / float(min(spread) if isinstance(spread, list | tuple) else _USUAL_STD)

    def _build(self, collator: FaultTolerantCollator, index: int) -> tuple[BuiltSample, Batch]:
        built, videos = BuiltSample(index, name=collator.name([index])), set()

        def on_read(video: RunVideo, frames: Sized, _: object) -> None:
            form = causes.form_that_stock_lacks(video)
            built.form_that_stock_lacks = built.form_that_stock_lacks or form
            built.causes += causes.of_settings(self._session.settings) + ([] if form else causes.of_video(video))
            built.frames += len(frames)
            videos.add(video.source.name)

        with on_each_read(on_read):
            batch, metadata = collator([BatchSlot(index)])
        if lost := next((event for event in metadata.events if event.action in NOT_TRAINED), None):
            built.error = lost.why
            return built, None
        rows = collator.ids(index)
        built.causes += [event.action for event in metadata.events if event.action in causes.CAUSES]
        built.causes += [action for row in rows for action in self._earlier_actions.get(row, ())]
        built.causes += ["several videos"] * (len(videos) > len(rows))
        model_type = getattr(self._recorder.trainer.model.config, "model_type", "")
        built.causes += causes.of_run(model_type, self._session.framework.options, bool(videos))
        return built, batch


def _as_stock_has_it(row: Row) -> Row:
    """Return the row with its frame lists as lists again. trainfeed stores them as text."""
    videos = {name: value for name, value in row.items() if name in ("videos", "_videos") and value}
    return {**row, **{name: list(map(video_names.restore_frames, value)) for name, value in videos.items()}}


class Replay(Dataset):
    """The first run's samples, in the same order. A row that fails raises an error, where stock would replace it."""

    def __init__(self, encode: Callable[[list[Row]], Sample]) -> None:
        self.order, self._rows = pickle.loads((TrialSpec.path().parents[1] / ROWS_FILE).read_bytes())
        self._encode = encode
        self._encoded: dict[int, Sample | str] = {}  # the text of an error, where it failed

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, position: int) -> Sample:
        return self.sample(self.order[position])

    def sample(self, index: int) -> Sample:
        """Return the encoded sample that had this index in the first run."""
        if index not in self._encoded:
            return self._encode(copy.deepcopy(self._rows[index]))
        if isinstance(self._encoded[index], str):
            raise DataError(self._encoded[index])
        return copy.deepcopy(self._encoded[index])  # collators change their samples

    def encode_ahead(self, world: World) -> None:
        """Encode every sample now, for a framework that encodes before training. All ranks must call this."""

        def encode(index: int) -> tuple[int, Sample | str]:
            try:
                return index, self.sample(index)
            except Exception as error:
                return index, _text_of(error)

        self._encoded = dict(world.all_gather_list(list(in_workers(encode, list(self._rows), world))))


def _text_of(error: Exception) -> str:
    return places.without_secrets(str(error) if isinstance(error, DataError) else repr(error))


def without_optimizations(settings: Settings) -> Settings:
    """Keep only the settings that say where the videos are, and which of them can be used."""
    names = "video_archives", "video_archive_encoding", "video_timeout", "max_lost_frames"
    kept = {name: getattr(settings, name) for name in names}
    return dataclasses.replace(Settings(), light_batches=False, **kept)


def read_plainly(session: ReadingSession) -> None:
    """Make this open session decode each video from its start, with no seeking and no skipping."""
    assert session.reader
    session.reader.may_seek = False


def record_replay(patches: Patches) -> None:
    """Record the training of a `Replay`, which the adapter gives the framework in place of its data."""
    recorder = Recorder()

    def train(original: Original, trainer: Trainer, /, *given: object, **kwargs: object) -> object:
        recorder.follow(trainer)
        args, replay = trainer.args, trainer.train_dataset
        # The replay is in order already. Stock still shares it among the ranks and the batches in its own way.
        patches.replace(trainer, "_get_train_sampler", lambda *_: SequentialSampler(replay))
        args.train_dataloader_shuffle = args.group_by_length = False
        collate = base_loader(trainer.get_train_dataloader()).collate_fn

        def build(index: int) -> tuple[BuiltSample, Batch]:
            try:
                return BuiltSample(index), collate([replay.sample(index)])
            except Exception as error:
                return BuiltSample(index, _text_of(error)), None

        samples = recorder.record_samples(build, list(dict.fromkeys(replay.order)))
        if failed := [replay.order.index(built.index) for built in samples if built.error]:
            step_samples = len(replay) // recorder.steps
            recorder.steps = min(failed) // step_samples  # those before the first that would fail
            del replay.order[recorder.steps * step_samples :]  # the loader reads ahead
        if not recorder.steps:
            recorder.channel.end(recorder.world, done=True)
        return original(trainer, *given, **kwargs)

    patches.wrap(Trainer, "train", train)
