"""Finds problems with the first node's memory and cores."""

from collections.abc import Iterator

from trainfeed.report.rules.evidence import Evidence, Finding
from trainfeed.runtime import machine
from trainfeed.runtime.console import count, seconds

MEMORY_GROWTH = "memory_growth"
_ALMOST_OUT_S = 30
_FULL_SWAP, _SWAPPING_MB_S = 0.9, 10


def node_findings(seen: Evidence) -> Iterator[Finding]:
    """Yield the findings about a memory leak, swapping, other jobs, and too many workers or threads."""
    for rule in (_memory_growth, _swap, _other_jobs, _crowded_cores):
        finding = rule(seen)
        if finding:
            yield finding


def _memory_growth(seen: Evidence) -> Finding | None:
    fall, run_left_s = seen.digest.memory.fall(), seen.left_s
    if fall is None or run_left_s is None or fall.left_s >= run_left_s:
        return None
    evidence = [
        f"Free memory fell steadily from {fall.before_gib:.1f} to {fall.now_gib:.1f} GiB in {seconds(fall.over_s)}.",
        f"The run needs {seconds(run_left_s)} more.",
    ]
    advice = ["Save a checkpoint before memory runs out. Restarting from it frees the memory."]
    if seen.number("loader", "workers"):
        advice.append(
            "Loader workers free their memory when they exit at the end of an epoch. "
            f"Set dataloader_persistent_workers: false, or lower {seen.spell('workers', 'N')}."
        )
    advice.append("Look for a callback or a metric that keeps tensors, and for other jobs on the node.")
    title = f"Memory runs out in about {seconds(fall.left_s)}"
    if fall.left_s < _ALMOST_OUT_S:
        title = "Memory is about to run out"
    return seen.finding(MEMORY_GROWTH, title, 0, evidence, advice)


def _swap(seen: Evidence) -> Finding | None:
    resources = seen.digest.resources
    used, total = resources.peaks.get("swap_gib", 0), resources.peaks.get("swap_total_gib", 0)
    rate = resources.mean("swap_mb_s") or 0
    if not total or (used < _FULL_SWAP * total and rate < _SWAPPING_MB_S):
        return None
    evidence = [f"{used:.1f} of {total:.1f} GiB of swap are used, and {rate:.0f} MB/s are swapped in."]
    advice = [f"Free memory on the node, or lower {seen.spell('prefetch', 'N')} or {seen.spell('workers', 'N')}."]
    cost = seen.wall_s * (resources.mean("iowait") or 0) / 100
    return seen.finding("swap", "The node is short of memory", cost, evidence, advice, estimated=True)


def _other_jobs(seen: Evidence) -> Finding | None:
    if not seen.other_jobs_s:
        return None
    evidence = [
        f"Processes outside this run hold {seen.sampled_share('cpu_other_jobs'):.0%} of its cores on the first node.",
        f"The training loop waits for a core {seen.sampled_share('core_wait'):.0%} of the time.",
    ]
    if seen.number("loader", "workers"):
        evidence.append(
            f"A loader worker waits for a core up to {seen.sampled_share('worker_core_wait'):.0%} of the time."
        )
    advice = ["Stop or move the other jobs (`top` lists them), or ask the scheduler for cores that are not shared."]
    return seen.finding("other_jobs", "Other jobs hold the cores", seen.other_jobs_s, evidence, advice, estimated=True)


def _crowded_cores(seen: Evidence) -> Finding | None:
    """Find too many workers or threads. Idle ones cost nothing, so the loop must also be seen to wait for a core."""
    cores, threads = int(seen.number("machine", "cores_per_rank")), int(seen.number("machine", "torch_threads"))
    workers, most = int(seen.number("loader", "workers")), machine.most_loader_workers(cores)
    advice = []
    if workers >= max(cores, 2):  # one core is the loop's, but a single worker is always worth having
        advice.append(f"Set {seen.spell('workers', most)}.")
    if threads > cores:
        advice.append(f"Set OMP_NUM_THREADS={max(cores - min(workers, most), 1)}.")
    queued = seen.sampled_share("core_wait")
    if not advice or seen.other_jobs_s or not seen.matters(queued * seen.wall_s):
        return None
    users = f"{count(workers, 'loader worker')} and {count(threads, 'torch thread')}"
    evidence = [
        f"A rank has {count(cores, 'core')} for {users}.",
        f"The training loop waits for a core {queued:.0%} of the time.",
    ]
    title = "There are more workers and threads than cores"
    return seen.finding("crowded_cores", title, queued * seen.wall_s, evidence, advice, estimated=True)
