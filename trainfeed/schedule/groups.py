"""Describes an epoch of GRPO or GKD: they generate for a round of rows, and then train on the results."""

from dataclasses import dataclass

from trainfeed.runtime.console import count
from trainfeed.schedule.layout import Layout


@dataclass(frozen=True)
class Groups:
    """Holds the sizes of a group (the generations of one row) and of a round (the groups generated at one time)."""

    rows: int
    round_rows: int
    generations: int = 1  # in a group
    passes: int = 1  # the micro-batches that each rank needs to train on a round once
    iterations: int = 1  # how often a round is trained on
    copies: int = 1  # neighbouring processes that share each batch, under sequence parallelism

    @property
    def dropped(self) -> int:
        """Return the number of rows in each epoch that do not fill a last round."""
        return self.rows % self.round_rows

    @property
    def why_dropped(self) -> str:
        return "GRPO needs whole groups" if self.generations > 1 else "too few rows are left for a whole round"

    def layout(self, processes: int) -> Layout:
        """Return the batches that the model trains on. The loader's are larger: each holds a rank's whole round."""
        ranks, round_size = processes // self.copies, self.round_rows * self.generations
        generations = self.rows // self.round_rows * round_size * self.iterations
        return Layout(generations, ranks, round_size // self.passes // ranks, drop_last=True)

    def describe(self) -> list[str]:
        again = f", {self.iterations} times over" if self.iterations > 1 else ""
        return [
            f"a round has {count(self.round_rows, 'row')} x {count(self.generations, 'generation')}, "
            f"and trains in {self.passes} {'batch' if self.passes == 1 else 'batches'} on each rank{again}",
            f"whole {'groups' if self.generations > 1 else 'rounds'} cost {count(self.dropped, 'row')} an epoch, "
            f"which leaves {self.rows - self.dropped:,}",
        ]
