"""Makes the smallest configs with which each framework trains a tiny model on a CPU."""

import json
from pathlib import Path

from trainfeed.runtime.json_files import Record

Config = dict[str, object]  # arguments by name, as a YAML file holds them
_TEMPLATES = {
    "llamafactory": {"text": "qwen", "qwen3vl": "qwen3_vl_nothink", "qwen25vl": "qwen2_vl"},
    "swift": {"text": "qwen", "qwen3vl": "qwen3_vl", "qwen25vl": "qwen2_5_vl"},
}
_ROLES = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
_COLUMNS = {
    "messages": "messages",
    "videos": "videos",
    "images": "images",
    "audios": "audios",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "label",
}
_TRAINING = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "report_to": "none",
}


def write_rows(file: Path, rows: list[Record]) -> Path:
    """Write a dataset that both frameworks read, and list it in the dataset_info.json beside it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    used = {name for row in rows for name in row}
    entry: Record = {"file_name": file.name, "columns": {"prompt": "text"}}
    if "text" not in used:
        columns = {role: name for role, name in _COLUMNS.items() if name in used}
        entry.update(formatting="sharegpt", columns=columns, tags=_ROLES, ranking="chosen" in used)
    listing = file.with_name("dataset_info.json")
    entries = json.loads(listing.read_text()) if listing.exists() else {}
    entries[file.stem] = entry
    listing.write_text(json.dumps(entries))
    return file


def tiny_config(framework: str, kind: str, model: Path, rows: Path, output: Path) -> Config:
    """Return a framework's config for one epoch of SFT on a CPU, with a model from `make_model`."""
    common = {"template": _TEMPLATES[framework][kind], "output_dir": str(output), **_TRAINING}
    if framework == "llamafactory":
        data = {"dataset_dir": str(rows.parent), "dataset": rows.stem, "cutoff_len": 8192}
        stage = {"stage": "sft", "do_train": True, "finetuning_type": "full", "disable_gradient_checkpointing": True}
        return {"model_name_or_path": str(model), **common, **data, **stage}
    model_type = "qwen2" if kind == "text" else common["template"]
    loading = {"model_type": model_type, "torch_dtype": "float32", "use_hf": True, "check_model": False}
    stage = {"tuner_type": "full", "gradient_checkpointing": False, "add_version": False}
    return {"model": str(model), **common, "dataset": str(rows), **loading, **stage}
