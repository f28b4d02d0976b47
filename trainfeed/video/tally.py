"""Counts this process's reads, so that each step can say how many videos it took."""

from dataclasses import dataclass


@dataclass
class Tally:
    videos: int = 0
    seconds: float = 0.0


READS = Tally()
