"""Finds the causes of waiting for data, and problems in what the batches hold.

The wait is divided among its causes, so that no second is counted twice.
"""

import math
from collections.abc import Iterator, Mapping

from trainfeed.report.rules.evidence import Evidence, Finding
from trainfeed.report.tallies import RankTally
from trainfeed.runtime import machine
from trainfeed.runtime.console import count, seconds

_STRAGGLER_STEPS, _LEAST_STEPS = 0.75, 4
_FEW_FILES, _TIMES_USUAL = 5, 5
_BUSY_DISK = 10  # per cent iowait
_WORTH_SAYING = 0.02  # of the time
_SMALL_BATCH_TOKENS, _MANY_BATCHES = 512, 8
_TUNED = {  # the causes whose remedies `trainfeed tune` tries
    "spare_memory": "the batch size",
    "recomputation": "gradient checkpointing",
    "attention": "the attention backend",
    "prefetch": "the loader",
    "crowded_cores": "the loader",
}
GENERATING = ("ppo", "grpo", "gkd")  # kinds of RLHF whose rows differ from run to run, which `trainfeed tune` refuses


def data_findings(seen: Evidence) -> Iterator[Finding]:
    """Yield the findings about a slow rank, slow videos, and a loader that cannot keep up."""
    wait = max(seen.total("data_wait_s") - seen.other_jobs_s, 0)
    gpu_causes = "its GPU's clocks and temperature, and other jobs on it"
    if slow_gpu := _straggler(seen, seen.digest.forwards, "in the forward pass", gpu_causes):
        yield slow_gpu
    node_causes = "its node's storage, free cores and memory"
    cause = _slow_files(seen, wait) or _straggler(seen, seen.digest.waits, "to get its data", node_causes)
    if cause:
        yield cause
        wait -= cause.cost_s
    if seen.matters(wait):
        yield _too_little_prefetch(seen, wait) or _data_bound(seen, wait)


def _straggler(seen: Evidence, part: RankTally, what: str, causes: str) -> Finding | None:
    digest, ranks = seen.digest, seen.number("machine", "ranks")
    if ranks < 2 or digest.steady.lines < _LEAST_STEPS or not part.slowest_steps:
        return None
    rank, steps = part.slowest_steps.most_common(1)[0]
    cost = part.lag_s[rank] * ranks / (ranks - 1)  # behind the others, not behind a mean that includes it
    if steps < _STRAGGLER_STEPS * digest.steady.lines or not seen.matters(cost):
        return None
    evidence = [f"It was the slowest {what} in {steps:,} of {digest.steady.lines:,} steps, which cost {seconds(cost)}."]
    return seen.finding("straggler", f"Rank {rank} delays the others", cost, evidence, [f"Check {causes}."])


def _slow_files(seen: Evidence, wait: float) -> Finding | None:
    digest, usual = seen.digest, seen.digest.usual_read_s()
    slow = [video for video in digest.slowest_videos(_FEW_FILES) if video["slowest_s"] >= _TIMES_USUAL * usual]
    excess = sum(video["total_s"] - video["reads"] * usual for video in slow)
    cost = min(excess, wait)
    if 2 * excess < digest.reads.sums["total_s"] or not seen.matters(cost):
        return None
    evidence = [
        f"{video['video']!r} ({video['codec']}, {seconds(video['duration_s'])}) takes {seconds(video['slowest_s'])} "
        f"to read. A typical video takes {seconds(usual)}."
        for video in slow
    ]
    advice = [
        f"Set {seen.advice_for('cache')}, or {seen.advice_for('fast')}.",
        "Or re-encode these videos at a lower resolution, with more key frames.",
    ]
    return seen.finding("slow_files", f"The wait comes from {count(len(slow), 'slow video')}", cost, evidence, advice)


def _waited(seen: Evidence) -> str:
    wait, steps = seen.total("data_wait_s"), seen.digest.steady.lines
    return f"Steps wait {seconds(wait / steps)} for data, {seen.share(wait):.0%} of their time."


def _too_little_prefetch(seen: Evidence, wait: float) -> Finding | None:
    workers, prefetch = seen.number("loader", "workers"), seen.number("loader", "prefetch")
    accumulation = seen.number("plan", "accumulation")
    busy = seen.wall_s - seen.total("data_wait_s")
    if not workers or workers * prefetch >= accumulation or not 0 < seen.total("build_s") / workers <= busy:
        return None
    evidence = [_waited(seen), f"A step needs {accumulation} batches, but only {workers * prefetch} are prefetched."]
    advice = [f"Set {seen.advice_for('prefetch', math.ceil(accumulation / workers))}."]
    return seen.finding("prefetch", "The loader's queue is shorter than a step", wait, evidence, advice)


