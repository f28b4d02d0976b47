"""Finds problems with the first node's memory and cores, and with the model on its GPUs."""

from collections.abc import Iterator

from trainfeed.report.rules.evidence import Evidence, Finding
from trainfeed.runtime import machine
from trainfeed.runtime.console import count, seconds

MEMORY_GROWTH = "memory_growth"
_ALMOST_OUT_S = 30
_FULL_SWAP, _SWAPPING_MB_S = 0.9, 10
_SPARE_MEMORY = 0.25
_BUSY_GPU = 80  # per cent
UNFUSED = ("eager", "unfused", "local")
# Each is a share of the compute time. The alternative was never run, so they are rules of thumb.
_SMALL_BATCH_COST, _CHECKPOINTING_COST, _ATTENTION_COST, _CONV3D_COST, _KERNELS_COST = 0.15, 0.25, 0.2, 0.5, 0.6


def memory_growth(seen: Evidence) -> Iterator[Finding]:
    """Yield a finding if free memory is falling, and will be gone before the run ends."""
    fall, run_left_s = seen.digest.memory.fall(), seen.left_s
    if fall is None or run_left_s is None or fall.left_s >= run_left_s:
        return
    evidence = [
        f"Free memory fell steadily from {fall.before_gib:.1f} to {fall.now_gib:.1f} GiB in {seconds(fall.over_s)}.",
        f"The run needs {seconds(run_left_s)} more.",
    ]
    advice = ["Save a checkpoint before memory runs out. Restarting from it frees the memory."]
    if seen.number("loader", "workers"):
        advice.append(f"Lower {seen.advice_for('workers', 'N')}, since each loader worker holds memory.")
        if seen.fact("options", "dataloader_persistent_workers"):
            advice.append("Set dataloader_persistent_workers: false. Workers then free their memory after each epoch.")
    advice.append("Look for a callback or a metric that keeps tensors, and for other jobs on the node.")
    title = f"Memory runs out in about {seconds(fall.left_s)}"
    if fall.left_s < _ALMOST_OUT_S:
        title = "Memory is about to run out"
    yield seen.finding(MEMORY_GROWTH, title, 0, evidence, advice)


def swap(seen: Evidence) -> Iterator[Finding]:
    """Yield a finding if swap is almost full, or is in heavy use."""
    resources = seen.digest.resources
    used, total = resources.peaks.get("swap_gib", 0), resources.peaks.get("swap_total_gib", 0)
    rate = resources.mean("swap_mb_s") or 0
    if not total or (used < _FULL_SWAP * total and rate < _SWAPPING_MB_S):
        return
    evidence = [f"{used:.1f} of {total:.1f} GiB of swap are used, and {rate:.0f} MB/s are swapped in."]
    advice = ["Free some memory on the node."]
    if seen.number("loader", "workers"):
        advice.append(f"Or lower {seen.advice_for('prefetch', 'N')} or {seen.advice_for('workers', 'N')}.")
    cost = seen.wall_s * (resources.mean("iowait") or 0) / 100
    yield seen.finding("swap", "The node is short of memory", cost, evidence, advice, estimated=True)


def other_jobs(seen: Evidence) -> Iterator[Finding]:
    """Yield a finding if the run waits for cores that other jobs use."""
    if not seen.other_jobs_s:
        return
    evidence = [
        f"Processes outside this run use {seen.sampled_share('cpu_other_jobs'):.0%} of its cores on the first node.",
        f"The training loop waits for a core {seen.sampled_share('core_wait'):.0%} of the time.",
    ]
    if seen.number("loader", "workers"):
        worker_wait = seen.sampled_share("worker_core_wait")
        evidence.append(f"A loader worker waits for a core up to {worker_wait:.0%} of the time.")
    advice = ["Stop or move the other jobs (`top` lists them), or ask the scheduler for cores that are not shared."]
    yield seen.finding("other_jobs", "Other jobs use the cores", seen.other_jobs_s, evidence, advice, estimated=True)


