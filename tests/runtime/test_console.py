"""Our lines beside a progress bar."""

import io
import sys

import pytest
from tqdm import tqdm

from trainfeed.runtime import console


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "leaves_the_line"), [(io.StringIO, "\n"), (Terminal, "\r\x1b[J")])
def test_a_line_is_never_glued_to_a_bar(monkeypatch, stream, leaves_the_line):
    monkeypatch.setattr(tqdm, "_instances", set())  # whatever bars other tests have left
    monkeypatch.setattr(sys, "stderr", stream())
    console.say("alone")
    assert sys.stderr.getvalue() == "[trainfeed] alone\n"
    with tqdm(total=3, file=sys.stderr):
        console.say("one", "two")
        assert sys.stderr.getvalue().endswith(f"it/s]{leaves_the_line}[trainfeed] one\n[trainfeed] two\n")
    monkeypatch.setenv("RANK", "1")  # it cannot see the first rank's bar
    console.say("three", every_rank=True)
    assert sys.stderr.getvalue().endswith(f"\n{leaves_the_line}[trainfeed] three\n")
