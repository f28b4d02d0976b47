"""Sets up the second run of `verify`: the framework's own encoding, loader and loop, on the first run's rows."""

import copy
import dataclasses
import pickle
from collections.abc import Callable

from torch.utils.data import Dataset, SequentialSampler
from transformers import Trainer

from trainfeed.commands.tune.records import TrialSpec
from trainfeed.commands.verify.recorder import ROWS_FILE, BuiltSample, Recorder, in_workers
from trainfeed.errors import DataError
from trainfeed.loader.fillers import Batch, Sample
from trainfeed.loader.loaders import base_loader
from trainfeed.reading.session import ReadingSession
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.settings import Settings
from trainfeed.video.sources import places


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


def install(patches: Patches) -> None:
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
