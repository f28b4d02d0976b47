"""Tests a stream's loader in this process: what it yields, and where it continues after a resume."""

import json
import random

import datasets
import pytest
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from support.run import json_lines
from torch.utils.data import DataLoader, IterableDataset

import trainfeed
from trainfeed.errors import DataError, VideoError
from trainfeed.loader.framework import Framework
from trainfeed.reading.session import ReadingSession
from trainfeed.rows import events as row_events
from trainfeed.rows.events import RowEvent
from trainfeed.rows.ledger import BadRows
from trainfeed.rows.preprocessing.provenance import numbered
from trainfeed.rows.preprocessing.row_map import RowMap
from trainfeed.rows.preprocessing.streamed import last_map
from trainfeed.rows.row_ids import ROW
from trainfeed.runtime.distributed import World
from trainfeed.settings import Settings
from trainfeed.trainer.loader_setup import LoaderWrapper

pytestmark = pytest.mark.contract


class Dropping(RowMap):
    def __init__(self, session, event_queue, dropped):
        super().__init__(session, event_queue)
        self.dropped, self.seen = dropped, []

    def transform(self, row, row_id):
        self.seen.append(row["n"])
        return RowEvent(row_id, "dropped", "invalid") if row["n"] in self.dropped else [{**row, "labels": [row["n"]]}]


def make_loader(size, early=(), late=(), unreadable=(), batch=2, chunk=3, shuffles=False, shards=1, workers=0):
    """Return a loader whose rows are dropped by a first map and by the last, and skipped by the collator."""
    session = ReadingSession.find() or ReadingSession(Settings.load({})).open()
    framework = Framework()
    provenance = framework.provenance
    rows = datasets.Dataset.from_dict({"n": list(range(size))}).to_iterable_dataset(num_shards=shards)
    first, last = Dropping(session, provenance.event_queue, early), Dropping(session, provenance.event_queue, late)
    first.streams = True
    rows = provenance.add_stream_ids(rows, "rows")
    rows = rows.map(first, batched=True, batch_size=4, remove_columns=list(rows.features))
    rows = rows.shuffle(seed=1, buffer_size=5) if shuffles else rows
    with last_map(last, provenance.event_queue) as found:
        bare = rows.map(last, batched=True, batch_size=chunk, remove_columns=["n", "labels", ROW])
    provenance.remember_stream(bare, found[0])

    def collate(samples):
        if any(sample["n"] in unreadable for sample in samples):
            raise VideoError("cannot be read")
        return {"labels": torch.tensor([sample["labels"] for sample in samples])}

    loader = prepare_data_loader(DataLoader(bare, batch, collate_fn=collate, num_workers=workers))
    stream_loader = LoaderWrapper(session, framework, BadRows(provenance.catalog, None), True, True).adopt(
        loader, bare, World()
    )
    return stream_loader, first, last


def steps_of(stream_loader):
    """Return, for each batch, its rows, its row events, and what a checkpoint would store."""
    steps = []
    with stream_loader.fetching() as taken:
        for batch in stream_loader:
            rows = [row for row in batch["labels"].ravel().tolist() if row >= 0]
            events = [(event.row, event.excerpt, event.action) for event in taken.metadata[-1].events]
            steps.append((rows, events, json.loads(json.dumps(stream_loader.state_dict()))))
    return steps