def _data_bound(seen: Evidence, wait: float) -> Finding:
    digest, workers = seen.digest, int(seen.number("loader", "workers"))
    evidence = [_waited(seen), f"Each rank has {count(workers, 'loader worker')}."]
    if digest.reads.lines:
        times = {part: seconds(digest.reads.mean(f"{part}_s") or 0) for part in ("open", "decode", "resize")}
        evidence.append(f"A video takes {', '.join(f'{time} to {part}' for part, time in times.items())}.")
    use, idle, iowait = (digest.resources.mean(name) for name in ("gpu_use", "cpu_idle", "iowait"))
    if use is not None:
        evidence.append(f"The GPU is in use {use:.0f}% of the time.")
    if idle is not None:
        evidence.append(f"The CPU is {idle:.0f}% idle.")
    remedies = sorted(((min(gain, wait), text) for gain, text in _remedies(seen, workers)), reverse=True)
    advice = [
        f"{text}: about {seen.share(gain):.0%} less time per step."
        for gain, text in remedies
        if seen.share(gain) >= _WORTH_SAYING
    ]
    reading, building = digest.reads.sums["total_s"] * _one_ranks_share(seen), seen.total("build_s")
    if digest.reads.lines and 2 * reading < building:
        evidence.append(f"Reading video is only {reading / building:.0%} of the time that batches take to build.")
        advice.append("The rest goes to the template, the processor and the collator: profile a loader worker.")
    if iowait is not None and iowait < _BUSY_DISK:
        evidence.append(f"iowait is {iowait:.0f}%, so the disk is not the cause.")
    elif iowait is not None:
        evidence.append(f"iowait is {iowait:.0f}%.")
        advice.append("Move the data to faster storage.")
    if not advice:
        advice.append(f"Give each rank more cores, or train with {seen.advice_for('frames')}.")
    return seen.finding("data_bound", "Training waits for data", wait, evidence, advice)


def _one_ranks_share(seen: Evidence) -> float:
    """Return the factor from the reads of all ranks and all steps to those of one rank in the steady steps."""
    return seen.digest.steady.lines / seen.digest.all.lines / max(seen.number("plan", "ranks"), 1)


def _remedies(seen: Evidence, workers: int) -> Iterator[tuple[float, str]]:
    """Yield each remedy with the seconds of waiting that it would save, if the workers share the work evenly."""
    digest, wait = seen.digest, seen.total("data_wait_s")
    busy = seen.wall_s - wait
    build = seen.total("build_s") or wait * max(workers, 1)
    most = machine.most_loader_workers(int(seen.number("machine", "cores_per_rank")))
    wanted = min(max(math.ceil(1.5 * build / max(busy, 1e-9)), workers + 1), most)
    if wanted > workers and not seen.fact("plan", "groups"):  # GRPO reads in the main process
        depth = max(math.ceil(seen.number("plan", "accumulation") / wanted), 2)
        saved_s = wait - max(build / wanted - busy, 0)
        yield saved_s, f"Set {seen.advice_for('workers', wanted)} and {seen.advice_for('prefetch', depth)}"
    scale = _one_ranks_share(seen) / max(workers, 1)
    reads = digest.reads.sums
    if seen.fact("settings", "video_sampling") != "fast":
        yield (reads["decode_s"] - reads["fast_decode_s"]) * scale, f"Set {seen.advice_for('fast')}"
    if not seen.fact("settings", "video_cache_dir"):
        when = "it helps once `trainfeed prepare` or the first epoch has filled the cache"
        yield (reads["decode_s"] + reads["resize_s"]) * scale, f"Set {seen.advice_for('cache')} ({when})"


