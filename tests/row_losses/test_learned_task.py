"""A tiny model learns to copy a letter. The report and `show` must then find the rows that were planted in its data."""

import re

import numpy as np
import pytest

ROWS, LETTERS = 1000, "abcdefgh"
LEARNS = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1, "num_train_epochs": 3}
LEARNS.update(learning_rate=1e-2, logging_steps=10, dataloader_num_workers=0)


def copying_rows(rng):
    """Most answers are one letter. The others repeat it, and must not hide among them or fill the list."""
    rows = []
    for _ in range(ROWS):
        letter, times = str(rng.choice(list(LETTERS))), int(rng.choice([1, 6], p=[0.7, 0.3]))
        question = f"{rng.integers(100)}{'?' if times == 1 else '!'}{letter}"
        rows.append(
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": letter * times}]}
        )
    return rows


def answer(row):
    return row["messages"][1]


@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.slow("swift")), *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))],
)
def test_swapped_answers_are_among_the_worst_rows(lab, seed):
    rows, swapped = copying_rows(rng := np.random.default_rng(10 + seed)), set()
    while len(swapped) < ROWS // 100:
        first, second = rng.choice(ROWS, 2, replace=False).tolist()
        one, other = answer(rows[first]), answer(rows[second])
        if one["content"][0] != other["content"][0] and swapped.isdisjoint([first + 1, second + 1]):
            one["content"], other["content"] = other["content"], one["content"]
            swapped |= {first + 1, second + 1}
    run = lab.train(rows, seed=seed, **LEARNS)
    assert run.losses[-1] < 0.02 * run.losses[0]
    worst = run.summary["worst_rows"][: ROWS // 50]
    assert len(swapped & {row["row"] for row in worst}) >= 0.9 * len(swapped)

    shown = lab.trainfeed("show", rows, "--run", run.output, "--worst", 3, "--out", lab.folder / "worst.html")
    assert list(map(int, re.findall(r"^row (\d+) of", shown.log, re.M))) == [row["row"] for row in worst[:3]]
    page = (lab.folder / "worst.html").read_text()
    assert f"loss {worst[0]['loss']:.4g} at step" in page and "may not be the row" not in page
    assert rows[worst[0]["row"] - 1]["messages"][0]["content"] in page


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_run_has_no_spike(lab, seed):
    run = lab.train(copying_rows(np.random.default_rng(20 + seed)), seed=seed, **LEARNS)
    assert run.losses[-1] < 0.02 * run.losses[0]
    assert run.summary["spikes"] == []
    assert "have no spike" in (run.output / "trainfeed" / "report.html").read_text()


@pytest.mark.slow("llamafactory")
def test_a_planted_row_is_first_in_its_spike_and_no_other_step_has_one(lab):
    rows = copying_rows(np.random.default_rng(3))
    answer(rows[700])["content"] = "<b>Zq#9 xW&k</b> Pv7 ~Jm4_Ty"
    run = lab.train(rows, **LEARNS)
    table, spikes = run.row_losses(), run.summary["spikes"]
    assert table.step[table.row == 701].max() in [spike["step"] for spike in spikes]
    assert {spike["rows"][0]["row"] for spike in spikes} == {701}
    assert "adds most to its loss is row 701 of" in run.log

    step = spikes[0]["step"]
    shown = lab.trainfeed("show", rows, "--run", run.output, "--step", step, "--out", lab.folder / "step.html")
    listed = list(map(int, re.findall(r"^row (\d+) of", shown.log, re.M)))
    assert listed == table[table.step == step].sort_values("loss", ascending=False, kind="stable").row.tolist()
    assert "&lt;b&gt;Zq#9" in (page := (lab.folder / "step.html").read_text()) and "<b>Zq" not in page
