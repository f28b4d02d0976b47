"""Transient errors, and videos that train with a warning, through both frameworks' command lines."""

import json
import shutil

import pytest
from support.clips import H264, encode
from support.data import barcodes_in, video_rows
from support.servers import Server


def short_videos(folder, count):
    folder.mkdir(parents=True)
    first = encode(folder / "0.mp4", indices=range(25), size=(96, 64))
    return [first, *(shutil.copy(first, folder / f"{number}.mp4") for number in range(1, count))]


def storage_goes_away(note):
    """Just before the workers of epochs 2 and 3 start: the folder is renamed, and then it is an empty mount point."""
    import os
    import threading
    import time
    from pathlib import Path

    import transformers

    folder, away, log = Path("mount"), Path("away"), Path(os.environ["SPY_FOLDER"], "log")

    def outages_told():
        return log.read_text(errors="replace").count("is gone or empty")

    def come_back(told):
        while outages_told() == told:
            time.sleep(0.05)
        time.sleep(1)
        away.rename(folder)

    class Outages(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            if round(state.epoch) < 3:
                folder.rename(away)
                if round(state.epoch) == 2:
                    folder.mkdir()
                threading.Thread(target=come_back, args=(outages_told(),), daemon=True).start()

    transformers.trainer.DEFAULT_CALLBACKS.append(Outages)


@pytest.mark.slow("swift")
def test_an_outage_costs_no_row(lab):
    videos = short_videos(lab.folder / "mount" / "videos", 3)
    server = Server()
    server.files["/a.mp4"] = videos[0].read_bytes()
    server.refuse = {0: 429, 1: 429, 2: 503, 3: 429, 5: 503, 7: 429}.get  # the reader alone makes three tries
    lab.probe(storage_goes_away)
    try:
        rows = video_rows(*videos, f"{server.url}/a.mp4")
        fresh_workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": False}
        run = lab.train(rows, {"max_bad_rows": 0}, num_train_epochs=3, **fresh_workers)
    finally:
        server.close()
    assert run.trained() == dict.fromkeys(range(4), 3)
    assert not run.lines("rows")
    assert len({str(barcodes_in(batch)) for batch in run.batches()}) == 1
    waits = [line for line in run.log.splitlines() if "Waiting up to" in line]
    assert sum("is gone or empty" in line for line in waits) == 2
    assert any(f"{server.url}/a.mp4" in line and "503" in line for line in waits)
    assert run.log.count("is back after") == len(waits) <= 6


def files_go_bad_and_are_mended(note):
    """Video 1 is missing during epoch 1, and video 2 is corrupt during epochs 1 and 2."""
    import shutil
    import sys
    from pathlib import Path

    import transformers

    folder, epochs = Path("videos"), []

    class Changes(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            (folder / "1.mp4").unlink()
            (folder / "2.mp4").write_text("<html>Not found</html>")
            epochs.append(1)

        def on_epoch_end(self, *_, **__):
            if len(epochs) < 3:
                shutil.copy(folder / "0.mp4", folder / f"{len(epochs)}.new")
                (folder / f"{len(epochs)}.new").rename(folder / f"{len(epochs)}.mp4")
            epochs.append(len(epochs) + 1)

    def watch(event, arguments):
        if event == "open" and epochs and str(arguments[0]).endswith("/2.mp4"):
            note(epochs[-1])

    sys.addaudithook(watch)
    transformers.trainer.DEFAULT_CALLBACKS.append(Changes)


@pytest.mark.slow("swift")
def test_a_fixed_video_trains_again_and_an_unchanged_bad_one_is_not_opened(lab):
    lab.probe(files_go_bad_and_are_mended)
    rows = video_rows(*short_videos(lab.folder / "videos", 4))
    run = lab.train(rows, {"max_bad_rows": 2}, num_train_epochs=3, dataloader_num_workers=0)
    assert [sorted(run.trained(epoch=epoch).elements()) for epoch in (1, 2, 3)] == [[0, 3], [0, 1, 3], [0, 1, 2, 3]]
    assert run.ledger("epoch", "row", "action") == [(1, 2, "skipped"), (1, 3, "skipped"), (2, 3, "skipped")]
    assert set(run.notes) == {1, 3}  # the epochs in which the corrupt file was opened
    assert "Waiting" not in run.log


@pytest.mark.slow("swift")
def test_check_and_the_ledger_report_hdr_and_lost_frames(lab, clips):
    (plain,) = short_videos(lab.folder / "videos", 1)
    hdr = encode(lab.folder / "phone.mp4", f"{H264} -color_trc arib-std-b67", range(25), size=(96, 64))
    rows = video_rows(plain, hdr, clips / "truncated_faststart.mp4")
    log = lab.trainfeed("check", rows, "--json", ok=False).log
    checked = json.loads(next(line for line in log.splitlines() if line.startswith('{"format_version"')))["rows"]
    run = lab.train(rows)
    assert run.trained() == {0: 1, 1: 1}
    for lines in (checked, run.lines("rows")):
        by_row = {line["row"]: line for line in lines}
        assert {row: line["action"] for row, line in by_row.items()} == {
            2: "flagged",
            3: "skipped" if lab.is_swift else "dropped",
        }
        assert "is HLG and is not tone-mapped" in str(by_row[2])
        assert "max_lost_frames is 0.1" in str(by_row[3])

    lenient = lab.train(rows[2:], {"max_lost_frames": 0.6}, lf={"video_maxlen": 4})
    assert lenient.trained() == {2: 1}
    assert set(lenient.ledger("row", "action")) == {(1, "damaged")}


@pytest.mark.swift
def test_the_vision_tower_trains_on_a_lone_video_without_workers(lab):
    rows = video_rows(*short_videos(lab.folder / "videos", 2))
    run = lab.train(rows, freeze_vit=False, dataloader_num_workers=0, torch_dtype="float32")
    assert run.trained() == {0: 1, 1: 1}


@pytest.mark.swift
@pytest.mark.contract
def test_ms_swift_finds_the_file_that_open_would_and_waits_under_its_root(tmp_path, monkeypatch):
    pytest.importorskip("swift")
    from swift_ext.patches import SwiftSession
    from trainfeed import Settings, VideoError

    root = tmp_path / "root"
    short_videos(root / "videos", 1)
    encode(short_videos(tmp_path / "elsewhere" / "inner", 1)[0].parents[1] / "0.mp4", indices=range(7))
    (root / "videos" / "link").symlink_to(tmp_path / "elsewhere" / "inner")
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(root))
    reader = SwiftSession(Settings(video_timeout=1)).reader
    for name, count in (("videos/0.mp4", 25), ("videos/link/../0.mp4", 7)):
        with reader.open(name) as opened:
            assert len(opened.index) == count

    def fault_of(name):
        with pytest.raises(VideoError) as caught:
            reader.open(name)
        return caught.value.fault

    assert [fault_of(name) for name in ("videos/1.mp4", "videos/abcde")] == ["absent"] * 2
    root.rename(tmp_path / "away")
    assert fault_of("videos/0.mp4") == "passing"
