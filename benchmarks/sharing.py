"""Compare stock with share_prefix, group_by_video and label_logits, through a framework's own command line.

The model is Qwen3-VL with random weights, trained with LoRA and gradient checkpointing. A video is about 1,000 tokens.
The runs of a case start together on one core, without loader workers, and their CPU time is counted. So they meet the
same noise from other machines. The runs that measure memory take turns. Needs Linux.
"""

import argparse
import csv
import itertools
import json
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
import transformers
import yaml
from rich.console import Console
from rich.table import Table
from samples import FOLDER

from trainfeed.demo.inputs import make_video, repeat_video, tiny_config, write_rows
from trainfeed.demo.models import make_model

IS_SWIFT = not find_spec("llamafactory")
CASES = ("dpo", "groups", "nothing", *(["grpo"] if IS_SWIFT else ["memory"]))
EPOCH_ROWS = 96
TEXT = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "head_dim": 64}
TOWER = {"hidden_size": 192, "intermediate_size": 768, "num_heads": 3, "out_hidden_size": 512}


def save_model(folder, real_vocabulary=False):
    """Widen the demo's model, so that its time goes to its layers."""
    config = transformers.AutoConfig.from_pretrained(make_model("qwen3vl", folder, real_vocabulary))
    config.text_config.update({**TEXT, "num_attention_heads": 8, "num_key_value_heads": 2})
    config.text_config.rope_parameters["mrope_section"] = [12, 10, 10]
    config.vision_config.update(TOWER)
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    if not real_vocabulary:  # so that it generates printable text, and does not stop early
        model.generation_config.suppress_tokens = list(range(94, config.text_config.vocab_size))
    model.save_pretrained(folder)
    return folder


def video(number):
    """Return a clip of 8 s, of which both frameworks take 16 frames."""
    path = FOLDER / "sharing" / f"{number}.mp4"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make_video(path.with_stem(f"partial-{os.getpid()}"), 8, (320, 352), number, "veryfast").rename(path)
    return path


def row(clip, answer_tokens=10, is_pair=False):
    def text(tokens):
        return "".join(random.choices(string.ascii_lowercase, k=tokens))

    question, answer, rejected = f"<video>{text(35)}", text(answer_tokens), text(answer_tokens)
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    if not is_pair:
        return {"messages": turns, "videos": [str(clip)]}
    if IS_SWIFT:
        return {"messages": turns, "videos": [str(clip)], "rejected_response": rejected}
    pair = {"chosen": turns[1], "rejected": {"role": "assistant", "content": rejected}}
    return {"messages": turns[:1], "videos": [str(clip)], **pair}


def question_counts(file):
    """Yield how many questions each video has."""
    if file is None:
        return iter(lambda: random.randint(5, 13), None)
    with open(file, newline="") as lines:
        return iter([int(line["questions"]) for line in csv.DictReader(lines)])


