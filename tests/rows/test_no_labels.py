"""A row in which no token carries loss is a bad row, and the message says why."""

import pytest
from support.data import text_rows, turns

NO_LABEL = "no token carries loss"


@pytest.mark.swift
@pytest.mark.stacks("old")
def test_a_column_of_answers_that_is_not_read_is_named(lab):
    file = lab.folder / "rows.csv"
    file.write_text("query, response\n" + "".join(f"q{number}, R{number}R\n" for number in range(8)))
    for run in (lab.train(file, ok=False), lab.trainfeed("check", file, ok=False)):
        assert NO_LABEL in run.log
        assert "it has 'query', ' response'" in run.log
        assert "Every row can be used" not in run.log
        assert not run.batches()


@pytest.mark.parametrize("lazy", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_answer_that_the_length_limit_cuts_off_names_the_limit(lab, lazy):
    long = turns("long " * 5000, 2)
    long[1]["content"] *= 40  # LLaMA-Factory shares the limit out by length, which leaves this answer no token
    swift = {"max_length": 200, "truncation_strategy": "right", "lazy_tokenize": lazy}
    run = lab.train([*text_rows(2), {"messages": long}], lf={"cutoff_len": 200}, swift=swift)
    [line] = run.lines("rows")
    assert (line["row"], line["reason"], line["bad"]) == (3, NO_LABEL, True)
    assert f"{'max_length' if lab.is_swift else 'cutoff_len'} is 200" in line["why"]
    assert "Epoch 1: 2 rows trained" in run.log
