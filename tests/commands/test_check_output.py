"""What `trainfeed check` prints for many bad rows, and what `--out` writes."""

import csv
import io
import json
import os
import random
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import video_rows

from trainfeed.commands.check import findings
from trainfeed.commands.check.copies import copy_without
from trainfeed.commands.check.output import Output
from trainfeed.errors import TrainfeedError
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.events import OVER_LENGTH, UNREADABLE, RowEvent
from trainfeed.rows.row_ids import RowCatalog

TEXTS = ["=1+1", "<b>[red]x</b>", 'a "b", c', "two\nlines", "cr\r\n\r\nlf", "视频 …\u2028\x85", "], {", " ", "\\"]


def as_csv(values, end):
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerow(values)
    return text.getvalue().removesuffix("\r\n") + end


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".json"])
def test_a_copy_lacks_only_the_bytes_of_the_removed_rows(tmp_path, suffix):
    source, target = tmp_path / f"a{suffix}", tmp_path / "copy"
    for rng in map(random.Random, range(50)):
        rows = [{"q": rng.choice(TEXTS), "a": rng.choice(TEXTS)} for _ in range(rng.randint(2, 7))]
        removed = set(rng.sample(range(len(rows)), rng.randint(1, len(rows) - 1)))
        bom, end, indent = rng.choice(["", "\ufeff"]), rng.choice(["\n", "\r\n"]), rng.choice([None, 0, 2, "\t"])
        if suffix == ".json":
            both = rows, [row for at, row in enumerate(rows) if at not in removed]
            before, after = (json.dumps(some, indent=indent, ensure_ascii=False).replace("\n", end) for some in both)
        else:
            before = after = as_csv("qa", end) if suffix == ".csv" else ""
            for at, row in enumerate(rows):
                blank = rng.choice(["", "", end, " " + end])
                own = rng.choice(["", end]) if at == len(rows) - 1 else end
                line = as_csv(row.values(), own) if suffix == ".csv" else json.dumps(row, ensure_ascii=False) + own
                before, after = before + blank + line, after + blank + line * (at not in removed)
        source.write_bytes((bom + before).encode())
        copy_without(source, target, len(rows), removed)
        assert target.read_bytes() == (bom + after).encode()


@pytest.mark.contract
@pytest.mark.parametrize("compliant", [True, False])
def test_parquet_keeps_its_schema_metadata_and_compression(tmp_path, compliant):
    table = pa.table({"n": pa.array(range(7), pa.int8()), "videos": [[b"x"]] * 7}, metadata={"huggingface": "{}"})
    source, target = tmp_path / "a.parquet", tmp_path / "copy"
    pq.write_table(table, source, row_group_size=2, compression="zstd", use_compliant_nested_type=compliant)
    copy_without(source, target, 7, {0, 2, 3, 6})
    assert pq.read_table(target)["n"].to_pylist() == [1, 4, 5]
    assert pq.read_schema(target).equals(pq.read_schema(source), check_metadata=True)
    assert pq.read_metadata(target).row_group(0).column(0).compression == "ZSTD"


def catalog_of(*files, rows=2):
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(f'{{"n": {n}}}\n' for n in range(rows)))
    return RowCatalog([DataSource(str(file), rows) for file in files])


def lost(row, video="gone.mp4", fault="absent"):
    return RowEvent(row, "skipped", UNREADABLE, f"Cannot read {video!r}", video, True, fault=fault)


@pytest.mark.parametrize(
    ("text", "why"),
    [("{} {}\n", "line 1 is not one JSON object"), ("{}\n{}\n{}\n", "loaded 2 rows"), (None, "changed")],
)
def test_a_file_whose_rows_cannot_be_matched_gets_no_copy(tmp_path, text, why):
    catalog = catalog_of(file := tmp_path / "a.jsonl")
    file.write_text(text or "{}\n{}\n")
    output = Output(tmp_path / "out", catalog, False)
    if not text:
        file.write_text("{ }\n{}\n")
    assert why in output.write([lost(0)], {})["copies"][0]["refused"]
    assert os.listdir(tmp_path / "out") == ["bad_media.txt"]


def test_no_file_is_replaced_even_through_a_link(tmp_path):
    catalog = catalog_of(file := tmp_path / "data" / "a.jsonl")
    (tmp_path / "link").symlink_to(file.parent)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "bad_media.txt").symlink_to(file)
    for folder in ("data", "link", "out"):
        with pytest.raises(TrainfeedError, match="replaces no file"):
            Output(tmp_path / folder, catalog, False)
    with pytest.raises(TrainfeedError, match="inside the dataset"):
        Output(tmp_path / "link" / "new", RowCatalog([DataSource(str(file.parent), 2)]), False)


