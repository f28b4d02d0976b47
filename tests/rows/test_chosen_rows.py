"""The ledger accounts for the rows that a sample limit or a stored dataset leaves out."""

import json
from collections import Counter

import pytest
from support.data import text_rows, turns


def test_a_sample_limit_names_the_rows_that_it_leaves_out(lab):
    file = lab.rows_file(text_rows(20))
    run = lab.train(file, lf={"max_samples": 6}, swift={"dataset": f"{file}#6"})
    trained = run.trained()
    assert list(trained.values()) == [1] * 6
    assert lab.is_swift or trained.keys() == set(range(6))

    left_out = [number for first, count in run.ledger("row", "rows") for number in range(first - 1, first - 1 + count)]
    assert left_out == [number for number in range(20) if number not in trained]
    for name, action, reason in run.ledger("file", "action", "reason"):
        assert (name, action) == (str(file), "dropped")
        assert "sample limit" in reason
    assert "20 rows in the files" in run.log


@pytest.mark.slow
@pytest.mark.llamafactory
@pytest.mark.parametrize(
    ("split", "part", "row"),
    [("train[2:]", "train[2:]", 2), ("train[3:]+train[:3]", "train[3:]+train[:3]", 1), ("train[:5]", "", 4)],
)
def test_a_slice_of_a_file_never_names_a_wrong_row_of_it(lab, split, part, row):
    rows = text_rows(6)
    rows[3] = {"messages": rows[3]["messages"][:1]}
    file = lab.rows_file(rows)
    config = lab.config(file, trainfeed=True)
    listing = file.with_name("dataset_info.json")
    entry = json.loads(listing.read_text())[config["dataset"]]
    listing.write_text(json.dumps({config["dataset"]: {**entry, "split": split}}))

    run = lab.run(["llamafactory-cli", "train", lab.write(config)], config["output_dir"])
    assert run.ledger("file", "row", "action") == [(str(file / part), row, "dropped")]
    assert [dataset["file"] for dataset in run.summary["datasets"]] == [str(file)]


@pytest.mark.swift
def test_a_cached_dataset_trains_each_row_once_and_names_the_long_one(lab):
    rows, cache = text_rows(6), lab.folder / "cache"
    rows[3] = {"messages": turns("long " * 100, 3)}
    config = lab.config(rows)
    shared = ("model", "model_type", "template", "system", "dataset", "use_hf")
    export = {name: config[name] for name in shared} | {"to_cached_dataset": True, "dataset_shuffle": False}
    lab.run(["swift", "export", lab.write({**export, "output_dir": str(cache)})])

    run = lab.train(rows, True, 2, dataset=None, cached_dataset=str(cache / "train"), max_length=200)
    assert run.trained() == Counter([0, 1, 2, 4, 5])
    assert run.ledger("file", "row", "action", "reason") == [
        (str(cache / "train"), 4, "dropped", "over the length limit")
    ]