def start(folder, rows, model, settings, stage="sft", **arguments):
    """Start one run. `settings` is None for stock."""
    folder.mkdir()
    framework, rows = "swift" if IS_SWIFT else "llamafactory", write_rows(folder / "rows.jsonl", rows)
    config = {**tiny_config(framework, "qwen3vl", model, rows, folder / "out"), "dataloader_num_workers": 0}
    environment = {f"TRAINFEED_{name.upper()}": str(value) for name, value in (settings or {}).items()}
    if IS_SWIFT:
        from swift_ext.register import PLUGIN

        config.update(
            tuner_type="lora", gradient_checkpointing=True, **({} if stage == "sft" else {"rlhf_type": stage})
        )
        config.update({} if settings is None else {"custom_register_path": str(PLUGIN)})
        command = ["swift.cli.main", "sft" if stage == "sft" else "rlhf"]
    else:
        config.update(finetuning_type="lora", disable_gradient_checkpointing=False, stage=stage, cutoff_len=16384)
        config.update(video_max_pixels=320 * 352, **({} if settings is None else {"trainfeed": True}))
        command = ["llamafactory.cli", "train"]
    (folder / "config.yaml").write_text(yaml.safe_dump({**config, **arguments}))
    shutil.copy(Path(__file__).with_name("sharing_probe.py"), folder / "sitecustomize.py")
    environment.update(
        dict.fromkeys(("HF_DATASETS_CACHE", "MODELSCOPE_CACHE", "TMPDIR", "SHARING_FOLDER"), str(folder)),
        PYTHONPATH=os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        MEMORY_LIMIT=str(psutil.virtual_memory().available * 9 // 10),
        HF_HUB_OFFLINE="1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        VIDEO_MIN_TOKEN_NUM="4",
    )
    with open(folder / "log", "w") as log:
        command = [sys.executable, "-m", *command, folder / "config.yaml"]
        return folder, subprocess.Popen(command, env={**os.environ, **environment}, stdout=log, stderr=log)


def finish(run):
    folder, process = run
    process.wait()
    if not (folder / "result.json").exists():
        sys.exit((folder / "log").read_text()[-3000:])
    found = json.loads((folder / "result.json").read_text())
    print(folder.name, found, file=sys.stderr)
    return found


def side_by_side(folder, name, rows, **arguments):
    sides = {"stock": None, "trainfeed": {}}
    runs = [start(folder / f"{name}-{side}", rows, folder / "model", sides[side], **arguments) for side in sides]
    return list(map(finish, runs))


def timed(label, stock, ours, *parts):
    before, after = (sum(found[part] for part in parts) for found in (stock, ours))
    return label, f"{before:.1f} s", f"{after:.1f} s", f"{before / after:.2f}x"


def dpo(folder, _):
    both = side_by_side(folder, "dpo", [row(video(n), 120, is_pair=True) for n in range(4)], stage="dpo")
    yield timed("DPO, compute", *both, "compute")


def groups(folder, options):
    """Stock does the same work for a row however many a step has, so one run of it serves both cases."""
    rows = (row(video(n)) for n, count in enumerate(question_counts(options.sizes)) for _ in range(count))
    rows, runs = list(itertools.islice(rows, EPOCH_ROWS)), []
    for size, step in ((None, 32), (16, 32), (8, 8)):
        settings, accumulation = size and {"group_by_video": size}, {"gradient_accumulation_steps": step}
        runs.append(start(folder / f"groups-{size}", rows, folder / "model", settings, **accumulation))
    stock, *grouped = map(finish, runs)
    for label, ours in zip(("SFT, groups of 16, 32 rows a step", "SFT, groups of 8, 8 rows"), grouped, strict=True):
        yield timed(f"{label}, compute", stock, ours, "compute")
        yield timed(f"{label}, epoch", stock, ours, "loop")


def nothing(folder, _):
    both = side_by_side(folder, "nothing", [row(video(n)) for n in range(12)], per_device_train_batch_size=2)
    yield timed("Rows that share nothing, compute", *both, "compute")
    yield timed("Rows that share nothing, epoch", *both, "loop")


def grpo(folder, _):
    rounds = {"num_generations": 8, "per_device_train_batch_size": 8, "max_completion_length": 200}
    rows = [{**one, "messages": one["messages"][:1]} for one in map(row, map(video, range(2)))]
    both = side_by_side(folder, "grpo", rows, stage="grpo", reward_funcs="repetition", **rounds)
    yield timed("GRPO, scoring and update", *both, "scoring", "update")
    yield timed("GRPO, whole step", *both, "loop")


def memory(folder, _):
    model, clip = save_model(folder / "vocabulary", True), repeat_video(video(0), folder / "long.mp4", 8)
    for stage in ("sft", "dpo"):
        rows = [row(clip, 120, is_pair=stage == "dpo")]
        sides = {"stock": None, "trainfeed": {}}
        stock, ours = (finish(start(folder / f"{stage}-{side}", rows, model, sides[side], stage)) for side in sides)
        over = "" if stock["fits"] else "over "  # then its peak is where this machine's memory ended
        figures = f"{over}{stock['peak'] / 1e9:.1f} GB", f"{ours['peak'] / 1e9:.1f} GB"
        yield (
            f"{stage.upper()}, {ours['tokens']:,} tokens, memory",
            *figures,
            f"{over}{stock['peak'] / ours['peak']:.1f}x",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sizes", type=Path, help="a CSV file with the column questions; otherwise they are drawn")
    options = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    table = Table("case", "stock", "trainfeed", "gain")
    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name, "model"))
        for case in options.cases:
            random.seed(0)
            for line in globals()[case](Path(name), options):
                table.add_row(*line)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
