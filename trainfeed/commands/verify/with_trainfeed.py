"""Sets up the first run of `verify`, with trainfeed on: chooses the samples, and saves their rows for the second."""

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Sized

from transformers import Trainer

from trainfeed.commands.survey import on_each_read
from trainfeed.commands.tune.records import TrialSpec
from trainfeed.commands.verify import causes
from trainfeed.commands.verify.recorder import ROWS_FILE, BuiltSample, Recorder
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.fillers import Batch
from trainfeed.loader.loaders import MapStyleLoader
from trainfeed.loader.sampler import BatchSlot, OrderSpec, ShardingSpec
from trainfeed.reading.reader import RunVideo
from trainfeed.rows import video_names
from trainfeed.rows.events import NOT_TRAINED
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime.session import RunHooks
from trainfeed.settings import Settings
from trainfeed.trainer.attachment import FrameworkSession

_USUAL_STD = 0.5  # of the normalization of pixels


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

    def __init__(
        self,
        session: FrameworkSession,
        rows_of: Callable[[FaultTolerantCollator, int], list[Row]],
        processor_of: Callable[[Trainer], object],
    ) -> None:
        """`rows_of` returns a sample's rows as the framework has them just before it encodes them."""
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
            dropped = [provenance.catalog.describe(event) for event in provenance.events if event.bad]
            recorder.channel.tell(chosen={**chosen, "dropped": dropped, "level": self._level()})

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
