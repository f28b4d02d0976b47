"""Tiny runs give the rows, losses and ledger that release 0.1.0 gave.

After a change to a run below, to the tiny models or to a pinned version, record them again. This runs the release's
code from git history, never today's:

    .venvs/llamafactory/bin/python -m pytest tests/release/test_stored_runs.py --record
    .venvs/swift/bin/python -m pytest tests/release/test_stored_runs.py --record
"""

import json
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from support.clips import encode
from support.data import text_rows, turns, video_rows
from support.release import ReleaseLab, only_known

STORED = Path(__file__).parent / "stored_runs"
# Another CPU rounds sums in another order. There, test_releases.py still compares losses exactly.
ELSEWHERE = 1e-4


def videos_with_a_bad_one(lab):
    lossless = "-c:v libx264 -pix_fmt yuv420p -qp 0"  # so that the encoder's version does not show in the pixels
    videos = [encode(lab.folder / f"{n}.mp4", lossless, range(50 * n, 50 * n + 25 * (1 + n % 2))) for n in range(8)]
    videos[2].write_text("<html>Not found</html>")
    return video_rows(*videos)


def video_on_two_ranks(lab):
    """Every step has real rows, beside any filler."""
    return lab.train(videos_with_a_bad_one(lab), True, 2, gradient_accumulation_steps=2, num_train_epochs=2)


def packing(lab):
    # ms-swift's packing insists on flash attention, which needs a GPU.
    (plugin := lab.folder / "pack_on_a_cpu.py").write_text(
        "from swift.arguments import SftArguments\n"
        "SftArguments._check_padding_free = lambda args: setattr(args, 'padding_free', True)\n"
    )
    arguments = {"lf": {"cutoff_len": 250}, "swift": {"max_length": 250, "external_plugins": str(plugin)}}
    return lab.train(videos_with_a_bad_one(lab), packing=True, **arguments)


def resume_in_mid_epoch(lab):
    rows = text_rows(14)
    rows[4] = {"messages": turns("long " * 100, 4)}
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    arguments.update(save_strategy="steps", save_steps=6, lf={"cutoff_len": 200}, swift={"max_length": 200})
    whole = lab.train(rows, **arguments)
    return lab.train(rows, resume_from_checkpoint=str(whole.output / "checkpoint-6"), **arguments)


def arithmetic():
    """What the last bits of a loss depend on."""
    cpu = re.findall(
        r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
    )
    ffmpeg = subprocess.run(["ffmpeg", "-version"], capture_output=True, text=True, check=True).stdout.split()[2]
    libraries = {name: version(name) for name in ("torch", "transformers", "av")}
    return {"cpu": sorted(set(cpu)), "kernels": torch.backends.cpu.get_cpu_capability(), "ffmpeg": ffmpeg, **libraries}


def outcome(lab, run):
    return {
        "arithmetic": arithmetic(),
        "rows": run.rows_by_step(),
        "losses": run.losses,
        "gradient_norms": run.logged("grad_norm"),
        "ledger": json.loads(json.dumps(run.lines("rows")).replace(str(lab.folder), "FOLDER")),
    }


def readable(record):
    """As JSON, with each rank's batches on one line."""
    text = json.dumps(record, indent=2)
    return re.sub(r'(?<=\d": )\[[\d\s,\[\]]*\]', lambda found: json.dumps(json.loads(found[0])), text) + "\n"


@pytest.mark.parametrize("train", [video_on_two_ranks, packing, resume_in_mid_epoch])
def test_a_run_is_as_it_was_in_release_0_1_0(lab, train, request):
    file = STORED / f"{lab.framework}_{train.__name__}.json"
    if request.config.getoption("--record"):
        release = ReleaseLab(lab)
        file.write_text(readable(outcome(release, train(release))))
    then, now = json.loads(file.read_text()), outcome(lab, train(lab))

    assert now["rows"] == then["rows"]
    assert only_known(now["ledger"], then["ledger"]) == then["ledger"]
    tolerance = 0 if now["arithmetic"] == then["arithmetic"] else ELSEWHERE
    for name in ("losses", "gradient_norms"):
        assert now[name] == pytest.approx(then[name], rel=tolerance, abs=0)
