"""Writes trace.json: the steps and video reads of all ranks, in the Trace Event Format that Perfetto opens."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from trainfeed.report.summary import Summary
from trainfeed.runtime import json_files
from trainfeed.runtime.json_files import JsonLinesLog, Record
from trainfeed.runtime.redaction import redact

FILE = "trace.json"
MOST_SPANS = 100_000  # steps of a rank, and reads. With their parts they come to under 100 MB
_LOOP = 0  # a rank's first track


def last_that_fit(summary: Summary) -> range:
    """Return all the steps of a run, or as many of its last steps as a browser can open."""
    totals = summary["totals"]
    spans = totals["steps"] * max(len(summary["ranks"]), 1) + totals["video_reads"]
    last = totals["last_step"] or 0
    if spans <= MOST_SPANS:
        return range(1, last + 1)
    return range(last + 1 - max(totals["steps"] * MOST_SPANS // spans, 1), last + 1)


def write(folder: Path, steps: range) -> Path:
    """Write the trace line by line, so that a long run takes no more memory than a short one. Return its path."""
    tracks = _Tracks()
    events = itertools.chain(_steps(folder, steps, tracks), _reads(folder, steps, tracks), tracks.names())
    lines = (("," if number else "") + json.dumps(redact(event)) + "\n" for number, event in enumerate(events))
    head = f'{{"format_version": {json_files.FORMAT_VERSION}, "displayTimeUnit": "ms", "traceEvents": [\n'
    json_files.write_text(folder / FILE, itertools.chain([head], lines, ["]}\n"]))
    return folder / FILE


class _Tracks:
    """Puts each rank's reads on tracks where none overlap, as the format requires. A rank is a process of the trace."""

    def __init__(self) -> None:
        self._busy_until: dict[int, list[int]] = defaultdict(list)  # by rank, then by track

    def add_rank(self, rank: int) -> None:
        self._busy_until.setdefault(rank, [])

    def for_read(self, rank: int, start: int, end: int) -> int:
        """Reserve a free track of this rank for a read, and return its number."""
        tracks = self._busy_until[rank]
        free = [track for track, until in enumerate(tracks) if until <= start]
        if not free:
            tracks.append(end)
            return _LOOP + len(tracks)
        track = max(free, key=tracks.__getitem__)  # reads come out of order, so the emptier tracks are kept for those
        tracks[track] = end
        return _LOOP + 1 + track

    def names(self) -> Iterator[Record]:
        for rank, tracks in self._busy_until.items():
            yield _name("process_name", rank, _LOOP, f"rank {rank}")
            yield _name("thread_name", rank, _LOOP, "steps")
            for track in range(1, len(tracks) + 1):
                yield _name("thread_name", rank, _LOOP + track, "video reads")


def _ids(rank: int, track: int) -> Record:
    """Return a track's ids. Perfetto takes 0 for the kernel's idle task, and needs thread ids unique in the trace."""
    process = (rank + 1) * 10_000
    return {"pid": process, "tid": process + track}


def _name(kind: str, rank: int, track: int, name: str) -> Record:
    return {"name": kind, "ph": "M", **_ids(rank, track), "args": {"name": name}}


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _span(rank: int, track: int, name: str, start: int, parts: dict[str, float], details: Record) -> Iterator[Record]:
    """Yield a slice, and then its `parts`, which lie inside it one after another and are given in seconds."""
    lengths = {part: _micros(seconds) for part, seconds in parts.items() if _micros(seconds) > 0}
    ids = _ids(rank, track)
    yield {"name": name, "ph": "X", "ts": start, "dur": sum(lengths.values()), **ids, "args": details}
    for part, length in lengths.items():
        yield {"name": part, "ph": "X", "ts": start, "dur": length, **ids}
        start += length


def _length(parts: dict[str, float]) -> int:
    return sum(max(_micros(seconds), 0) for seconds in parts.values())


def _lines(path: Path, steps: range) -> Iterator[Record]:
    return (line for line in JsonLinesLog(path).new_lines() if line.get("step") in steps and "time" in line)


def _steps(folder: Path, steps: range, tracks: _Tracks) -> Iterator[Record]:
    ended = 0
    for line in _lines(folder / "steps.jsonl", steps):
        # Its end is on the host's clock and its length on the device's, so steps could overlap.
        start = max(_micros(line["time"] - line["wall_s"]), ended)
        waits, forwards = line.get("rank_wait_s", [line["data_wait_s"]]), line.get("rank_forward_s", [])
        for rank, wait_s in enumerate(waits):
            parts = _step_parts(line, min(wait_s, line["data_wait_s"]))
            details = {name: line[name] for name in ("step", "epoch", "samples", "tokens")}
            details["forward_s"] = forwards[rank] if forwards else line["forward_s"]
            tracks.add_rank(rank)
            yield from _span(rank, _LOOP, f"step {line['step']}", start, parts, details)
            ended = max(ended, start + _length(parts))


def _step_parts(line: Record, own_wait_s: float) -> dict[str, float]:
    eval_s, save_s = line.get("eval_s", 0), line.get("save_s", 0)
    return {
        "data wait": own_wait_s,
        "waiting for other ranks' data": line["data_wait_s"] - own_wait_s,
        "compute": line["compute_s"],
        "other": line["other_s"] - eval_s - save_s,
        "evaluation": eval_s,
        "save": save_s,
    }


def _reads(folder: Path, steps: range, tracks: _Tracks) -> Iterator[Record]:
    """Yield the slices of the video reads. Release 0.1.0 logged no time for a read, so its reads are left out."""
    for line in _lines(folder / "videos.jsonl", steps):
        start, rank = _micros(line["time"] - line["open_s"]), line["rank"]
        decode = "from the cache" if line["cache_hit"] else "decode"
        parts = {"open": line["open_s"], decode: line["decode_s"], "resize": line["resize_s"]}
        details = {name: line[name] for name in ("step", "pid", "codec", "duration_s", "frames")}
        track = tracks.for_read(rank, start, start + _length(parts))
        yield from _span(rank, track, line["video"], start, parts, details)
