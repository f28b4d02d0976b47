"""Reads what older releases stored. Each function returns a record in today's form, so no other code has to know them.

A field that an older release did not store, and that cannot be worked out, becomes None.
"""

from trainfeed.runtime.json_files import Record
from trainfeed.runtime.redaction import redact

# Frame cache entries up to 0.2.0 start with this. They may hold frames of a damaged file, so they need a check.
UNCHECKED_FRAME_CACHE_MAGIC = b"TFC1"
# Finds a name that 0.2.0 may have misread in an archive's index. It ignored a zip's Unicode Path field.
DOUBTFUL_ARCHIVE_NAME = """SELECT 1 FROM members WHERE (SELECT packing FROM members) IN ('stored', 'deflated')
    AND (key GLOB '*[^ -~]*' OR instr(key, '?')) LIMIT 1"""


def checkpoint_totals(state: Record) -> Record:
    """Upgrade a checkpoint's row totals. 0.1.0 had none in Megatron-SWIFT, and 0.2.0 no `streamed_rows`."""
    if "epoch_totals" not in state:
        return {**state, "epoch_totals": None}
    return {"stopped": False, "streamed_rows": state["step"] * state["plan"]["step_samples"], **state}


def checkpoint_position(state: Record) -> Record:
    """Upgrade a Trainer's position in trainfeed_plan.json. 0.1.0 stored the number of batches, but not their rows."""
    plan = {"step_offset": 0, "added_steps": 0, **(state.get("loader_plan") or state["plan"])}
    geometry = {name: plan[name] for name in ("ranks", "batch_size", "accumulation")}
    added: Record = {"stopped": False, "sources": None, "stream": None, "order_geometry": geometry}
    if plan["samples"]:
        step_share = plan["ranks"] * plan["batch_size"] * plan["accumulation"] / (plan["samples"] - plan["dropped"])
        added["curve"] = {"steps_per_epoch": plan["steps_per_epoch"], "step_share": step_share}
    return {**added, **state, "plan": plan}


def stream_ranks(state: Record, copies: int) -> float:
    """Return how many ranks read different rows of a stream. 0.1.0 also counted the `copies` of each rank."""
    return float(state["plan"]["ranks"] / (1 if state["stream"] else copies))


def tokenized_rows(state: Record) -> Record:
    """Upgrade trainfeed_tokens.json. Up to 0.2.0, it had no row hashes, and did not say which split a row is in."""
    return {"row_hashes": {}, "evaluation_rows": [], "training_sources": [], **state}


def run_file(run: Record) -> Record:
    """Upgrade run.json. Up to 0.2.0 it could hold secrets, and 0.1.0 did not say whether balancing would help."""
    run = redact(run)
    plan = run.get("plan")
    if not isinstance(plan, dict) or "balance" in plan:
        return run
    has_several_batches = (plan.get("ranks"), plan.get("accumulation")) != (1, 1)
    # A stream's steps are not known ahead, and Megatron shards its own.
    would_help = has_several_batches and bool(plan.get("samples")) and run.get("framework") != "Megatron-SWIFT"
    return {**run, "plan": {**plan, "balance": {"would_help": would_help}}}
