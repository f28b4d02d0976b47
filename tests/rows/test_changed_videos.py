"""Tokens are kept between runs, while the videos behind them change."""

import json
import os
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.clips import H264, encode
from support.data import as_pairs, barcodes_in, times_in, video_rows
from support.servers import Server

from trainfeed import VideoError
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.settings import Settings

CHANGED = "has changed since its row was tokenized"
FILE_BYTES = 50_000


def write_video(path, seconds):
    """Write a video whose frame count and bytes do not depend on its length. With 8 frames taken, nor do its tokens."""
    data = encode(path, indices=range(64), fps=64 / seconds).read_bytes()
    spare = FILE_BYTES - len(data)
    path.write_bytes(data + spare.to_bytes(4, "big") + b"free" + b"\1" * (spare - 8))
    return path


def assert_true_times(batch, seconds):
    true = np.reshape(barcodes_in(batch), (-1, 2)).mean(axis=1) * seconds / 64
    assert times_in(batch["input_ids"]) == pytest.approx(true, abs=0.051)


@pytest.mark.llamafactory
def test_a_video_that_changed_since_the_tokenized_path_is_named_and_not_trained(lab):
    videos = [write_video(lab.folder / f"{number}.mp4", 16) for number in range(2)]
    rows, arguments = video_rows(*videos), {"video_maxlen": 8, "tokenized_path": str(lab.folder / "tokens")}
    lab.trainfeed("prepare", rows, **arguments)
    write_video(videos[0], 64)
    os.replace(shutil.copy(videos[1], lab.folder / "copy.mp4"), videos[1])  # as on another node

    log = lab.trainfeed("check", rows, "--json", ok=False, **arguments).log
    [named] = json.loads(next(line for line in log.splitlines() if line.startswith('{"format_version"')))["rows"]
    assert named["row"] == 1 and CHANGED in named["why"]
    run = lab.train(rows, dataloader_num_workers=1, **arguments)
    assert run.trained() == {1: 1}
    assert run.ledger("row", "action", "why") == [(1, "skipped", named["why"])]
    assert_true_times(run.by_row()[1], 16)


@pytest.mark.llamafactory
@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_a_video_that_changed_unseen_by_the_cached_map_trains_once_it_is_tokenized_again(lab, stage):
    videos = [write_video(lab.folder / f"{number}.mp4", 16) for number in range(2)]
    rows = lab.rows_file(video_rows(*videos) if stage == "sft" else as_pairs(lab.framework, video_rows(*videos)))
    arguments = {"video_maxlen": 8, "stage": stage, "preprocessing_num_workers": 2}
    lab.trainfeed("prepare", rows, **arguments)
    write_video(videos[0], 64)
    run = lab.train(rows, **arguments)
    assert run.trained() == {1: 1}
    assert [(row, CHANGED in why) for row, why in run.ledger("row", "why")] == [(1, True)]
    run = lab.train(rows, overwrite_cache=True, **arguments)
    assert run.trained() == {0: 1, 1: 1}
    if stage == "sft":
        assert_true_times(run.by_row()[0], 64)


def tokenize_as_0_2_0(lab, rows, name, **arguments):
    """Tokenize as release 0.2.0 did: it stored the same files, without the fingerprints."""
    tokens = lab.folder / name
    lab.trainfeed("prepare", rows, tokenized_path=str(tokens), **arguments)
    with np.load(tokens / "trainfeed_rows.npz") as stored:
        arrays = dict(stored)
    del arrays["video_fingerprints"]
    np.savez(tokens / "trainfeed_rows.npz", **arrays)
    return str(tokens)


@pytest.mark.llamafactory
def test_an_old_tokenized_path_trains_unless_it_holds_the_times_of_a_joined_stream(lab, clip):
    pieces = [encode(lab.folder / f"{s}.ts", f"{H264} -output_ts_offset {s}", range(50)) for s in (0, 3600)]
    (joined := lab.folder / "joined.ts").write_bytes(b"".join(piece.read_bytes() for piece in pieces))
    rows = video_rows(clip, pieces[1])
    run = lab.train(rows, tokenized_path=tokenize_as_0_2_0(lab, rows, "sound"))
    assert run.trained() == {0: 1, 1: 1} and "is from an older trainfeed" in run.log
    rows = video_rows(clip, joined)
    run = lab.train(rows, tokenized_path=tokenize_as_0_2_0(lab, rows, "wrong"), ok=False)
    assert f"is stale: it has wrong times for '{joined}'" in run.log


@pytest.mark.parametrize("sampling", ["exact", "fast"])
def test_a_spawned_worker_notices_what_changes_the_tokens(tmp_path, sampling):
    videos = {name: str(encode(tmp_path / f"{name}.mp4", indices=range(30))) for name in ("size", "keys", "pixels")}
    session = ReadingSession(Settings.load({"video_sampling": sampling}, {})).open()
    with recording.record("count") as record:
        record.fingerprints = set()
        for video in videos.values():
            session.reader.open(video).close()
    session.reader.tokenized.add(record.fingerprints)
    sent = pickle.dumps(session)
    ReadingSession.close_all()

    encode(tmp_path / "size.mp4", indices=range(30), size=(96, 64))
    encode(tmp_path / "keys.mp4", "-c:v libx264 -pix_fmt yuv420p -g 5", range(30))
    encode(tmp_path / "pixels.mp4", indices=range(100, 130))
    reader, refused = pickle.loads(sent).reader, set()
    for name, video in videos.items():
        try:
            reader.open(video).close()
        except VideoError as error:
            assert CHANGED in str(error)
            refused.add(name)
    assert refused == ({"size", "keys"} if sampling == "fast" else {"size"})


@pytest.mark.slow("swift")
def test_a_signed_url_that_was_missing_at_one_start_trains_at_the_next(lab, clip):
    with closing(Server()) as web:
        rows = lab.rows_file(video_rows(f"{web.url}/late.mp4?Signature=hush&Expires=1", clip))
        arguments = {"lf": {"video_maxlen": 8}, "swift": {"lazy_tokenize": False, "load_from_cache_file": True}}
        assert "HTTP 404" in lab.trainfeed("prepare", rows, **arguments).log
        web.files["/late.mp4"] = clip.read_bytes()
        run = lab.train(rows, **arguments)
    assert run.trained() == {0: 1, 1: 1}
    assert "Mapping it again" in run.log and "hush" not in run.log

    import pyarrow as pa

    cached = [pa.ipc.open_stream(path).read_all() for path in Path(os.environ["HF_HOME"]).rglob("cache-*.arrow")]
    records = str(
        [table["trainfeed_record"].to_pylist() for table in cached if "trainfeed_record" in table.schema.names]
    )
    assert "late.mp4?..." in records and "hush" not in records
