"""No password, token or signature is in anything that trainfeed writes or prints."""

import base64
import json
import random
from pathlib import Path

import pytest
from support import logs
from support.data import text_rows

from trainfeed import cli
from trainfeed.runtime import console, json_files

URL = "https://me:hush@host/a.mp4?X-Amz-Signature=hush#t=1,2"
SHOWN = "https://host/a.mp4?...#t=1,2"


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (f"Cannot read {URL!r}: 403", f"Cannot read {SHOWN!r}: 403"),
        ("s3://KEY:hu/sh@bucket/a,https://hush@host/b", "s3://bucket/a,https://host/b"),
        ("http://me:hu#s?h@host", "http://host"),
        (Path("http://me:hush@host/videos"), "http:/host/videos"),
        ("retries exceeded with url: /a?sv=1&sig=hush (x)", "retries exceeded with url: /a?sv=1&sig=... (x)"),
        ('{"api_key": "hush", "n": 1}', '{"api_key": "...", "n": 1}'),
        ("hub_token='hush' password=hush", "hub_token='...' password=..."),
        ("Authorization: Bearer hushhushhushhush", "Authorization: Bearer ..."),
    ],
)
def test_secrets_leave_values_and_keys_and_the_console(tmp_path, capsys, given, written):
    json_files.write(tmp_path / "a.json", {"nested": [{str(given): (given,)}]})
    assert json_files.read(tmp_path / "a.json")["nested"] == [{written: [written]}]
    console.say(str(given), written)
    assert capsys.readouterr().err.splitlines()[-2:] == [f"[trainfeed] {written}"] * 2
    assert json.loads(console.plain(json.dumps([str(given)]))) == [written], "as `check --json` prints it"


def test_what_is_read_back_or_is_no_secret_stays_as_it_is(tmp_path):
    texts = [
        json.dumps(["/data/token=1/watch?v=a&t=1.mp4", 5, 6, 7]),
        "https://host:8080/a@b.mp4?...0a1b2c3d#t=1,2",
        "hf://datasets/org/name@main/a.mp4",
        "Why?x=1 Write to me@host: eos_token=</s>, max_tokens=5, the bearer of news",
        base64.b64encode(random.Random(0).randbytes(100_000)).decode(),
    ]
    json_files.write(tmp_path / "a.json", {"texts": texts})
    assert json_files.read(tmp_path / "a.json")["texts"] == texts


def test_a_report_of_logs_that_hold_secrets_has_none(tmp_path, capsys):
    lines = {
        "steps": [logs.step(1), logs.step(2)],
        "videos": [logs.read(URL, step=1, time=logs.START, rank=0, pid=7)],
        "rows": [{"action": "skipped", "reason": "unreadable video", "epoch": 1, "file": URL, "why": URL}],
    }
    for name, entries in lines.items():  # as release 0.2.0 wrote them
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"format_version": 1, **e}) + "\n" for e in entries))
    run = {"format_version": 1, "status": "failed", "error": URL, "options": {"media_dir": URL, "dataset": [URL]}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    (tmp_path / "other").mkdir()
    logs.write(tmp_path / "other", {})
    assert cli.main(["report", str(tmp_path), str(tmp_path / "other"), "--trace"]) == 0
    made = [(tmp_path / name).read_text() for name in ("report.html", "summary.json", "trace.json")]
    for text in (*made, capsys.readouterr().out):
        assert SHOWN in text and "hush" not in text


def test_a_password_in_the_config_is_in_none_of_a_runs_files(lab):
    root = "http://me:hush@127.0.0.1/videos"  # never opened: the rows are text
    run = lab.train(text_rows(2), save_strategy="epoch", run_name=root, lf={"media_dir": root})
    assert run.summary["options"]["run_name" if lab.is_swift else "media_dir"] == "http://127.0.0.1/videos"
    files = [*(run.output / "trainfeed").glob("*.*"), run.output / "checkpoint-2" / "trainfeed_plan.json"]
    assert [file.name for file in files if "hush" in file.read_text()] == []
