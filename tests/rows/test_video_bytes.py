"""Videos that a parquet or Arrow file holds as bytes."""

import base64
import json
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.clips import H264, encode, read_barcode
from support.data import barcodes_in, turns, video_rows
from support.run import json_lines
from support.tables import table_file

import trainfeed
from trainfeed import DataError, VideoError, probe_video, read_video
from trainfeed.reading import recording
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import media_columns
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.media_columns import kinds_in_dataset
from trainfeed.rows.preprocessing.provenance import hash_row
from trainfeed.rows.row_ids import start_of
from trainfeed.settings import Settings
from trainfeed.video.sources import arrow_refs

NOT_A_VIDEO = b"PRIVATE-BYTES" * 50


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Write videos whose barcodes start at 0, 100, 200 and 300."""
    folder, options = tmp_path_factory.mktemp("videos"), f"-vf noise=alls=8:allf=t {H264} -preset ultrafast"
    return [encode(folder / f"{at}.mp4", options, range(100 * at, 100 * at + 40 + at)) for at in range(4)]


def loaded(folder, values, kind=None, shards=1):
    """Return a dataset of these values, as `datasets` loads it from parquet."""
    table = pa.table({"video": pa.array(values, kind), "number": range(len(values))})
    files, size = [str(folder / f"{at}.parquet") for at in range(shards)], -(-len(values) // shards)
    for at, file in enumerate(files):
        pq.write_table(table.slice(at * size, size), file, row_group_size=3)
    return datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=str(folder / "cache"))


def content(text):
    with arrow_refs.resolved(text).open() as file:
        return file.read()


@pytest.mark.contract
@pytest.mark.parametrize("binary", [pa.binary(), pa.large_binary()], ids=str)
@pytest.mark.parametrize("form", ["raw", "struct", "list of raw", "list of structs"])
def test_each_reference_gives_its_own_rows_bytes(tmp_path, form, binary):
    rng = random.Random(form)
    one = pa.struct({"bytes": binary, "path": pa.string()}) if "struct" in form else binary

    def video():
        data = rng.randbytes(rng.randrange(1000, 3000))
        if "struct" not in form:
            return data
        return rng.choice([{"bytes": data, "path": "片 a:b#1.mp4"}, {"bytes": data}, {"path": "on/disk.mp4"}])

    def cell():
        return [video() for _ in range(rng.randrange(3))] if "list" in form else video()

    values = [None if rng.random() < 0.2 else cell() for _ in range(20)]
    whole = loaded(tmp_path, values, pa.list_(one) if "list" in form else one, shards=2)
    for dataset in (whole, whole.select(range(4, 17)), whole.shuffle(seed=1)):
        for row in trainfeed.refer_to_videos(dataset, "video"):
            given, texts = values[row["number"]], row["video"]
            assert (given is None) == (texts is None)
            for each, text in zip(given or [], texts or [], strict=True) if "list" in form else [(given, texts)]:
                data = each.get("bytes") if isinstance(each, dict) else each
                assert content(text) == data and len(text) < 500 if data else text == (each and each["path"])


def test_a_checkpoint_can_tell_apart_the_segments_of_one_video_in_a_table():
    texts = [media_columns.as_text({"bytes": b"video", "path": f"a.mp4{span}"}) for span in ("", "#t=1,2", "#t=2,3")]
    hashes = [hash_row({"video": text}) for text in texts]
    assert len(set(hashes)) == 3
    assert hashes[0] == hash_row({"video": b"video"})


@pytest.mark.contract
def test_a_video_column_is_read_cached_and_cut_like_files(tmp_path, videos):
    paths = ["a.mp4", None, "c.mp4#t=1,1.2", "d.mp4"]
    values = [{"bytes": video.read_bytes(), "path": path} for video, path in zip(videos, paths, strict=True)]
    dataset = loaded(tmp_path, values).cast_column("video", datasets.Video())
    referring = trainfeed.refer_to_videos(dataset, "video")
    assert referring._fingerprint == trainfeed.refer_to_videos(dataset, "video")._fingerprint
    texts = list(referring["video"])
    for sources in (texts, values, list(map(media_columns.as_text, values))):
        assert [read_barcode(read_video(source, [0]).data[0]) for source in sources] == [0, 100, 225, 300]
        assert probe_video(sources[2]).num_frames == 5

    reader = ReadingSession(Settings.load({"video_cache_dir": tmp_path / "frames"}, {})).open().reader
    with recording.record() as record:
        for source in [texts[0], texts[3], texts[0], *[media_columns.as_text(values[3])] * 2]:
            with reader.open(source) as video:
                video.frames(video.sample([0, 30]))
    assert [read.cache_hit for read in record.reads] == [False, False, True, False, True]
    assert record.reads[1].video == "<row 4 of video> d.mp4"


def test_the_manuals_recipe_for_finevideo(tmp_path, videos, monkeypatch):
    def scene(start, end):
        times = {"start_timestamp": f"00:00:{start:06.3f}", "end_timestamp": f"00:00:{end:06.3f}"}
        return {"timestamps": times, "activities": [{"description": "A bar moves."}]}

    about = {"content_metadata": {"scenes": [scene(0, 0.8), scene(0.8, 1.6)]}}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "finevideo" / "data").mkdir(parents=True)
    for at in range(2):
        pq.write_table(pa.table({"mp4": [videos[at].read_bytes()], "json": [about]}), f"finevideo/data/{at}.parquet")
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "packed-data.md").read_text()
    [recipe] = [block for block in manual.split("```") if block.startswith("python\n# FineVideo")]
    exec(recipe.removeprefix("python"), {})

    clips = [read_video(row["videos"][0]) for row in json_lines(tmp_path / "finevideo.jsonl")]
    spans = [(read_barcode(clip.data[0]), read_barcode(clip.data[-1])) for clip in clips]
    assert spans == [(0, 19), (20, 39), (100, 119), (120, 139)]
    assert (tmp_path / "finevideo.jsonl").stat().st_size < 3000


def test_a_mapping_is_a_source(videos):
    expected = read_video(videos[1], num_frames=2).data
    for source in ({"bytes": None, "path": str(videos[1])}, {"bytes": videos[1].read_bytes(), "path": str(videos[0])}):
        np.testing.assert_array_equal(read_video(source, num_frames=2).data, expected)
    for source, name in (({"bytes": NOT_A_VIDEO}, "<650 bytes>"), ({"bytes": NOT_A_VIDEO, "path": "a.mp4"}, "a.mp4")):
        with pytest.raises(VideoError) as caught:
            probe_video(source)
        assert (caught.value.source, caught.value.fault) == (name, "file") and "PRIVATE" not in str(caught.value)
    with pytest.raises(TypeError, match="mapping"):
        probe_video({"video": b""})


def test_a_dataset_in_memory_and_one_whose_files_have_gone(tmp_path, videos):
    data = videos[0].read_bytes()
    in_memory = datasets.Dataset.from_dict({"video": [data]})
    assert content(trainfeed.refer_to_videos(in_memory, "video")[0]["video"]) == data
    with pytest.raises(DataError, match="no column 'mp4' of bytes; it has 'video'"):
        trainfeed.refer_to_videos(in_memory, "mp4")

    dataset = loaded(tmp_path, [[data]])
    referring, file = trainfeed.refer_to_videos(dataset, "video"), Path(dataset.cache_files[0]["filename"])
    [text] = referring[0]["video"]
    assert media_columns.missing_file(referring, "video") is None
    for spoil, cause in ((lambda: shutil.copy(videos[1], file), "has changed"), (file.unlink, "is gone")):
        file.rename(file.with_suffix(f".{cause}"))  # it is still mapped
        file.touch()
        spoil()
        assert media_columns.missing_file(referring, "video") == str(file)
        with pytest.raises(VideoError, match=f"{cause}.*made again"):
            probe_video(text)


def test_bytes_that_nothing_reads_are_noticed_and_never_quoted(tmp_path, videos):
    assert kinds_in_dataset(loaded(tmp_path, [videos[0].read_bytes()] * 4, shards=2), ["number"]) == {"video": "video"}
    files = [str(tmp_path / f"{at}.parquet") for at in range(2)]
    assert str(DataSource(str(tmp_path), 4, files, "parquet").place(2)) == f"row 1 of {files[1]!r}"
    row = {"a": [{"bytes": NOT_A_VIDEO}], "b": media_columns.as_text(NOT_A_VIDEO), "c": "http://host/a?sig=PRIVATE"}
    assert "PRIVATE" not in start_of(row) and "UFJJ" not in start_of(row) and "host/a" in start_of(row)


def parquet_rows(lab, name, values, feature=None):
    """Write a parquet file in which the answer of row N is N."""
    rows = [{"messages": turns("<video>q", number), "videos": value} for number, value in enumerate(values)]
    return table_file(lab, rows, f"{name}.parquet", feature)


def with_a_bad_one(videos):
    return [{"bytes": data, "path": "v.mp4"} for data in (*(video.read_bytes() for video in videos), NOT_A_VIDEO)]


def assert_no_bytes_in(run):
    written = [path.read_text() for path in (run.output / "trainfeed").glob("*.*")]
    for text in (run.log, *written):
        assert not any(mark in text for mark in ("PRIVATE", "ftyp", base64.b64encode(NOT_A_VIDEO).decode()[:16]))


def assert_same_batches(run, plain, rows):
    ours, theirs = run.by_row(), plain.by_row()
    for row in rows:
        for name in ("input_ids", "pixel_values_videos"):
            np.testing.assert_array_equal(ours[row][name], theirs[row][name])


def test_a_video_column_trains_and_no_map_copies_it(lab, videos):
    file, cache = parquet_rows(lab, "column", with_a_bad_one(videos), datasets.Video()), lab.folder / "cache"
    own_cache = {"lf": {"cache_dir": str(cache)}, "env": {"MODELSCOPE_CACHE": str(cache)}}
    run = lab.train(file, {"max_bad_rows": 1}, kind="qwen3vl", **own_cache)
    assert {row: barcodes[0] for row, barcodes in first_barcodes(run).items()} == {0: 0, 1: 100, 2: 200, 3: 300}
    [line] = run.lines("rows")
    assert (line["row"], line["video"]) == (5, "<row 5 of column.parquet> v.mp4")
    assert_no_bytes_in(run)
    tables = [path.read_bytes() for path in cache.rglob("*.arrow")]
    assert len(tables) > 1 and sum(videos[0].read_bytes() in table for table in tables) == 1
    assert sum(map(len, tables)) < 1.5 * sum(video.stat().st_size for video in videos)


def first_barcodes(run):
    return {row: barcodes_in(batch)[0] for row, batch in run.by_row().items()}


@pytest.mark.slow
@pytest.mark.every_stack
def test_a_stream_of_bytes_trains_as_the_files_do(lab, videos):
    file = parquet_rows(lab, "streamed", with_a_bad_one(videos)[::-1], datasets.Video())
    plain = lab.train(video_rows(videos[0], *videos[::-1]), kind="qwen25vl")
    streaming = {"streaming": True, "max_steps": 4, "kind": "qwen25vl", "dataloader_num_workers": 1}
    runs = [lab.train(file, {"max_bad_rows": 1}, **streaming)]
    if not lab.is_swift:  # it streams a file from the cache of `datasets`, and a hub's dataset from the source
        folder, listing = file.parent / "hub", file.with_name("dataset_info.json")
        folder.mkdir()
        shutil.copy(file, folder / "train.parquet")
        listing.write_text(listing.read_text().replace(f'"file_name": "{file.name}"', f'"hf_hub_url": "{folder}"'))
        runs.append(lab.train(file, {"max_bad_rows": 1}, **streaming))
    for run in runs:
        assert_same_batches(run, plain, range(1, 5))
        assert {line["reason"] for line in run.lines("rows")} == {"unreadable video"}
        assert_no_bytes_in(run)


@pytest.mark.slow
def test_check_and_prepare_help_a_later_run(lab, videos):
    file = parquet_rows(lab, "raw", [[record["bytes"]] for record in with_a_bad_one(videos)])
    settings = {"max_bad_rows": 1, "video_cache_dir": str(lab.folder / "frames"), "video_sampling": "fast"}
    cache, tokens = lab.folder / "cache", str(lab.folder / "tokens")
    common = {"kind": "qwen3vl", "plugin": settings, "lf": {"cache_dir": str(cache), "tokenized_path": tokens}}
    checked = lab.trainfeed("check", file, ok=False, **common)
    assert "row 5 of" in checked.log and "1 row would not be trained" in checked.log
    assert "4 videos decoded" in lab.trainfeed("prepare", file, **common).log
    run = lab.train(file, **common)
    assert set(run.trained()) == {0, 1, 2, 3} and all(line["cache_hit"] for line in run.lines("videos"))
    if not lab.is_swift:
        shutil.rmtree(cache)
        assert "Restore that file, or delete the tokenized_path" in lab.train(file, ok=False, **common).log
    refused = lab.train(file, {"video_backend": "stock"}, kind="qwen3vl", ok=False)
    assert "holds videos as bytes, which the stock reader cannot read" in refused.log


@pytest.mark.slow
def test_references_in_json_lines_train_as_the_files_do(lab, videos):
    dataset = trainfeed.refer_to_videos(loaded(lab.folder, [video.read_bytes() for video in videos]), "video")
    texts = json.loads(json.dumps(list(dataset["video"])))
    assert_same_batches(lab.train(video_rows(*texts)), lab.train(video_rows(*videos)), range(4))


def own_preprocessor(note):
    """Install a user's preprocessor, as FineVideo needs because its rows have no turns. It sees the bytes."""
    import sys

    core = next(module for name, module in sys.modules.items() if name.endswith("dataset.preprocessor.core"))

    class Own(core.RowPreprocessor):
        def preprocess(self, row):
            assert isinstance(row["videos"], bytes)
            return row

    core.AutoPreprocessor._get_preprocessor = lambda *_: Own()


@pytest.mark.slow
@pytest.mark.swift
def test_a_users_preprocessor_still_gets_the_bytes(lab, videos):
    lab.probe(own_preprocessor)
    run = lab.train(parquet_rows(lab, "own", [video.read_bytes() for video in videos]), kind="qwen3vl")
    assert {row: barcodes[0] for row, barcodes in first_barcodes(run).items()} == {0: 0, 1: 100, 2: 200, 3: 300}


@pytest.mark.contract
def test_transformers_reads_a_reference_under_attach(tmp_path, videos):
    video_utils = pytest.importorskip("transformers.video_utils")
    [text] = trainfeed.refer_to_videos(loaded(tmp_path, [videos[2].read_bytes()]), "video")["video"]
    ReadingSession(Settings.load({}, {})).open()
    frames, _ = video_utils.load_video(text, num_frames=2, backend="pyav")
    assert [read_barcode(frame) for frame in frames] == [200, 221]