def crowded_cores(seen: Evidence) -> Iterator[Finding]:
    """Yield a finding for too many workers or threads. Idle ones cost nothing, so the loop must wait for a core too."""
    cores, threads = int(seen.number("machine", "cores_per_rank")), int(seen.number("machine", "torch_threads"))
    workers, most = int(seen.number("loader", "workers")), machine.most_loader_workers(cores)
    advice = []
    if workers >= max(cores, 2):  # one core is the loop's, but a single worker is always worth having
        advice.append(f"Set {seen.advice_for('workers', most)}.")
    if threads > cores:
        advice.append(f"Set OMP_NUM_THREADS={max(cores - min(workers, most), 1)}.")
    queued = seen.sampled_share("core_wait")
    if not advice or seen.other_jobs_s or not seen.matters(queued * seen.wall_s):
        return
    users = f"{count(workers, 'loader worker')} and {count(threads, 'torch thread')}"
    evidence = [
        f"A rank has {count(cores, 'core')} for {users}.",
        f"The training loop waits for a core {queued:.0%} of the time.",
    ]
    title = "There are more workers and threads than cores"
    yield seen.finding("crowded_cores", title, queued * seen.wall_s, evidence, advice, estimated=True)


def gpu_findings(seen: Evidence) -> Iterator[Finding]:
    """Yield the findings about unused GPU memory, gradient checkpointing, and slow or missing kernels."""
    if seen.fact("model", "device") in (None, "cpu"):
        return

    def finding(cause: str, title: str, cost: float, evidence: str, advice: str) -> Finding:
        return seen.finding(cause, title, cost * seen.total("compute_s"), [evidence], [advice], estimated=True)

    resources = seen.digest.resources
    used, total = resources.peaks.get("gpu_memory_gib", 0), resources.peaks.get("gpu_total_gib", 0)
    if total and 1 - used / total >= _SPARE_MEMORY:
        memory = f"At most {used:.0f} of {total:.0f} GiB are used"
        use = resources.mean("gpu_use")
        if use is not None and use < _BUSY_GPU:
            evidence = f"{memory}, and the GPU is in use {use:.0f}% of the time."
            advice = f"Try to {seen.advice_for('batch')}."
            yield finding("spare_memory", "GPU memory is unused", _SMALL_BATCH_COST, evidence, advice)
        if seen.fact("model", "recomputation") == "full":
            title = "Gradient checkpointing may not be needed"
            evidence = f"{memory}, and each layer's forward pass runs twice."
            advice = f"Try {seen.advice_for('recomputation')}. Undo it if memory runs out."
            yield finding("recomputation", title, _CHECKPOINTING_COST, evidence, advice)
    attention = seen.fact("model", "attention")
    if attention in UNFUSED:
        evidence = f"The attention is {attention}, which builds the whole score matrix."
        advice = f"Set {seen.advice_for('attention')}."
        yield finding("attention", "Attention is not fused", _ATTENTION_COST, evidence, advice)
    if seen.fact("model", "slow_conv3d"):
        evidence = f"torch {seen.fact('versions', 'torch')} runs it 10 to 20 times slower on CUDA in half precision."
        vision_share = seen.digest.vision_share()
        cost = _CONV3D_COST if vision_share is None else vision_share
        advice = f"Set {seen.advice_for('linear_patch_embedding')}, or use a torch other than 2.9."
        yield finding("conv3d", "The patch embedding is a slow Conv3d", cost, evidence, advice)
    missing = seen.fact("model", "missing_kernels")
    if isinstance(missing, list) and missing:
        evidence = f"{seen.fact('model', 'type')} falls back to plain torch without {' and '.join(missing)}."
        advice = f"Run: pip install {' '.join(missing)}"
        yield finding("kernels", "Linear-attention kernels are missing", _KERNELS_COST, evidence, advice)
