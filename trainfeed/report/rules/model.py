"""Finds problems with the model on a GPU. The alternative was never run, so each cost is a rule of thumb."""

from collections.abc import Iterator

from trainfeed.report.rules.evidence import Evidence, Finding

_SPARE_MEMORY = 0.25
_BUSY_GPU = 80  # per cent
UNFUSED = ("eager", "unfused", "local")
# Each is a share of the compute time.
_SMALL_BATCH_COST, _CHECKPOINTING_COST, _ATTENTION_COST, _CONV3D_COST, _KERNELS_COST = 0.15, 0.25, 0.2, 0.5, 0.6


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
            yield finding(
                "spare_memory", "GPU memory is unused", _SMALL_BATCH_COST, evidence, f"Try to {seen.spell('batch')}."
            )
        if seen.fact("model", "recomputation") == "full":
            title = "Gradient checkpointing may not be needed"
            evidence = f"{memory}, and each layer's forward pass runs twice."
            advice = f"Try {seen.spell('recomputation')}. Undo it if memory runs out."
            yield finding("recomputation", title, _CHECKPOINTING_COST, evidence, advice)
    attention = seen.fact("model", "attention")
    if attention in UNFUSED:
        evidence = f"The attention is {attention}, which builds the whole score matrix."
        yield finding(
            "attention", "Attention is not fused", _ATTENTION_COST, evidence, f"Set {seen.spell('attention')}."
        )
    if seen.fact("model", "slow_conv3d"):
        evidence = f"torch {seen.fact('versions', 'torch')} runs it 10 to 20 times slower on CUDA in half precision."
        vision_share = seen.digest.vision_share()
        cost = _CONV3D_COST if vision_share is None else vision_share
        advice = f"Set {seen.spell('linear_patch_embedding')}, or use a torch other than 2.9."
        yield finding("conv3d", "The patch embedding is a slow Conv3d", cost, evidence, advice)
    missing = seen.fact("model", "missing_kernels")
    if isinstance(missing, list) and missing:
        evidence = f"{seen.fact('model', 'type')} falls back to plain torch without {' and '.join(missing)}."
        advice = f"Run: pip install {' '.join(missing)}"
        yield finding("kernels", "Linear-attention kernels are missing", _KERNELS_COST, evidence, advice)
