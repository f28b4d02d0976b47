"""Ranks the trials so far: which can be used, which is safest, and which untried configs cannot fit in memory."""

from dataclasses import dataclass, field

from trainfeed.commands.tune import compare
from trainfeed.commands.tune.records import Choice, Trial
from trainfeed.commands.tune.space import BATCH, CHECKPOINTING, OFFER, Space

FAST_MARGIN = 0.10  # of the memory, left free on the heaviest batch: a long run fragments it
_READING_ERROR = 0.01


def margin(trial: Trial) -> float:
    """Return the share of the memory that stayed free at the trial's peak."""
    return 1 - trial.memory.share if trial.memory else 0.0


@dataclass
class Standings:
    """The trials so far, and the rules that judge them."""

    space: Space
    safe_margin: float
    any_batch: bool  # the user accepts a batch size that changes the result
    trials: list[Trial] = field(default_factory=list)  # the starting config first

    def latest(self, choice: Choice) -> Trial | None:
        return next((trial for trial in reversed(self.trials) if trial.choice == choice), None)

    @property
    def start(self) -> Trial:
        """Return the starting config's fastest trial, so that a slow moment does not look like a gain for others."""
        measured = (trial for trial in self.trials if not trial.choice and trial.outcome == "ran")
        return next(iter(compare.fastest_first(measured)), self.trials[0])

    def usable(self) -> list[Trial]:
        """Return the fastest trial of each config that could be written, with the fastest config first."""
        failed = [trial.choice for trial in self.trials if trial.choice and self.fault(trial)]
        ran = [trial for trial in self.trials if trial.outcome == "ran" and not self.is_offer(trial.choice)]
        found: list[Trial] = []
        for trial in compare.fastest_first(ran):
            if trial.choice not in failed and all(trial.choice != other.choice for other in found):
                found.append(trial)
        return found

    def is_offer(self, choice: Choice) -> bool:
        """Return whether the choice changes the data or the result in a way that the user has not accepted."""
        reweighs = self.space.why_batch_matters(self.space.batch_of(choice)) is not None
        return OFFER in choice or (reweighs and not self.any_batch)

    def is_too_big(self, trial: Trial) -> bool:
        """Return whether too little memory was left. If the starting config runs, its own margin is always enough."""
        if trial.outcome != "ran":
            return trial.outcome == "out of memory"
        least = min(FAST_MARGIN, self.safe_margin)
        if self.trials[0].outcome == "ran":
            least = min(least, margin(self.trials[0]) - _READING_ERROR)
        return bool(trial.choice) and margin(trial) < least

    def difference(self, trial: Trial) -> str | None:
        """Return how the trial trains differently from the starting config, or from its batch size's first trial.

        The second applies where the batch size is known to change the result.
        """
        space, batch = self.space, self.space.batch_of(trial.choice)
        if OFFER in trial.choice or not trial.choice:
            return None
        if space.why_batch_matters(batch):
            peers = [other for other in self.trials if space.batch_of(other.choice) == batch]
        else:
            same_data = [other for other in self.trials if OFFER not in other.choice]
            peers = [other for other in same_data if not space.why_batch_matters(space.batch_of(other.choice))]
        # A starting config that runs out of memory has logged its first loss, and then only a few steps.
        with_loss = next((other for other in peers if other.loss is not None), trial)
        completed = next((other for other in peers if other.outcome == "ran"), trial)
        return compare.difference(trial, with_loss) or compare.difference(trial, completed)

    def fault(self, trial: Trial) -> str | None:
        """Return why the trial cannot be used, or None if it can."""
        if trial.outcome != "ran":
            return f"{trial.outcome.capitalize()}. {trial.detail}"
        if self.is_too_big(trial):
            return f"It leaves only {max(margin(trial), 0):.0%} of the memory free."
        return self.difference(trial)

    def why_too_big(self, choice: Choice) -> str | None:
        """Return why the choice cannot fit, judging by trials that differ only in batch size and checkpointing."""
        space, batch, level = self.space, self.space.batch_of(choice), self.space.memory_level(choice)
        similar = [trial for trial in self.trials if _others(trial.choice) == _others(choice)]
        for trial in similar:
            needs_less = space.batch_of(trial.choice) <= batch and space.memory_level(trial.choice) <= level
            if needs_less and self.is_too_big(trial):
                return f"It needs more memory than trial {trial.number}, which had too little."
        shares = {
            space.batch_of(trial.choice): 1 - margin(trial)
            for trial in similar
            if trial.outcome == "ran" and space.memory_level(trial.choice) == level
        }
        below = sorted(size for size in shares if size < batch)
        if len(below) < 2:
            return None
        small, large = below[-2:]
        expected = shares[large] + (shares[large] - shares[small]) * (batch - large) / (large - small)
        return f"It would need about {expected:.0%} of the memory." if expected > 1 else None

    def safest(self, fast: Trial) -> Trial:
        """Return the fastest trial that keeps the safe margin, or else the one that comes nearest to it."""
        if margin(fast) >= self.safe_margin:
            return fast
        usable = self.usable()
        roomy = [trial for trial in usable if margin(trial) >= self.safe_margin]
        if not roomy:
            return max([fast, *usable], key=margin)
        is_start_as_good = self.start in roomy and not compare.is_faster(roomy[0], self.start)
        return self.start if is_start_as_good else roomy[0]


def _others(choice: Choice) -> Choice:
    return {name: value for name, value in choice.items() if name not in (BATCH, CHECKPOINTING)}
