"""Makes a row in which no token carries loss a bad row. ms-swift would train it with a loss of 0, and say nothing."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trainfeed.loader.fillers import IGNORED
from trainfeed.reading import recording
from trainfeed.rows.row_errors import NoLabelError
from trainfeed.runtime.patching import Original

if TYPE_CHECKING:
    from swift.template import Template

# On the template, so that it reaches spawned workers, and the key of the `datasets` cache.
_HINTS = "trainfeed_label_hints"
_LABELS = {"train": ("labels",), "rlhf": ("chosen_labels", "rejected_labels"), "kto": ("chosen_labels",)}


def require(template: "Template", hints: list[str]) -> None:
    """Make this template refuse rows with no label. `hints` will list the files that have no column of answers."""
    setattr(template, _HINTS, hints)


def encode(original: Original, template: "Template", /, *args: object, **kwargs: object) -> Any:
    """Encode a row, and raise `NoLabelError` if the template requires labels and the row has none."""
    cuts = recording.current().cuts
    earlier_cuts, encoded = len(cuts), original(template, *args, **kwargs)
    if not hasattr(template, _HINTS) or template.task_type != "causal_lm" or not isinstance(encoded, Mapping):
        return encoded
    for name in _LABELS.get(template.mode, ()):
        if name in encoded and np.all(np.asarray(encoded[name]) == IGNORED):
            if cuts[earlier_cuts:]:
                raise NoLabelError(f"the length limit cuts off its whole answer ({cuts[-1]}). Raise max_length")
            raise NoLabelError(". ".join(["it has no answer to learn from", *getattr(template, _HINTS)]))
    return encoded