def resume(stream_loader, state, batch=2):
    stream_loader.load_state_dict({**state, "plan": {"ranks": 1, "batch_size": batch}}, batch)
    stream_loader.resume_at = tuple(state["position"])
    return steps_of(stream_loader)


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_trained_or_reported_once_wherever_a_pass_is_resumed(seed):
    draw = random.Random(seed)
    size = draw.randint(12, 30)
    bad = draw.sample(range(size), 6)
    case = {"early": bad[:2], "late": bad[2:4], "unreadable": bad[4:], "batch": draw.randint(1, 3)}
    case.update(chunk=draw.choice([1, 3, 1000]), shuffles=seed % 2)
    if seed < 2:
        case.update(shards=3, workers=2)
    whole = steps_of(make_loader(size, **case)[0])
    assert sorted(row for rows, _, _ in whole for row in rows) == sorted(set(range(size)) - set(bad))
    events = [event for _, events, _ in whole for event in events]
    assert len(events) == len(bad)
    for row, excerpt, _ in events:  # a worker cannot know a row's number among several shards
        assert row is None if "shards" in case else f"'n': {row}" in excerpt
    assert [state["stream"]["ended"] for _, _, state in whole] == [False] * (len(whole) - 1) + [True]

    has_rows_left = [at for at in range(1, len(whole)) if any(rows for rows, _, _ in whole[at:])]
    for at in draw.sample(has_rows_left, 2):
        rest = resume(make_loader(size, **case)[0], whole[at - 1][2])
        assert [step[:2] for step in rest] == [step[:2] for step in whole[at:]]
        # The state that a resumed run stores is as good as the first.
        if at + 1 in has_rows_left:
            again = resume(make_loader(size, **case)[0], rest[0][2])
            assert [step[:2] for step in again] == [step[:2] for step in whole[at + 1 :]]


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_resume_skips_rows_without_their_last_map_and_uses_the_stored_state_where_it_is_complete(shuffles):
    whole = steps_of(make_loader(100, chunk=1, shuffles=shuffles)[0])
    stream_loader, first, last = make_loader(100, chunk=1, shuffles=shuffles)
    rest = resume(stream_loader, whole[39][2])
    assert last.seen == [row for rows, _, _ in rest for row in rows] == [r for rows, _, _ in whole[40:] for r in rows]
    assert min(first.seen) == (0 if shuffles else 76)


def test_a_resume_with_another_batch_size_and_a_row_gone_bad_loses_no_row():
    whole = steps_of(make_loader(12, chunk=1000)[0])
    rest = resume(make_loader(12, late=[1], chunk=1000, batch=5)[0], whole[1][2])
    assert [rows for rows, _, _ in rest] == [[4, 5, 6, 7, 8], [9, 10, 11]]


def test_a_changed_stream_is_reported(capsys):
    whole = steps_of(make_loader(12, chunk=1)[0])
    resume(make_loader(12, early=[0], chunk=1)[0], whole[1][2])
    assert "does not give the rows that it gave before" in capsys.readouterr().err


def test_a_stream_with_no_usable_row_names_its_first():
    with pytest.raises(DataError, match=r"no batch for each rank(.|\n)*row 1 of 'rows'.*cannot be read"):
        steps_of(make_loader(4, unreadable=range(4))[0])


def test_row_events_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(row_events, "MOST_WAITING", 5)
    stream_loader, _, last = make_loader(20, late=range(19))
    assert len(list(stream_loader.dataset)) == 1
    assert len(last._event_queue.events) == 5
    with pytest.raises(DataError, match="went by without filling a batch"):
        steps_of(stream_loader)


def test_numbering_changes_no_value_that_a_later_map_gets(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text('{"messages": [{"role": "user"}]}\n{"messages": [{"role": "user", "loss": false}]}\n')

    def seen_by_a_map(stream):
        return [row["seen"] for row in stream.map(lambda row: {"seen": repr(row["messages"])})]

    stream = datasets.load_dataset("json", data_files=str(file), split="train", streaming=True)
    assert seen_by_a_map(numbered(stream, 5)) == seen_by_a_map(stream._resolve_features())
    assert [row[ROW] for row in numbered(stream, 5)] == [5, 6]


class Numbers(IterableDataset):
    def __iter__(self):
        for number in range(1, 8):
            yield {"input_ids": torch.full((6,), number), "labels": torch.full((6,), number)}


def test_a_pass_that_ends_within_a_step_trains_as_a_short_last_step_does(model, tmp_path):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    def train(rows):
        batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, report_to="none", save_strategy="no", max_steps=4, learning_rate=1e-3, **batch
        )
        trainer = InOrder(transformers.AutoModelForCausalLM.from_pretrained(model("text")), arguments, None, rows)
        trainfeed.attach(trainer)
        trainer.train()
        return trainer.model.state_dict()

    torch.testing.assert_close(train(list(Numbers())), train(Numbers()))
    epochs = json_lines(tmp_path / "trainfeed" / "epochs.jsonl")
    assert [(line["step"], line["is_whole"], line["trained"]) for line in epochs] == [(2, True, 7), (4, True, 7)]
