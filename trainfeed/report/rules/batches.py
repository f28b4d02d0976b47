"""Finds problems in what the batches hold, each with the setting or the command that would fix it."""

from collections.abc import Iterator

from trainfeed.report.rules.evidence import Evidence, Finding
from trainfeed.runtime import machine
from trainfeed.runtime.console import count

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


def uneven_steps(seen: Evidence) -> Iterator[Finding]:
    """Yield a finding if padding, or waiting for a rank with more tokens, costs time."""
    # Tokens must explain the wait, and where it can be timed, the clock must show it.
    waiting_s = min(seen.uneven_s, seen.idle_in_compute_s)
    padded = seen.total("padded_tokens")
    padding = 1 - seen.total("tokens") / padded if padded else 0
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
    evidence = [
        f"These rows are over {seen.advice_for('length')}, so they are cut or not trained. rows.jsonl lists them."
    ]
    advice = [f"Set {seen.advice_for('fit_videos')}. Rows with a video then get fewer frames, and keep all their text."]
    yield seen.finding("long_rows", f"The length limit is too low for {count(rows, 'row')}", 0, evidence, advice)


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
    tokens = seen.total("padded_tokens") / batches if batches else 0
    if accumulation >= _MANY_BATCHES and 0 < tokens < _SMALL_BATCH_TOKENS and seen.matters(seen.total("compute_s")):
        evidence.append(f"A step has {accumulation} batches of only {tokens:.0f} tokens. Larger ones are often faster.")
    if evidence:
        advice = ["Run `trainfeed tune CONFIG`. It tries settings on your own rows, and writes the fastest config."]
        yield seen.finding("tune", "Short trials could find faster settings", 0, evidence, advice)
