"""Builds the command that trains a config: the framework's own, or the one given with `--launcher`."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from trainfeed.commands.tune.adapter import TuneAdapter
from trainfeed.errors import TrainfeedError

_PLACE = "{config}"


@dataclass(frozen=True)
class Launcher:
    """A training command, with a placeholder for the config's path."""

    words: list[str]
    typed_words: list[str]  # as the user would write them
    flags: str  # that switch trainfeed on, quoted for a shell. A trial's config switches it on instead

    @classmethod
    def of(cls, named: str | None, adapter: TuneAdapter) -> "Launcher":
        """Return the launcher that `--launcher` names, or else the framework's own."""
        if "LOCAL_RANK" in os.environ:
            raise TrainfeedError("Do not run this under a launcher: it starts the ranks itself. Use --launcher.")
        if named is not None:
            words = _words_of(named)
            return cls(words, words, adapter.flags_to_switch_on())
        if adapter.variable("NNODES") not in (None, "1"):
            raise TrainfeedError("NNODES is not 1. Unset it to use one node, or start all nodes with --launcher.")
        return cls([*adapter.command(), _PLACE], [*adapter.typed_command(), _PLACE], adapter.flags_to_switch_on())

    def command(self, config: Path) -> list[str]:
        """Return the command to run for a trial."""
        return _filled(self.words, config)

    def typed(self, config: Path) -> str:
        """Return the command to show to the user."""
        return f"{shlex.join(_filled(self.typed_words, config))} {self.flags}".rstrip()


def _words_of(named: str) -> list[str]:
    try:
        words = shlex.split(named)
    except ValueError as error:
        raise TrainfeedError(f"--launcher {named!r} is not a command: {error}.") from None
    if not words:
        raise TrainfeedError("--launcher is empty.")
    return words if _PLACE in named else [*words, _PLACE]


def _filled(words: list[str], config: Path) -> list[str]:
    return [word.replace(_PLACE, str(config)) for word in words]
