"""Configs and data files as people save them."""

import json
import re
from pathlib import Path

import pytest
from support.data import text_rows, turns

from trainfeed import DataError, SettingsError
from trainfeed.rows.data_files import named_if_unreadable

ROW = b'{"text": "a"}'


@pytest.mark.contract
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", ROW + b'\n\n{"text": "b",}\n' + ROW, "line 3, column 1[34] is not JSON"),
        ("a.jsonl", ROW + b",\n" + ROW + b"\n", "line 1, column 14 is not JSON"),
        ("a.json", b"[\n" + ROW + b"\n" + ROW + b"\n]", "line 3, column 1 is not JSON"),
        ("a.jsonl", (ROW + b"\n").decode().encode("utf-16"), "it is not UTF-8 text"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "it is not UTF-8 text"),
        ("a.jsonl", b"", "it is empty"),
    ],
)
def test_a_refused_data_file_is_named_with_its_flaw(tmp_path, name, content, message):
    datasets = pytest.importorskip("datasets")
    (file := tmp_path / name).write_bytes(content)
    builder = "csv" if name.endswith("csv") else "json"
    with pytest.raises(DataError, match=f"{name}': {message}"), named_if_unreadable(str(file)):
        datasets.load_dataset(builder, data_files=str(file), split="train", cache_dir=str(tmp_path / "cache"))


def test_a_data_file_with_its_extension_in_capitals_is_named(lab):
    file = lab.rows_file(text_rows(2))
    loud = file.rename(file.with_suffix(".JSONL"))
    listing = file.with_name("dataset_info.json")
    listing.write_text(listing.read_text().replace(file.name, loud.name))
    assert f"{str(loud)!r}: its extension is '.JSONL'" in lab.trainfeed("check", loud, ok=False).log


def test_a_table_with_semicolons_is_refused_with_the_columns_found(lab):
    table = lab.rows_file([{"text": ""}]).with_suffix(".csv")
    table.write_text("instruction;input;output\nq;;a\nr;;b\n")
    table.with_name("dataset_info.json").write_text(json.dumps({table.stem: {"file_name": table.name}}))
    run = lab.trainfeed("check", table, ok=False)
    assert run.code == 2
    assert re.search(r"rows\.csv'.*'instruction;input;output'", run.log)


@pytest.mark.swift
def test_two_columns_that_could_be_the_query_are_named(lab):
    table = lab.rows_file([{"text": ""}]).with_suffix(".csv")
    table.write_text("Instruction,Input,Output\nq,,a\nr,s,b\n")
    told = f"Nothing reads the column 'Instruction' of {str(table)!r}, which could be the query, as could 'Input'"
    assert told in lab.trainfeed("check", table).log
    assert "Nothing reads" not in lab.trainfeed("check", table, columns='{"Instruction": "query"}').log
    assert "could be the query, as could 'Input'" in lab.train(table, streaming=True, max_steps=1).log
    table.write_text("instruction,input,output\nq,,a\nr,s,b\n")  # Alpaca's, which it joins
    assert "Nothing reads" not in lab.trainfeed("check", table).log


def test_rows_keep_their_numbers_in_a_file_from_windows(lab):
    rows = text_rows(3)
    rows[1]["messages"][1]["role"] = "gpt"
    file = lab.rows_file(rows)
    file.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(json.dumps(row).encode() for row in rows))
    if lab.is_swift:  # it knows "gpt" for an assistant
        file.write_bytes(file.read_bytes().replace(b"gpt", b"robot"))
    log = lab.trainfeed("check", file, ok=False).log
    assert f"dropped: row 2 (line 3) of {str(file)!r}: invalid: " in log
    assert "3 rows in the files" in log
    assert ("robot" if lab.is_swift else "turn 2 has the role 'gpt', where 'assistant' is expected") in log


@pytest.mark.contract
def test_numbers_in_quotes_are_named(tmp_path):
    hparams = pytest.importorskip("llamafactory.hparams")
    config = {"model_name_or_path": "m", "dataset": "d", "output_dir": str(tmp_path), "trainfeed": True}
    with pytest.raises(SettingsError, match=r"\(cutoff_len: '512', learning_rate: '0.001'\)"):
        hparams.get_train_args({**config, "cutoff_len": "512", "learning_rate": "0.001", "run_name": "7"})


def test_a_config_with_its_extension_in_capitals_is_named(lab):
    config = Path(lab.write(lab.config(text_rows(2))))
    run = lab.run(["trainfeed", "check", config.rename(lab.folder / "run.YAML")], ok=False)
    assert "run.YAML' for a config, because its extension is '.YAML'" in run.log


@pytest.mark.contract
@pytest.mark.parametrize("formatting", ["sharegpt", "openai"])
def test_a_row_that_llamafactory_cannot_convert_keeps_its_cause(formatting):
    converter = pytest.importorskip("llamafactory.data.converter")
    from llamafactory.data.parser import DatasetAttr

    from llamafactory_ext.data.converting import REMARKS, Converting

    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    attr = DatasetAttr("file", "a.json", formatting, messages="messages", **tags)
    convert = Converting(converter.get_dataset_converter(formatting, attr, None), "")
    question, answer = turns("q", 0)

    def flaw(*messages):
        return convert({"messages": list(messages)})[REMARKS]["flaw"]

    assert flaw(question, answer) == ""
    assert flaw(question, {**answer, "role": "gpt"}).startswith("turn 2 has the role 'gpt', where 'assistant' is")
    assert flaw({**question, "role": "system"}, answer) == "turn 2 has the role 'assistant', where 'user' is expected"
    assert flaw(question, answer, question) == "it has 3 turns, and the last must have the role 'assistant'"
    assert flaw({"from": "human", "value": "q"}).startswith("its turns have no 'role'")
    with pytest.raises(DataError, match=r"'a\.json' has no column 'messages'; it has 'conversations'"):
        convert({"conversations": [question, answer]})