def uneven_steps(seen: Evidence) -> Iterator[Finding]:
    """Yield a finding if padding, or waiting for a rank with more tokens, costs time."""
    # Tokens must explain the wait, and where it can be timed, the clock must show it.
    waiting_s = min(seen.uneven_s, seen.idle_in_compute_s)
    computed = seen.total("computed_tokens")  # a shared batch has no padding
    padding = max(1 - seen.total("tokens") / computed, 0) if computed else 0
    padding_s = padding * ((seen.total("update_s") or seen.total("compute_s")) - seen.total("optimizer_s") - waiting_s)
    if not seen.matters(waiting_s + padding_s):
        return
    evidence = []
    if seen.share(waiting_s) >= _WORTH_SAYING:
        evidence.append(f"Ranks wait about {seen.share(waiting_s):.0%} of the time for a rank that has more tokens.")
    if seen.share(padding_s) >= _WORTH_SAYING:
        evidence.append(f"{padding:.0%} of all tokens are padding.")
    advice = []
    if seen.can_balance:
        advice.append(f"Set {seen.advice_for('balance_steps')}. Each step keeps its rows, and ranks get equal work.")
    if not seen.fact("options", "packing"):
        advice.append(f"If your stage allows it, {seen.advice_for('packing')}. This changes which rows share a step.")
    if seen.digest.reads.lines:
        advice.append(f"To shorten the longest rows, train with {seen.advice_for('frames')}.")
    yield seen.finding("uneven_steps", "Steps are uneven", waiting_s + padding_s, evidence, advice, estimated=True)


def long_rows(seen: Evidence) -> Iterator[Finding]:
    """Yield the advice to set `fit_videos`, if the length limit cut or dropped rows."""
    rows = seen.digest.long_rows()
    if not rows or not seen.digest.reads.lines or not seen.has_config or seen.fact("settings", "fit_videos"):
        return
    if seen.fact("plan", "can_fit_videos") is False:  # the run would refuse it
        return
    limit = seen.advice_for("length")
    evidence = [f"These rows are over {limit}, so they are cut or not trained. rows.jsonl lists them."]
    advice = [f"Set {seen.advice_for('fit_videos')}. Rows with a video then get fewer frames, and keep all their text."]
    yield seen.finding("long_rows", f"The length limit is too low for {count(rows, 'row')}", 0, evidence, advice)


def repeated_videos(seen: Evidence) -> Iterator[Finding]:
    """Yield the advice to set `group_by_video`, if the time goes to videos that other rows have too."""
    grouping, tokens = seen.fact("plan", "grouping"), seen.total("computed_tokens")
    if not isinstance(grouping, Mapping) or grouping.get("on") or not grouping.get("size") or not tokens:
        return
    size, rows, in_video = grouping["size"], grouping["rows_per_video"], min(seen.total("video_tokens") / tokens, 1)
    cost = in_video * (1 - 1 / rows) * (seen.total("compute_s") - seen.total("optimizer_s"))
    if not seen.matters(cost):
        return
    evidence = [f"{in_video:.0%} of all tokens are video. In groups of {size}, {rows:.1f} rows would share each video."]
    advice = [
        f"Set {seen.advice_for('group_by_video', size)}: about {seen.share(cost):.0%} less time per step.",
        "It changes the order of the rows, and a step then sees fewer videos, so compare the validation loss.",
    ]
    title = "Each video is computed again for each of its rows"
    yield seen.finding("repeated_videos", title, cost, evidence, advice, estimated=True)


def tuning_findings(seen: Evidence, found: list[Finding]) -> Iterator[Finding]:
    """Yield the advice to run `trainfeed tune`, if it could help. Its saving is counted in the other findings."""
    is_stream = not seen.fact("plan", "samples")
    if not seen.has_config or is_stream or seen.fact("options", "rlhf_type") in GENERATING:
        return
    if seen.other_jobs_s:  # its trials would time the other jobs
        return
    causes = [finding.cause for finding in found if finding.cause in _TUNED]
    if seen.number("loader", "workers") <= machine.most_loader_workers(int(seen.number("machine", "cores_per_rank"))):
        causes = [cause for cause in causes if cause != "crowded_cores"]  # by torch's threads, which it leaves alone
    suspects = dict.fromkeys(_TUNED[cause] for cause in causes)
    evidence = [f"The findings suggest changing {' and '.join(suspects)}."] if suspects else []
    accumulation, steps = int(seen.number("plan", "accumulation")), seen.digest.steady.lines
    batches = accumulation * steps * max(seen.number("plan", "ranks"), 1)
    tokens = seen.total("computed_tokens") / batches if batches else 0
    if accumulation >= _MANY_BATCHES and 0 < tokens < _SMALL_BATCH_TOKENS and seen.matters(seen.total("compute_s")):
        evidence.append(f"A step has {accumulation} batches of only {tokens:.0f} tokens. Larger ones are often faster.")
    if evidence:
        advice = ["Run `trainfeed tune CONFIG`. It tries settings on your own rows, and writes the fastest config."]
        yield seen.finding("tune", "Short trials could find faster settings", 0, evidence, advice)
