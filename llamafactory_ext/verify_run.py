"""Sets up the two runs of `trainfeed verify` in LLaMA-Factory."""

import functools
import os
from typing import TYPE_CHECKING, Any

from llamafactory_ext.patches import LlamaFactorySession
from trainfeed.commands.tune.records import Side
from trainfeed.commands.verify import in_run
from trainfeed.commands.verify.in_run import FirstRun
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.reading import media_files
from trainfeed.rows.preprocessing.row_map import Row, columns_of, rows_of
from trainfeed.rows.row_ids import ROW, column
from trainfeed.runtime import packages
from trainfeed.runtime.distributed import World
from trainfeed.runtime.patching import Original, Patches
from trainfeed.settings import Settings

if TYPE_CHECKING:
    from llamafactory.data.processor import DatasetProcessor
    from llamafactory.hparams import DataArguments

# Their tokens depend on the neighbouring rows, so a sample cannot be tokenized again by itself.
_STAGES_THAT_MIX_ROWS = ("pt", "kto")


def start_first_run(session: LlamaFactorySession) -> None:
    """Record the run with trainfeed, and keep its samples' rows for the reference run."""

    @functools.cache
    def positions() -> dict[int, int]:
        return {row: at for at, row in enumerate(column(session.datasets.converted, ROW).to_pylist())}

    def rows_in(collator: FaultTolerantCollator, index: int) -> list[Row]:
        converted = session.datasets.converted
        if converted is None or session.framework.options["stage"] in _STAGES_THAT_MIX_ROWS:
            return [collator.samples.fetch(index)]
        return [_with_media_dir(converted[positions()[row]], session.archived.root) for row in collator.ids(index)]

    session.hooks = FirstRun(session, rows_in, lambda trainer: getattr(trainer.data_collator, "processor", None))


def _with_media_dir(row: Row, root: str) -> Row:
    """Add `media_dir` to segments and frame folders. LLaMA-Factory's conversion adds it only to plain files."""

    def found(video: object) -> object:
        is_under = isinstance(video, str) and not os.path.isfile(video) and media_files.is_under(root, video)
        return os.path.join(root, str(video)) if is_under else video

    return {**row, "_videos": row["_videos"] and list(map(found, row["_videos"]))}


def start_reference(side: Side, settings: Settings, data: "DataArguments") -> None:
    """Set up the reference run. This is called instead of `switch_on`."""
    patches = Patches()
    if side == "plain":
        session = LlamaFactorySession(in_run.without_optimizations(settings)).open()
        session.archived.root = data.media_dir or ""
        in_run.read_plainly(session)
    patches.wrap_everywhere(packages.module("llamafactory.data.loader"), "get_dataset", _replay)
    in_run.record_replay(patches)


def _replay(_: Original, template: Any, model: Any, data: Any, training: Any, /, stage: str, **tools: Any) -> Any:
    """Give stock only the rows that are compared, because any bad row in the whole dataset would stop it."""
    stock = packages.module("llamafactory.data.loader")._get_dataset_processor(data, stage, template, **tools)
    replay = in_run.Replay(functools.partial(_encode, stock))
    replay.encode_ahead(World.join(training.ddp_timeout))
    return {"train_dataset": replay, "eval_dataset": replay}  # an eval_strategy demands one, though it never runs


def _encode(stock: "DatasetProcessor", rows: list[Row]) -> Row:
    if "input_ids" in rows[0]:
        return rows[0]
    samples = rows_of(stock.preprocess_dataset(columns_of(rows[::-1])))  # of equal lengths, it packs the last first
    if not samples:
        raise ValueError("its tokenizer drops it")
    return samples[0]
