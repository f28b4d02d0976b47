"""The tutorial's commands, as they are printed, with a tiny model in the real one's place."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import yaml
from support import engines
from support.run import json_lines

from swift_ext.register import PLUGIN

ROOT = Path(__file__).parents[2]
NOT_RUN = ("pip ", "cd ", "hf download ")  # the test is installed, makes its own folder, and has no network
ON_A_CPU = {"use_cpu": True, "bf16": False}


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def commands_in(page):
    lines = "".join(blocks_in(page, "bash")).replace("\\\n", "").splitlines()
    return [command for line in lines if (command := line.partition("#")[0].strip())]


def test_both_languages_print_the_same_commands_and_output():
    assert commands_in("zh/tutorial.md") == commands_in("tutorial.md")
    for language in ("yaml", "json", "text"):
        assert blocks_in("zh/tutorial.md", language) == blocks_in("tutorial.md", language)


def test_both_languages_list_the_same_error_messages():
    english, chinese = (
        [re.findall(r"`(.*?)`", line.split("|")[1]) for line in page.read_text().splitlines() if line.startswith("| `")]
        for page in (ROOT / "docs" / "troubleshooting.md", ROOT / "docs" / "zh" / "troubleshooting.md")
    )
    assert chinese == english


def test_the_printed_parts_of_the_configs_are_in_the_files():
    for block, framework in zip(blocks_in("tutorial.md", "yaml"), ("llamafactory", "swift"), strict=True):
        config = yaml.safe_load((ROOT / "examples" / "tutorial" / f"{framework}.yaml").read_text())
        assert yaml.safe_load(block).items() <= config.items()


def test_the_tutorial_and_the_guides_stay_short():
    pages = [ROOT / "docs" / "tutorial.md", *(ROOT / "docs" / "guides").glob("*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 8000


def use_the_tiny_model(lab):
    path = lab.folder / f"{lab.framework}.yaml"
    model = str(lab.model("qwen3vl", lab.is_swift))
    tiny = {"model_name_or_path": model}
    if lab.is_swift:
        tiny = {"model": model, "model_type": "qwen3_vl", "template": "qwen3_vl"}
        tiny.update(check_model=False, torch_dtype="float32")
    path.write_text(yaml.safe_dump({**yaml.safe_load(path.read_text()), **tiny, **ON_A_CPU}))
    if not lab.is_swift:
        engines.use_side_packages(lab, "jieba", "rouge-chinese")
        path = lab.folder / "predict_llamafactory.yaml"
        path.write_text(yaml.safe_dump({**yaml.safe_load(path.read_text()), **tiny, **ON_A_CPU}))


def test_the_commands_lead_from_a_download_to_a_trained_and_evaluated_model(lab):
    for pattern in ("*.py", "*.yaml"):
        for file in (ROOT / "examples" / "tutorial").glob(pattern):
            shutil.copy(file, lab.folder)
    use_the_tiny_model(lab)
    other_config = "llamafactory.yaml" if lab.is_swift else "swift.yaml"

    logs = []
    for command in commands_in("tutorial.md"):
        if command.startswith(NOT_RUN) or other_config in command:
            continue
        words = shlex.split(command.replace("$(trainfeed swift-plugin)", str(PLUGIN)))
        if words[0] == "grep":
            logs.append(subprocess.check_output(words, cwd=lab.folder, text=True))
            continue
        run = lab.run(words, ok=None)
        assert run.code == (1 if words[1] == "check" else 0), run.log  # the sample has a missing video
        logs.append(run.log)

    for line in "".join(blocks_in("tutorial.md", "text")).splitlines():
        assert any(line.removesuffix("...") in log for log in logs) or is_for_the_other(lab, line), line
    output = lab.folder / "output"
    assert (lab.folder / "rows.html").exists()
    assert (output / "trainfeed" / "report.html").exists()
    assert (output / "checkpoint-4" / "adapter_model.safetensors").exists()
    assert [epoch["trained"] for epoch in json_lines(output / "trainfeed" / "epochs.jsonl")] == [5, 5]
    losses = [line["eval_loss"] for line in json_lines(output / "trainfeed" / "losses.jsonl") if "eval_loss" in line]
    assert len(losses) >= 3 and losses[-1] < losses[0]
    [answer] = json_lines(lab.folder / "predictions" / "generated_predictions.jsonl")
    assert "A blue square moves left." in answer["labels" if lab.is_swift else "label"] and "error" not in answer


def is_for_the_other(lab, line):
    """LLaMA-Factory finds the missing video as it tokenizes, and ms-swift as it trains."""
    return ("0 skipped, 1 dropped" if lab.is_swift else "1 skipped, 0 dropped") in line
