"""What `trainfeed check` prints for many bad rows, and what `--out` writes."""

import csv
import io
import json
import os
import random
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.data import text_rows, turns, video_rows

from trainfeed import cli
from trainfeed.commands.check import findings
from trainfeed.commands.check.copies import copy_without, texts_in
from trainfeed.commands.check.output import Output, around_loading
from trainfeed.demo.inputs import write_rows
from trainfeed.errors import TrainfeedError
from trainfeed.rows.data_files import DataSource
from trainfeed.rows.events import OVER_LENGTH, UNREADABLE, RowEvent
from trainfeed.rows.preprocessing.provenance import Provenance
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
        copy_without(source, target, len(rows), {at: texts_in(rows[at]) for at in removed})
        assert target.read_bytes() == (bom + after).encode()


@pytest.mark.contract
@pytest.mark.parametrize("compliant", [True, False])
def test_parquet_keeps_its_schema_metadata_and_compression(tmp_path, compliant):
    table = pa.table({"n": pa.array(range(7), pa.int8()), "videos": [[b"x"]] * 7}, metadata={"huggingface": "{}"})
    source, target = tmp_path / "a.parquet", tmp_path / "copy"
    pq.write_table(table, source, row_group_size=2, compression="zstd", use_compliant_nested_type=compliant)
    copy_without(source, target, 7, dict.fromkeys([0, 2, 3, 6], frozenset()))
    assert pq.read_table(target)["n"].to_pylist() == [1, 4, 5]
    assert pq.read_schema(target).equals(pq.read_schema(source), check_metadata=True)
    assert pq.read_metadata(target).row_group(0).column(0).compression == "ZSTD"


def loaded(*files, rows=2):
    """Write the files, and return the provenance of a run that has loaded them."""
    provenance, content = Provenance(), [{"n": f"r{n}"} for n in range(rows)]
    for file in files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in content))
        provenance.add_ids(datasets.Dataset.from_list(content), DataSource(str(file), rows))
    return provenance


def lost(row, video="gone.mp4", fault="absent"):
    return RowEvent(row, "skipped", UNREADABLE, f"Cannot read {video!r}", video, True, fault=fault)


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("a.jsonl", "{} {}\n", "line 1 is not one JSON object"),
        ("a.jsonl", '{"n": "r0"}\n{}\n{}\n', "loaded 2 rows"),
        ("a.jsonl", '{"n": "r1"}\n{"n": "r0"}\n', "row 1 is not the one"),
        ("a.json", '[{"n": "r1"}, {"n": "r0"}]', "row 1 is not the one"),
        ("a.csv", "n\nr1\nr0\n", "row 1 is not the one"),
        ("a.parquet", None, "row 1 is not the one"),
    ],
)
def test_a_file_whose_rows_cannot_be_matched_gets_no_copy(tmp_path, name, text, why):
    provenance = loaded(file := tmp_path / name)
    file.write_text(text) if text else pq.write_table(pa.table({"n": ["r1", "r0"]}), file)
    assert why in Output(tmp_path / "out", provenance, False).write([lost(0)], {}, 0)["copies"][0]["refused"]
    assert os.listdir(tmp_path / "out") == ["bad_media.txt"]


def test_no_file_is_replaced_even_through_a_link(tmp_path):
    provenance = loaded(file := tmp_path / "data" / "a.jsonl")
    (tmp_path / "link").symlink_to(file.parent)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "bad_media.txt").symlink_to(file)
    for folder in ("data", "link", "out"):
        with pytest.raises(TrainfeedError, match="replaces no file"):
            Output(tmp_path / folder, provenance, False)
    with pytest.raises(TrainfeedError, match="inside the dataset"):
        Output(tmp_path / "link" / "new", Provenance(RowCatalog([DataSource(str(file.parent), 2)])), False)


@pytest.mark.parametrize(
    ("name", "why"), [("used", "replaces no file"), ("file", "Not a directory"), ("file/new", "Not a directory")]
)
def test_an_unusable_folder_is_refused_before_the_data_loads(tmp_path, monkeypatch, capsys, name, why):
    pytest.importorskip("llamafactory")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.yaml").write_text("model_name_or_path: no-such-model")
    (tmp_path / "file").touch()
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "bad_media.txt").touch()
    assert cli.main(["check", "x.yaml", "--out", name]) == 2
    assert why in capsys.readouterr().err


def test_no_folder_is_made_if_the_data_does_not_load(tmp_path):
    with pytest.raises(TrainfeedError, match="no data"), around_loading(tmp_path / "new" / "out"):
        raise TrainfeedError("no data")
    assert os.listdir(tmp_path) == []


def test_files_of_one_name_get_a_copy_each_and_only_bad_rows_go(tmp_path):
    provenance = loaded(*(tmp_path / name / "a.jsonl" for name in "xyx"), rows=3)
    x, y, x_again = (provenance.catalog.ids_of(number).tolist() for number in range(3))
    events = [lost(x[0], "=a\n<b>.mp4#t=1,2"), lost(x_again[2], "<i> b.mp4"), lost(y[1], "<row 2 of a.jsonl> own.mp4")]
    events += [lost(y[0], "slow.mp4", "passing"), RowEvent(y[2], "cut", OVER_LENGTH)]
    events.append(RowEvent(x[1], "dropped", "unreadable while the dataset was mapped", bad=True))
    written = Output(out := tmp_path / "out", provenance, False).write(events, {}, 0)
    assert written["kept_rows"] == 2
    assert {file.name: file.read_text() for file in out.iterdir()} == {
        "a.jsonl": '{"n": "r1"}\n',
        "a-2.jsonl": '{"n": "r0"}\n{"n": "r2"}\n',
        "bad_media.txt": "=a\\n<b>.mp4\n<i> b.mp4\n",
    }


