"""The plan that each checkpoint carries, and what it means when a resumed run's differs."""

import hashlib
from pathlib import Path
from typing import Any

from trainfeed import store
from trainfeed.console import never_fatal
from trainfeed.schedule.plan import Plan
from trainfeed.schedule.provenance import Origins

FILE = "trainfeed_plan.json"
_GEOMETRY = {
    "samples": "the number of samples",
    "ranks": "the number of ranks",
    "batch_size": "the batch size",
    "accumulation": "gradient accumulation",
    "drop_last": "drop_last",
}
_DIGEST_ROWS = 64


def dataset_digest(dataset: Any, origins: Origins) -> str:
    """Covers the order of all rows, and the content of some. Fingerprints will not do: they change between runs."""
    digest = hashlib.sha256(origins.ids.tobytes())
    if hasattr(dataset, "with_format") and len(dataset):
        table = dataset.with_format("arrow")[:: max(len(dataset) // _DIGEST_ROWS, 1)]
        # Not the paths: data may move between machines.
        for name in sorted({"input_ids", "chosen_input_ids", "messages", "text"} & set(table.column_names)):
            digest.update(repr(table[name].to_pylist()).encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


@never_fatal
def write(checkpoint: Path, record: dict[str, Any]) -> None:
    store.write(checkpoint / FILE, record)


def read(checkpoint: Path) -> dict[str, Any] | None:
    return store.read(checkpoint / FILE)


def changes(stored: dict[str, Any], plan: Plan, dataset: str | None, seed: list[Any]) -> list[str]:
    old, new = stored["plan"], plan.as_dict()
    found = [f"{label} from {old[key]} to {new[key]}" for key, label in _GEOMETRY.items() if old[key] != new[key]]
    if stored["dataset"] != dataset and old["samples"] == new["samples"]:
        found.append("the dataset's rows or their order")
    return found + ["the seed"] * (stored["seed"] != seed)


def describe_resume(plan: Plan, step: int, saved_epoch: float | None, changed: list[str] | None) -> list[str]:
    """`changed` is None for a checkpoint made without trainfeed."""
    lines = [f"Resuming after step {step:,}."]
    if changed is None:
        lines.append("The checkpoint was made without trainfeed, so changes to the batch or the data cannot be seen.")
    elif changed:
        lines.append(f"Changed since the checkpoint: {'; '.join(changed)}.")
    if not (plan.steps_per_epoch and plan.batches):
        return lines + ["Some rows of the stream may be trained twice, or missed."] * bool(changed)
    epoch, done = divmod(step, plan.steps_per_epoch)
    now = epoch + done * plan.accumulation / plan.batches
    moved = saved_epoch is not None and abs(now - saved_epoch) > 1e-6
    if moved:
        lines.append(
            f"The trainer counts in steps, so the position moves from epoch {saved_epoch:.4g} to epoch {now:.4g}. "
            f"Epochs now end every {plan.steps_per_epoch:,} steps, and the run at step {plan.total_steps:,}."
        )
    if (moved or changed) and done:
        lines.append(f"In epoch {epoch + 1}, some rows will be trained twice and others not at all.")
    return lines
