"""Finds the bad rows of a lazily encoded evaluation set before training, which may reach it only hours later."""

import numpy as np

from trainfeed.balance.token_counts import FAILED, probe
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.reading import recording
from trainfeed.rows.events import RowEvent
from trainfeed.rows.row_ids import SampleRowIds
from trainfeed.rows.samples import Samples
from trainfeed.runtime import console
from trainfeed.runtime.distributed import World
from trainfeed.runtime.session import Session

# Rows that this leaves untried are judged at the first evaluation, which saves before it stops the run.
_SECONDS = 60.0


def find_bad_rows(session: Session, world: World, samples: Samples, row_ids: SampleRowIds) -> list[RowEvent]:
    """Open each row's media without decoding, and return an event for each bad row. This is a collective."""
    console.say(f"Checking the media of {console.count(len(samples.dataset), 'evaluation row')}.")
    own = np.arange(len(samples.dataset))[world.rank :: world.size]
    suspects = own[probe(session, samples, own, _SECONDS) == FAILED] if len(own) else own
    batch_collator = FaultTolerantCollator(session, samples, row_ids, lambda _: None, can_mask=True, training=False)

    def judge() -> list[RowEvent]:
        with recording.record("count"):
            return [
                event for index in suspects.tolist() for event in batch_collator.try_alone(index).events if event.bad
            ]

    return world.all_gather_list(world.run_and_share_errors(judge))