@pytest.mark.parametrize(("videos", "columns", "lines_in_all"), [(13, 200, 17), (640, 200, 20), (640, 70, 11)])
def test_findings_fit_their_room_and_name_each_cause(monkeypatch, videos, columns, lines_in_all):
    monkeypatch.setenv("COLUMNS", str(columns))
    events = [lost(row, f"{row % videos}.mp4#t={row:.3f},") for row in range(640)]
    events.append(RowEvent(700, "cut", OVER_LENGTH))
    lines = findings.describe(events, RowCatalog([DataSource("a.csv", 701)]), {"0.mp4": "v.zip"}, 20)
    assert lines[0] == f"640 rows skipped: unreadable video (not found), {videos} files. Rows: 640 in 'a.csv'"
    assert lines[1].endswith("[in the archive 'v.zip'; 49 more rows]" if videos == 13 else "'v.zip']")
    assert len(lines) == lines_in_all
    assert sum(-(-len(line) // columns) for line in lines) <= 20
    assert lines[-2] == "  cut: row 701 of 'a.csv': over the length limit"


def result_of(run):
    return json.loads(next(line for line in run.log.splitlines() if line.startswith('{"format_version"')))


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

    result = result_of(check(out, "--json", ok=True))
    assert (result["rows"], result["rows_in_files"]) == ([], 8)
    remarks = [(os.path.basename(line["file"]), line["row"], line["why"][:12]) for line in result["remarks"]]
    in_both = [("p.parquet", row, "video in bot") for row in (1, 2)]
    assert remarks == [("l.jsonl", 3, "duplicate ro"), ("l.jsonl", 4, "empty answer"), *in_both]


@pytest.mark.slow
def test_a_cached_older_file_loses_no_good_row_and_a_sample_limit_is_named(lab, clip):
    rows = video_rows(clip, "gone.mp4", clip, clip)
    file = lab.rows_file(rows)
    limit = {"lf": {"max_samples": 3, "video_maxlen": 4}, "swift": {"dataset": f"{file}#3", "dataset_shuffle": False}}
    assert "Kept 1 row unchecked" in lab.trainfeed("check", file, "--out", "first", ok=False, **limit).log

    before = file.stat()
    lab.rows_file(rows[::-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # so `datasets` takes it for the same file
    run = lab.trainfeed("check", file, "--out", "second", ok=False, **limit)
    assert run.code == 2 and "its row 2 is not the one that the framework loaded" in run.log
    assert os.listdir(lab.folder / "second") == ["bad_media.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "kto"])
def test_an_empty_answer_is_found_in_preference_data(lab, kind):
    def row(number, chosen, rejected):
        question, answer = turns("q", number)[0], {"role": "assistant", "content": chosen}
        if kind == "kto":
            return {"messages": [question, {**answer, "content": rejected and chosen}], "label": number % 2 == 0}
        if lab.is_swift:
            return {"messages": [question, answer], "rejected_response": rejected}
        return {"messages": [question], "chosen": answer, "rejected": {**answer, "content": rejected}}

    rows = [row(0, "a", "b"), row(1, " ", "c"), row(2, "d", " " * (kind == "dpo")), row(3, "e", "f")]
    file = lab.rows_file(rows)
    (listing := file.with_name("dataset_info.json")).write_text(listing.read_text().replace('"rows":', '"[/b]":'))
    lf = {"stage": kind, "dataset": "[/b]", "eval_dataset": "[/b]", "eval_on_each_dataset": True}  # a name with markup
    swift = {"rlhf_type": kind, "per_device_train_batch_size": 2}
    result = result_of(lab.trainfeed("check", file, "--json", lf=lf, swift=swift))
    assert {line["row"] for line in result["remarks"] if line["why"] == "empty answer"} == {2, 3}


@pytest.mark.slow
@pytest.mark.parametrize(("empty", "packing"), [("both", False), ("both", True), ("validation", False)])
def test_the_bad_media_are_listed_when_a_split_loses_every_row(lab, clip, empty, packing):
    missing = [f"gone{number}.mp4" for number in range(14)]
    file = lab.rows_file(video_rows(*missing[:12], *[clip] * (empty == "validation")))
    other = write_rows(file.with_name("other.jsonl"), video_rows(*missing[12:]))
    lf = {"eval_dataset": other.stem, "video_maxlen": 4}
    swift = {"val_dataset": str(other), "lazy_tokenize": False, "attn_impl": "flash_attn"}
    run = lab.trainfeed("check", file, "--out", "out", ok=False, packing=packing, lf=lf, swift=swift)
    assert run.code == 2 and f"None of the dataset's {12 if empty == 'both' else 2} rows can be used" in run.log
    assert "which lists 14 files" in run.log
    assert os.listdir(lab.folder / "out") == ["bad_media.txt"]
    assert sorted((lab.folder / "out" / "bad_media.txt").read_text().splitlines()) == sorted(missing)


@pytest.mark.slow
@pytest.mark.swift
def test_a_folder_from_modelscope_is_left_as_it_is(lab):
    file = lab.rows_file(text_rows(3))
    infos = {"default": {"features": {"other": {"_type": "Value"}}, "splits": {"train": {"name": "train"}}}}
    file.with_name("dataset_infos.json").write_text(json.dumps(infos))  # `datasets` fails if it reads this
    before = sorted(os.listdir(file.parent))
    assert "3 rows in the files" in lab.trainfeed("check", file, dataset=str(file.parent)).log
    assert sorted(os.listdir(file.parent)) == before
