"""Tests the files and what the report finds in them, on made-up row losses."""

import json
import time

import numpy as np
import pandas
import pyarrow.parquet as pq
import pytest
from support import logs

from trainfeed import cli
from trainfeed.errors import TrainfeedError
from trainfeed.report import page
from trainfeed.row_losses import analysis, store
from trainfeed.row_losses.columns import RowLosses
from trainfeed.row_losses.store import RowLoss, RowLossWriter
from trainfeed.rows.row_ids import ROW_BITS, RowCatalog

# How a healthy run's losses vary around its curve.
NOISES = {
    "long answers": lambda rng, size: rng.gamma(20, 1 / 20, size),
    "short answers": lambda rng, size: rng.exponential(1, size),
    "multiple choice": lambda rng, size: np.where(rng.random(size) < 0.1, rng.gamma(4, 2, size), rng.random(size) / 5),
}


def healthy(rng, noise, steps, batch):
    curve = np.repeat(0.6 + 3 * np.exp(-np.arange(steps) / 15), batch)
    return curve * NOISES[noise](rng, steps * batch), rng.lognormal(0, 0.3, steps + 1)


def stored(folder, losses, batch, norms=None, tokens=None, rows=None):
    """Row n trains in step n // batch + 1, unless `rows` gives each entry's row."""
    rows = range(len(losses)) if rows is None else rows
    tokens = [5] * len(losses) if tokens is None else tokens
    entries = [RowLoss(int(rows[n]), int(tokens[n]), loss, step=n // batch + 1) for n, loss in enumerate(losses)]
    logs.write_row_losses(folder, {"a.jsonl": int(max(rows)) + 1}, entries, None if norms is None else list(norms))
    return analysis.analyse(RowLosses.load(folder))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("steps", "batch"), [(3, 2), (40, 8), (1500, 8), (300, 64)])
def test_a_healthy_run_has_no_spike(tmp_path, noise, steps, batch):
    for seed in range(3):
        losses, norms = healthy(np.random.default_rng(seed), noise, steps, batch)
        assert stored(tmp_path / str(seed), losses, batch, norms)["spikes"] == []


@pytest.mark.parametrize("seed", range(5))
def test_planted_rows_are_first_in_their_spikes_and_the_steps_after_are_no_new_spike(tmp_path, seed):
    losses, norms = healthy(rng := np.random.default_rng(seed), "long answers", 600, 8)
    planted = (8 * np.arange(100, 600, 100) + rng.integers(200, size=5)).tolist()
    for size, row in enumerate(planted, 3):
        losses[row] = 5 * size
        losses[row // 8 * 8 + 8 :][:16] += 1  # the model is damaged for two steps
    found = stored(tmp_path, losses, 8, norms)["spikes"]
    assert {(spike["step"], spike["rows"][0]["row"]) for spike in found} == {(n // 8 + 1, n + 1) for n in planted}
    assert all(0.8 < spike["rows"][0]["share"] < 1.2 and len(spike["rows"]) == 1 for spike in found)
    assert found[0]["loss"] > found[-1]["loss"]


def test_a_row_that_spikes_in_every_epoch_is_not_taken_for_noise(tmp_path):
    losses, _ = healthy(np.random.default_rng(0), "long answers", 300, 4)
    rows = np.arange(1200) % 80
    losses[rows == 50] = 30
    found = stored(tmp_path, losses, 4, rows=rows)
    assert len(found["spikes"]) >= 14 and {spike["rows"][0]["row"] for spike in found["spikes"]} == {51}
    assert (found["worst_rows"][0]["row"], found["worst_rows"][0]["times"]) == (51, 15)


def test_a_gradient_norm_and_a_loss_that_is_not_finite_are_spikes(tmp_path):
    losses, norms = healthy(np.random.default_rng(0), "long answers", 200, 4)
    norms[[60, 90]], losses[4 * 149 + 2] = (80, np.inf), np.nan
    found = stored(tmp_path, losses, 4, norms)
    assert [(spike["step"], spike["kinds"]) for spike in found["spikes"]] == [(150, ["loss"]), (60, ["grad_norm"])]
    assert found["spikes"][0]["rows"][0]["row"] == found["worst_rows"][0]["row"] == 4 * 149 + 3
    result = json.loads(json.dumps(logs.write(tmp_path, {}), allow_nan=False))
    assert "not finite" in page.render(result)


@pytest.mark.parametrize("seed", range(3))
def test_short_answers_and_early_steps_do_not_fill_the_list(tmp_path, seed):
    rng, size = np.random.default_rng(seed), 4000
    rows = np.concatenate([rng.permutation(size) for _ in range(2)])
    tokens = np.where(rng.random(size) < 0.5, 2, rng.integers(40, 200, size))[rows]
    is_wrong = np.isin(rows, wrong := rng.choice(rows[tokens > 2], 40))
    losses = np.repeat(1 + 3 * np.exp(-np.arange(500) / 15), 16) * rng.gamma(tokens, 1 / tokens) + 1.2 * is_wrong
    assert np.isin(rows[np.argsort(-losses)[:80]], wrong).mean() < 0.2  # which the highest losses would give
    found = {row["row"] - 1 for row in stored(tmp_path, losses, 16, tokens=tokens, rows=rows)["worst_rows"][:80]}
    assert np.isin(wrong, list(found)).mean() >= 0.9


def entries(steps, batch=3):
    return [RowLoss(step * batch + n, 5, step + n / 8, step=step) for step in steps for n in range(batch)]


@pytest.mark.parametrize("seed", range(4))
def test_any_resumes_keep_each_step_once_with_its_norm(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(store, "ROWS_IN_A_FILE", 10)
    rng, folder, norms = np.random.default_rng(seed), tmp_path / "first", {step: step / 4 for step in range(99)}
    writer, last = logs.write_row_losses(folder, {"a.jsonl": 999}, entries(range(1, 13)), norms), 12
    for start in range(4):
        earlier, kept = folder, int(rng.integers(1, last + 1))
        folder, last = tmp_path / str(start) if rng.random() < 0.5 else folder, kept + int(rng.integers(1, 12))
        writer = RowLossWriter(folder, writer._catalog)
        writer.restart(kept, earlier, ())
        for step in range(kept + 1, last + 1):  # on a GPU, a step's norm comes with the next step's rows
            writer.append(entries([step]), {step - 1: norms[step - 1]} if step > kept + 1 else {})
            if rng.random() < 0.3:
                writer.flush()
        writer.append([], {last: norms[last]})
        writer.flush()
        table = pandas.read_parquet(folder / store.FOLDER)
        assert table.loss.tolist() == [row.loss for row in entries(range(1, last + 1))]
        assert table.grad_norm.tolist() == (table.step / 4).tolist()
    RowLossWriter(folder, RowCatalog()).restart(0, None, ())
    assert store.files_in(folder) == []


def test_rows_are_written_while_the_loop_is_stuck(tmp_path, monkeypatch):
    assert store.FLUSH_S <= 30
    monkeypatch.setattr(store, "FLUSH_S", 0.01)
    logs.write_row_losses(tmp_path, {"a.jsonl": 99}, []).append(entries([1]), {})
    deadline = time.monotonic() + 60
    while not store.files_in(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert pandas.read_parquet(tmp_path / store.FOLDER).row.tolist() == [4, 5, 6]


def test_names_stay_text_and_lose_their_secrets(tmp_path):
    names = ["=1+1 <script>alert(1)</script>.jsonl", "https://me:PASSWORD@host/\udcff.jsonl?Signature=SECRET"]
    losses, _ = healthy(np.random.default_rng(0), "long answers", 100, 2)
    losses[[120, 161]] = 40
    rows = [RowLoss((n % 2 << ROW_BITS) + n, 5, loss, step=n // 2 + 1) for n, loss in enumerate(losses)]
    logs.write_row_losses(tmp_path, dict.fromkeys(names, 200), rows)
    html, table = page.render(logs.write(tmp_path, {})), pandas.read_parquet(tmp_path / store.FOLDER)
    assert "<script" not in html and "=1+1 &lt;script&gt;" in html
    assert "script>.jsonl" not in html and html.count("script&gt;.jsonl") >= 3  # the part after the last slash
    assert table.file[0] == names[0]
    everything = html + table.to_csv() + str(pq.read_schema(store.files_in(tmp_path)[0]).metadata)
    assert "PASSWORD" not in everything and "SECRET" not in everything


def test_a_damaged_file_is_named_and_a_later_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ROWS_IN_A_FILE", 6)
    logs.write_row_losses(tmp_path, {"a.jsonl": 99}, entries(range(1, 5)))
    first, second = store.files_in(tmp_path)
    first.write_bytes(first.read_bytes()[:-9])
    result = logs.write(tmp_path, {})
    assert result["datasets"][0]["rows"] == 6 and first.name in page.render(result)
    table = pq.read_table(second)
    pq.write_table(table.replace_schema_metadata({"trainfeed": '{"format_version": 2}'}), second)
    with pytest.raises(TrainfeedError, match="from a newer trainfeed"):
        logs.write(tmp_path, {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", "9", "--run", "{run}"], "no row losses for step 9. Its steps are 1 to 4"),
        (["--worst", "101", "--run", "{run}"], "at most 100 rows"),
        (["--worst", "1", "--run", "{old}"], "has no row losses"),
        (["--worst", "1", "--run", "{run}/none"], "holds no trainfeed run"),
        (["--worst", "1"], "needs --run"),
        (["--run", "{run}"], "goes with --step"),
    ],
)
def test_show_refuses_a_wrong_request_before_it_loads_the_config(tmp_path, capsys, flags, message):
    logs.write_row_losses(tmp_path / "run", {"a.jsonl": 99}, entries(range(1, 5)))
    for name in ("run", "old"):
        logs.write(tmp_path / name, {})
    given = [flag.format(run=tmp_path / "run", old=tmp_path / "old") for flag in flags]
    assert cli.main(["show", "no such config.yaml", *given]) == cli.FAILED
    assert message in capsys.readouterr().err
