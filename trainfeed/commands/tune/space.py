"""Lists the configs that can be tried, and how each differs from the starting config."""

from trainfeed.commands.tune.adapter import Offer, TuneAdapter
from trainfeed.commands.tune.config_text import Change
from trainfeed.commands.tune.records import Choice, Facts
from trainfeed.schedule.layout import ceil_div

BATCH, CHECKPOINTING, WORKERS, QUEUE, OFFER = "batch", "recomputation", "workers", "steps queued", "offer"
_LEAST_RUNG = 1.5  # times the batch size below


class Space:
    """The search space: batch sizes, knobs, loader settings and offers."""

    def __init__(self, adapter: TuneAdapter, facts: Facts) -> None:
        """Build the space from the `facts` of the starting config."""
        self.facts, self._adapter = facts, adapter
        self.knobs = adapter.knobs(facts)
        self.offers: dict[str, Offer] = {}
        self._start: Choice = {BATCH: facts.batch, **{name: knob.current for name, knob in self.knobs.items()}}

    def batches(self, any_result: bool) -> list[int]:
        """Return the batch sizes that keep the global batch, in rising order, and far enough apart to differ."""
        start, total = self.facts.batch, self.facts.batch * self.facts.accumulation
        sizes: list[int] = []
        for size in range(1, total + 1):
            is_allowed = total % size == 0 and (any_result or not self.why_batch_matters(size))
            if is_allowed and (not sizes or size == start or size >= _LEAST_RUNG * sizes[-1]):
                sizes.append(size)
        return sizes

    def why_batch_matters(self, size: int) -> str | None:
        return None if size == self.facts.batch else self._adapter.why_batch_matters(size, self.facts)

    def find_offers(self, step_tokens: float) -> None:
        self.offers = {offer.name: offer for offer in self._adapter.offers(self.facts, step_tokens)}

    def batch_of(self, choice: Choice) -> int:
        return int(choice.get(BATCH, self.facts.batch))

    def value_of(self, choice: Choice, knob: str) -> str:
        return str(choice.get(knob, self._start[knob]))

    def memory_level(self, choice: Choice) -> int:
        """Return the index of the choice's gradient checkpointing mode. Mode 0 needs the least memory."""
        return list(self.knobs[CHECKPOINTING].values).index(self.value_of(choice, CHECKPOINTING))

    def moved(self, choice: Choice, moves: Choice) -> Choice:
        """Return `choice` with `moves` applied. Knobs at their starting value are left out, so choices are unique."""
        return {name: value for name, value in {**choice, **moves}.items() if value != self._start.get(name)}

    def changes(self, choice: Choice) -> list[Change]:
        """Return the edits that turn the starting config into this choice."""
        facts, changes = self.facts, []
        if BATCH in choice:
            changes += self._adapter.batch(self.batch_of(choice), facts)
        for name, knob in self.knobs.items():
            if name in choice:
                changes += knob.values[str(choice[name])]
        if WORKERS in choice:
            workers, batches = int(choice[WORKERS]), facts.batch * facts.accumulation // self.batch_of(choice)
            prefetch = max(ceil_div(batches, max(workers, 1)), 2) * int(choice.get(QUEUE, 1))
            changes += self._adapter.loader(workers, prefetch, facts)
        if OFFER in choice:
            changes += self.offers[str(choice[OFFER])].changes
        return changes


def describe(choice: Choice) -> str:
    """Return a short name for a choice."""
    if OFFER in choice:
        return f"the fastest, with {choice[OFFER]}"
    labels = {CHECKPOINTING: "gradient checkpointing"}  # the key itself is stored in trials.json
    return ", ".join(f"{labels.get(name, name)} {value}" for name, value in choice.items()) or "the starting config"
