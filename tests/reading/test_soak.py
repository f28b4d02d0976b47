"""A long run with bad rows and reads that time out holds no more at its end than near its start."""

import contextlib
import json
import os
import shutil
import statistics
import threading
from pathlib import Path

import pytest
from support.clips import encode
from support.run import json_lines
from support.servers import Server

EPOCHS = 5
# A read that timed out holds a thread and a file until its stall ends.
# A persistent worker takes about 4 MB more once, in any of the first epochs.
ALLOWED_GROWTH = {"memory": 8 << 20, "threads": 1, "files": 2}
FIXED_SCRATCH = 4  # three folders and the table of known folders. Each process that reads adds its heartbeat


@pytest.fixture
def stalls(tmp_path):
    """Names whose reads stall, and end some time after the reader has given up: a URL, and a named pipe."""
    server, pipe = Server(), tmp_path / "pipe.mp4"
    server.stall_s = 1
    os.mkfifo(pipe)

    def end_the_wait():
        while not server.release.wait(1.5):
            with contextlib.suppress(OSError):  # nobody is waiting
                os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))

    threading.Thread(target=end_the_wait, daemon=True).start()
    yield server.url, pipe
    server.close()


def median(figures):
    """A process has no count at its first census."""
    return statistics.median(figure for figure in figures if figure is not None)


def usual(census, epoch):
    """The median of each figure over an epoch."""
    lines = [line for line in census if line["epoch"] == epoch]
    figures = {"scratch": median(line["scratch"] for line in lines)}
    processes = {"main": [line["main"] for line in lines], "worker": [one for line in lines for one in line["workers"]]}
    for who, seen in processes.items():
        if seen:
            figures[who] = {name: median(one[name] for one in seen) for name in ALLOWED_GROWTH}
    return figures


@pytest.mark.llamafactory  # importing ms-swift changes every Trainer in the process
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("rows", "workers", "persistent"),
    [
        (60, 2, False),
        pytest.param(600, 2, False, marks=pytest.mark.slow),
        pytest.param(600, 2, True, marks=pytest.mark.slow),
        pytest.param(600, 0, False, marks=pytest.mark.slow),
    ],
)
def test_memory_threads_files_and_scratch_stay_flat(lab, stalls, monkeypatch, rows, workers, persistent):
    monkeypatch.setattr("support.lab._TIMEOUT_S", 800)
    (url, pipe), clip = stalls, encode(lab.folder / "clip.mp4", indices=range(4), size=(48, 32))
    videos = [shutil.copy(clip, lab.folder / f"{number}.mp4") for number in range(rows)]
    bad = range(0, rows, 20)
    for turn, row in enumerate(bad):
        if turn % 10 < 3:
            videos[row] = (f"{url}/stall", pipe, f"{url}/status/503")[turn % 10]
        elif turn % 2:
            videos[row].unlink()
        else:
            videos[row].write_text("<html>Not found</html>")
    (listed := lab.folder / "videos.json").write_text(json.dumps([str(video) for video in videos]))
    program, output = Path(__file__).with_name("soak_program.py"), lab.folder / "out"
    run = lab.run(["python", program, listed, output, EPOCHS, workers, persistent], output)

    assert len(run.lines("steps")) == rows * EPOCHS
    assert {(epoch + 1, row + 1) for epoch in range(EPOCHS) for row in bad} <= set(run.ledger("epoch", "row"))
    assert sum("was not read within" in str(line) for line in run.lines("rows")) >= EPOCHS
    assert len(run.lines("videos")) > 0.8 * rows * EPOCHS  # a busy machine may make a healthy read time out

    census = json_lines(output / "census.jsonl")
    early, late = usual(census, 2), usual(census, EPOCHS)
    print(f"epoch 2: {early}\nepoch {EPOCHS}: {late}")
    assert late["scratch"] <= FIXED_SCRATCH + max(workers, 1)
    for who in ("main", "worker") if workers else ("main",):
        for name, allowed in ALLOWED_GROWTH.items():
            assert late[who][name] <= early[who][name] + allowed, (who, name)
