"""Finds the bad rows of a lazily encoded evaluation set before training, which may reach it only hours later."""

import numpy as np

from trainfeed.feed.builder import Builder
from trainfeed.feed.probe import FAILED, probe
from trainfeed.reading import recording
from trainfeed.rows.notes import Note
from trainfeed.rows.origins import Origins
from trainfeed.rows.samples import Samples
from trainfeed.runtime import console
from trainfeed.runtime.session import Session
from trainfeed.runtime.world import World

# Rows that this leaves untried are judged at the first evaluation, which saves before it stops the run.
_SECONDS = 60.0


def find_bad_rows(session: Session, world: World, samples: Samples, origins: Origins) -> list[Note]:
    """Open each row's media, with no decoding, and return a note for each bad row. A collective."""
    console.say(f"Checking the media of {console.count(len(samples.dataset), 'evaluation row')}.")
    own = np.arange(len(samples.dataset))[world.rank :: world.size]
    suspects = own[probe(session, samples, own, _SECONDS) == FAILED] if len(own) else own
    builder = Builder(session, samples, origins, lambda _: None, can_mask=True, training=False)

    def judge() -> list[Note]:
        with recording.record("count"):
            return [note for index in suspects.tolist() for note in builder.try_alone(index).notes if note.bad]

    return world.joined(world.together(judge))