def test_files_of_one_name_get_a_copy_each_and_only_bad_rows_go(tmp_path):
    catalog = catalog_of(*(tmp_path / name / "a.jsonl" for name in "xyx"), rows=3)
    x, y, x_again = (catalog.ids_of(number).tolist() for number in range(3))
    events = [lost(x[0], "=a\n<b>.mp4#t=1,2"), lost(x_again[2]), lost(y[0], "slow.mp4", "passing"), lost(y[1])]
    written = Output(out := tmp_path / "out", catalog, False).write([*events, RowEvent(y[2], "cut", OVER_LENGTH)], {})
    assert written["kept_rows"] == 1
    assert {file.name: file.read_text() for file in out.iterdir()} == {
        "a.jsonl": '{"n": 1}\n',
        "a-2.jsonl": '{"n": 0}\n{"n": 2}\n',
        "bad_media.txt": "=a\\n<b>.mp4\ngone.mp4\n",
    }


@pytest.mark.parametrize("videos", [13, 640])
def test_findings_fit_their_room_and_name_each_cause(videos):
    events = [lost(row, f"{row % videos}.mp4#t={row},") for row in range(640)] + [RowEvent(700, "cut", OVER_LENGTH)]
    lines = findings.describe(events, RowCatalog([DataSource("a.csv", 701)]), {"0.mp4": "v.zip"}, 20)
    assert lines[0] == f"640 rows skipped: unreadable video (not found), {videos} files. Rows: 640 in 'a.csv'"
    assert lines[1].endswith("[in the archive 'v.zip'; 49 more rows]" if videos == 13 else "'v.zip']")
    assert len(lines) == (17 if videos == 13 else 20)
    assert lines[-2] == "  cut: row 701 of 'a.csv': over the length limit"


@pytest.mark.slow("swift")
def test_check_finds_no_bad_row_in_the_copies_of_each_format(lab, clip):
    data, out = lab.folder / "data", lab.folder / "clean"
    first = lab.rows_file(video_rows(clip))
    with zipfile.ZipFile(archive := lab.folder / "videos.zip", "w") as packed:
        packed.writestr("broken.mp4", b"not a video")

    def rows(name, bad):
        each = [(clip, "=1+1"), (bad, "a"), (clip, f"<b>two\nlines</b> {name}")]
        return [{"query": f"<video>{name}", "response": answer, "videos": str(video)} for video, answer in each]

    lines = [*rows("l", "=gone.mp4"), rows("l", "")[0], {**rows("l", "")[0], "response": " "}]
    (data / "l.jsonl").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, lines)).encode())
    (data / "j.json").write_text(json.dumps(rows("j", "<i>gone.mp4"), indent=2))
    table = [rows("c", "")[0].keys(), *(row.values() for row in rows("c", "broken.mp4"))]
    (data / "c.csv").write_text("\n".join(as_csv(values, "\r\n") for values in table))
    pq.write_table(pa.Table.from_pylist(rows("p", "=gone.mp4")), data / "p.parquet")
    names = ["l.jsonl", "j.json", "c.csv", "p.parquet"]
    originals = [(data / name).read_bytes() for name in names]

    def check(folder, *flags, ok):
        columns = {"prompt": "query", "query": None, "response": "response", "videos": "videos"}
        listing = {name: {"file_name": str(folder / name), "columns": columns} for name in names}
        (data / "dataset_info.json").write_text(json.dumps(listing))
        lf = {"dataset": ",".join(names[:3]), "eval_dataset": names[3], "video_maxlen": 4}
        swift = {"dataset": [str(folder / name) for name in names[:3]], "val_dataset": str(folder / names[3])}
        plugin, env = {"video_archives": str(archive)}, {"XDG_CACHE_HOME": str(lab.folder / "cache")}
        return lab.trainfeed("check", first, *flags, plugin=plugin, env=env, ok=ok, lf=lf, swift=swift)

    run = check(data, "--out", out, ok=False)
    assert run.code == 1, run.log
    assert "3 rows " in run.log and f"[in the archive {str(archive)!r}]" in run.log
    assert set((out / "bad_media.txt").read_text().splitlines()) == {
        "=gone.mp4",
        "<i>gone.mp4",
        f"{archive}/broken.mp4",
    }
    assert [(data / name).read_bytes() for name in names] == originals

    log = check(out, "--json", ok=True).log
    result = json.loads(next(line for line in log.splitlines() if line.startswith('{"format_version"')))
    assert (result["rows"], result["rows_in_files"]) == ([], 8)
    remarks = [(os.path.basename(line["file"]), line["row"], line["why"][:12]) for line in result["remarks"]]
    in_both = [("p.parquet", row, "video in bot") for row in (1, 2)]
    assert remarks == [("l.jsonl", 3, "duplicate ro"), ("l.jsonl", 4, "empty answer"), *in_both]
