"""Sets up the two runs of `trainfeed verify` in ms-swift."""

import functools
from typing import TYPE_CHECKING

from swift_ext.modules import swift_module
from swift_ext.patches import SwiftSession
from trainfeed.commands.tune.records import Side
from trainfeed.commands.verify import in_run
from trainfeed.commands.verify.in_run import FirstRun
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.rows.preprocessing.row_map import Row
from trainfeed.runtime.patching import Original, Patches
from trainfeed.settings import Settings

if TYPE_CHECKING:
    from swift.pipelines.train.sft import SwiftSft
    from swift.template import Template


def start_first_run(session: SwiftSession) -> None:
    """Record the run with trainfeed, and keep its samples' rows for the reference run."""

    def rows_in(collator: FaultTolerantCollator, index: int) -> list[Row]:
        return [collator.samples.base[position] for position in collator.samples.members(index)]

    session.hooks = FirstRun(session, rows_in, lambda trainer: trainer.template.processor)


def start_reference(side: Side, settings: Settings) -> None:
    """Set up the reference run. This is called instead of `switch_on`."""
    patches = Patches()
    if side == "plain":
        in_run.read_plainly(SwiftSession(in_run.without_optimizations(settings)).open())
    patches.wrap(swift_module("sft").SwiftSft, "_prepare_dataset", _replay)
    in_run.record_replay(patches)


def _replay(_: Original, pipeline: "SwiftSft", /) -> list[in_run.Replay]:
    template, packs = pipeline.template, bool(pipeline.args.packing)
    if packs:
        template.packing = template.padding_free = True  # as its PackingDataset does
    replay = in_run.Replay(functools.partial(_encode, template, packs))
    return [replay, replay]  # an eval_strategy demands a second, though it never runs


def _encode(template: "Template", packs: bool, rows: list[Row]) -> Row | list[Row]:
    samples = [row if "input_ids" in row else template.encode(row, return_length=True) for row in rows]
    return samples if packs else samples[0]
