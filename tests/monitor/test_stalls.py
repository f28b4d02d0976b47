"""Tests the position within a step that a stall message gives."""

from types import SimpleNamespace

from trainfeed.loader.metadata import BatchMetadata
from trainfeed.monitor.spans import Spans, Timer
from trainfeed.monitor.stalls import Computing, Watchdog
from trainfeed.runtime.heartbeat import Heartbeat


def test_the_place_follows_the_spans(capsys):
    spans, watchdog = Spans(Timer(None)), Watchdog(3, Heartbeat())
    watchdog.collator = SimpleNamespace(describe=lambda indices: f"samples {indices}")
    watchdog.activity = Computing(7, [BatchMetadata(indices=[4, 5]), BatchMetadata(zero_loss=True)], spans)

    def reported():
        watchdog._report(60)
        return capsys.readouterr().err.partition("Rank 3 is computing step 7, ")[2].strip()

    assert reported() == "batch 1 of 2, before the forward pass: samples [4, 5]."
    with spans.of("passes"):
        with spans.of("forward"):
            assert reported() == "batch 1 of 2, in the forward pass: samples [4, 5]."
        assert reported() == "batch 1 of 2, in the backward pass: samples [4, 5]."
    spans.start("optimizer")
    assert reported() == "batch 1 of 2, after the backward pass: samples [4, 5]."
    with spans.of("passes"):
        assert reported() == "batch 2 of 2, before the forward pass: only fillers."
        with spans.of("engine_step"):
            assert reported() == "batch 2 of 2, in the optimizer: only fillers."
    assert reported() == "batch 2 of 2, in the optimizer: only fillers."
