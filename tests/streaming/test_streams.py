"""Streamed data sets, through each framework's own command."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from support.clips import encode
from support.data import as_pairs, numbers_in, text_rows, turns, video_row

SHARDED = {"accelerator_config": {"dispatch_batches": False}}
STREAM = {"streaming": True, "dataloader_num_workers": 1, "per_device_train_batch_size": 2}


def epochs(run):
    return [(e["is_whole"], e["trained"], e["skipped"] + e["dropped"]) for e in run.lines("epochs")]


def order(run, after=0):
    return [numbers_in(batch["labels"]) for batch in run.batches(after=after)]


def trained(run, after, last):
    """Return how often each row carried loss in those steps."""
    return Counter(row for batch in order(run, after) for row in batch) - Counter(
        row for batch in order(run, last) for row in batch
    )


def with_invalid(rows, *places):
    return [{"messages": []} if at in places else row for at, row in enumerate(rows)]


def list_decodes(note):
    from trainfeed.video.open_video import Video

    original = Video.read

    def read(video, *args, **kwargs):
        note(video.source.name)
        return original(video, *args, **kwargs)

    Video.read = read


@pytest.fixture
def own_videos(lab):
    """Return a maker of rows that each have their own file, named by the row's number. Rows in `absent` have none."""
    video = encode(lab.folder / "short.mp4", indices=range(50)).read_bytes()

    def make(count, absent=()):
        for number in set(range(count)) - set(absent):
            (lab.folder / f"v{number}.mp4").write_bytes(video)
        return [video_row(number, lab.folder / f"v{number}.mp4") for number in range(count)]

    return make


def decoded(run):
    return {int(re.search(r"v(\d+)\.mp4", name)[1]) for name in run.notes}


@pytest.mark.every_stack
def test_each_row_carries_loss_once_a_pass_on_two_ranks_and_a_resume_changes_nothing(lab):
    # 9 usable rows make 3 rounds, so the last round lacks a batch and the last step a round.
    rows = with_invalid(text_rows(11), 3, 10)
    arguments = {**STREAM, "gradient_accumulation_steps": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    arguments.update(lf=SHARDED, ranks=2)
    run = lab.train(rows, **arguments)
    usable = dict.fromkeys([0, 1, 2, 4, 5, 6, 7, 8, 9], 1)
    assert trained(run, 0, 2) == trained(run, 2, 4) == usable
    assert epochs(run) == [(True, 9, 2)] * 2
    assert run.ledger("epoch", "row", "action") == [(epoch, row, "dropped") for epoch in (1, 2) for row in (4, 11)]
    assert {line["file"].rpartition("/")[2] for line in run.lines("rows")} == {"rows.jsonl"}

    for step in (1, 2):  # within the pass, and at its end
        rest = lab.train(rows, resume_from_checkpoint=str(run.output / f"checkpoint-{step}"), **arguments)
        assert order(rest) == order(run, after=step)
        assert all(np.array_equal(rest.weights()[name], weight) for name, weight in run.weights().items())
        assert (epochs(rest), rest.lines("rows")) == (epochs(run), run.lines("rows"))


def test_steps_hold_the_rows_that_stock_gives_them(lab):
    arguments = {**STREAM, "max_steps": 6, "lf": {**SHARDED, "dataloader_num_workers": 2}, "ranks": 2}
    stock, ours = (lab.train(text_rows(16), plugin, **arguments) for plugin in (None, True))
    assert ours.rows_by_step() == stock.rows_by_step()
    assert ours.losses == pytest.approx(stock.losses)


def test_drop_last_names_its_rows_and_a_streamed_evaluation_counts_each_once(lab):
    file = lab.rows_file(with_invalid(text_rows(6), 5), "held")
    run = lab.train(
        text_rows(7),
        {"drop_last": True},
        ranks=2,
        max_steps=1,
        eval_strategy="steps",
        eval_steps=1,
        per_device_eval_batch_size=2,
        lf={"eval_dataset": "held"},
        swift={"val_dataset": str(file)},
        **STREAM,
    )
    dropped = [line["row"] - 1 for line in run.lines("rows") if line["reason"] == "drop_last"]
    assert sorted([*dropped, *run.trained().elements()]) == list(range(7))
    assert epochs(run) == [(True, 4, 3)]
    assert run.trained("eval") == dict.fromkeys(range(5), len(run.logged("eval_loss")))
    assert [(line["file"], line["row"]) for line in run.lines("rows") if line.get("evaluation")] == [(str(file), 6)]


@pytest.mark.slow("swift")
def test_a_resume_decodes_no_video_of_a_skipped_row(lab, own_videos):
    rows = own_videos(9, absent=[2])
    lab.probe(list_decodes)
    arguments = {**STREAM, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    arguments.update(lf={**SHARDED, "dataloader_num_workers": 2}, swift={"dataset_shuffle": False})
    run = lab.train(rows, **arguments)
    assert decoded(run) == run.trained().keys() == set(range(9)) - {2}
    checkpoint = run.output / "checkpoint-2"
    record = json.loads((checkpoint / "trainfeed_plan.json").read_text())
    # LLaMA-Factory always shuffles a stream, and the state of `datasets` would lose the buffer's rows.
    assert (record["stream"]["places"][0]["marks"]["0"]["state"] is not None) == lab.is_swift

    for is_of_first_release in (False, True):
        if is_of_first_release:
            del record["stream"]
            (checkpoint / "trainfeed_plan.json").write_text(json.dumps(record))
        rest = lab.train(rows, resume_from_checkpoint=str(checkpoint), **arguments)
        assert order(rest) == order(run, after=2)
        assert rest.losses == run.losses[2:]
        assert decoded(rest) == rest.trained().keys()
        assert rest.ledger("row", "action") == [(3, "dropped")]


@pytest.mark.every_stack
def test_packing_names_each_row_that_it_drops_and_resumes(lab, own_videos):
    rows = [*own_videos(8, absent=[1]), {"messages": turns("q" * 2000, 8), "videos": []}]
    lab.probe(list_decodes)
    arguments = {**STREAM, "per_device_train_batch_size": 1, "packing": True, "max_steps": 5}
    arguments.update(save_strategy="steps", save_steps=1, plant={"no_flash_attention": lab.is_swift})
    arguments.update(lf={**SHARDED, "cutoff_len": 256}, swift={"max_length": 256})
    run = lab.train(rows, **arguments)
    lines = {line["row"]: line for line in run.lines("rows") if line["epoch"] == 1}
    assert {row: line["reason"] for row, line in lines.items()} == {2: "unreadable video", 9: "over the length limit"}
    kept = {0, *range(2, 8)} | ({8} if lines[9]["action"] == "cut" else set())
    last = run.lines("epochs")[0]["step"]
    assert trained(run, 0, last) == dict.fromkeys(kept, 1)
    assert 1 < last < len(kept)
    assert epochs(run)[0] == (True, len(kept), 9 - len(kept))

    arguments["max_steps"] = last
    rest = lab.train(rows, resume_from_checkpoint=str(run.output / "checkpoint-1"), **arguments)
    assert order(rest) == order(run)[1:last]
    assert decoded(rest) == rest.trained().keys() - {8}
    assert [batch["pixel_values_videos"].sum() for batch in rest.batches()] == [
        batch["pixel_values_videos"].sum() for batch in run.batches()[1:last]
    ]


@pytest.mark.llamafactory
def test_ranks_that_read_different_rows_end_the_run(lab, own_videos):
    def lose_a_file_on_rank_1(note):
        import os

        from trainfeed.video.sources.source import Source

        original = Source.identity

        def identity(source):
            if os.environ["RANK"] == "1" and source.name.endswith("v2.mp4"):
                from trainfeed.errors import VideoError

                raise VideoError(source.name, "it is not on this node")
            return original(source)

        Source.identity = identity

    lab.probe(lose_a_file_on_rank_1)
    run = lab.train(own_videos(6), ranks=2, ok=False, max_steps=2, lf=SHARDED, **STREAM)
    assert "the ranks have read different rows" in run.log
    assert re.search(r"Only some of them dropped:\s+row 3 of", run.log)


@pytest.mark.llamafactory
def test_ranks_with_shards_of_their_own_are_evened_out(lab):
    arguments = {**STREAM, "dataloader_num_workers": 3, "per_device_train_batch_size": 1}
    run = lab.train(text_rows(6), ranks=2, max_steps=4, lf=SHARDED, **arguments)
    assert run.trained() == dict.fromkeys(range(6), 1)
    assert epochs(run) == [(True, 6, 0)]


@pytest.mark.llamafactory
def test_streamed_pretraining_counts_a_row_once_however_many_blocks_it_spans(lab):
    rows = [{"text": f"R{number}R" + "x" * 40} for number in range(5)]
    arguments = {"stage": "pt", "cutoff_len": 32, "max_steps": 5, **STREAM}
    assert epochs(lab.train(rows, **arguments))[0] == (True, 5, 0)


@pytest.mark.slow
def test_pairs_are_evened_out_without_a_repeat(lab):
    run = lab.train(
        as_pairs(lab.framework, text_rows(5)),
        ranks=2,
        action="rlhf",
        max_steps=2,
        lf={"stage": "dpo", **SHARDED},
        swift={"rlhf_type": "dpo"},
        **STREAM,
    )
    assert epochs(run) == [(True, 5, 0)]
    assert not run.lines("rows")
    assert np.isfinite(run.losses).all()


@pytest.mark.llamafactory
def test_a_file_streams_with_no_loader_workers(lab):
    run = lab.train(text_rows(4), max_steps=2, **{**STREAM, "dataloader_num_workers": 0})
    assert sorted(row for batch in order(run) for row in batch) == [0, 1, 2, 3]
