"""Allocations that really fail, and the batch that `check` says will be the heaviest."""

import json
import re

import pytest
from support.clips import encode
from support.data import as_pairs, numbers_in, turns, video_row, video_rows
from support.greedy import greedy_trainer

import trainfeed

EAGER = {"lf": {"flash_attn": "disabled", "cutoff_len": 30_000}, "swift": {"attn_impl": "eager"}}


def cap_memory(note):
    """From the first batch on, the process may take 1 GB more. Attention over 20,000 tokens asks for more at once."""
    import resource

    import psutil
    from transformers import Trainer

    def capped(step):
        def run(*args, **kwargs):
            if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
                cap = psutil.Process().memory_info().data + 10**9
                resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
            return step(*args, **kwargs)

        return run

    Trainer.training_step, Trainer.prediction_step = capped(Trainer.training_step), capped(Trainer.prediction_step)


def heaviest_of(lab, rows, *flags, **arguments):
    run = lab.trainfeed("check", rows, "--json", *flags, ok=None, **arguments)
    return json.loads(next(line for line in run.log.splitlines() if line.startswith("{")))["heaviest_batch"]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return encode(tmp_path_factory.mktemp("short") / "short.mp4", indices=range(50))


def with_a_huge_one(count, at, video):
    rows = video_rows(*[video] * count)
    rows[at] = video_row(at, video, video)
    rows[at]["messages"][0]["content"] += "q" * 20_000
    return rows


def test_the_error_names_the_rows_and_the_step_that_check_foresaw(lab, short):
    rows, arguments = lab.rows_file(with_a_huge_one(12, 7, short)), {"per_device_train_batch_size": 2, **EAGER}
    heaviest = heaviest_of(lab, rows, data_seed=1, **arguments)
    lab.probe(cap_memory)
    run = lab.train(rows, {"share_prefix": False}, ok=False, data_seed=1, **arguments)  # all rows have one video

    assert "DefaultCPUAllocator: can't allocate memory" in run.log
    step, told = len(run.batches()), run.log.rpartition("The run ran out of memory")[2]
    assert 2 < step == heaviest["step"]
    assert told.startswith(f" in step {step}, on a batch of {run.batches()[-1]['input_ids'].size:,} tokens")
    assert re.search(r"row 8 of '.*rows.jsonl': 20,\d\d\d tokens; 4 frames of 192x128, 4 frames of 192x128\n", told)
    assert [line in told for line in heaviest["text"][1:]] == [True, True]
    assert "per_device_train_batch_size: 1 and gradient_accumulation_steps: 2" in told
    assert ("Set gradient_checkpointing: true" if lab.is_swift else "disable_gradient_checkpointing: false") in told
    limit = int(re.search(r"Set (?:cutoff_len|max_length): (\d+) .*fit_videos", told, re.IGNORECASE)[1])
    assert limit == pytest.approx(run.batches()[1]["input_ids"].shape[1], abs=8)
    assert "row 8 of" in json.loads((run.output / "trainfeed" / "run.json").read_text())["error"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["stream", "evaluation", "pairs"])
def test_rows_are_named_in_other_kinds_of_batch(lab, short, case):
    rows, arguments = with_a_huge_one(2, 1, short), {name: dict(own) for name, own in EAGER.items()}
    if case == "stream":
        arguments.update(streaming=True, max_steps=2, dataloader_num_workers=1)
    elif case == "evaluation":
        held_out = lab.rows_file(rows, "held")
        rows = rows[:1]
        arguments.update(eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=2)
        arguments["lf"]["eval_dataset"], arguments["swift"]["val_dataset"] = "held", str(held_out)
    else:
        rows = as_pairs(lab.framework, rows)
        arguments["lf"]["stage"], arguments["swift"]["rlhf_type"], arguments["action"] = "dpo", "dpo", "rlhf"
    lab.probe(cap_memory)
    told = lab.train(rows, ok=False, **arguments).log.rpartition("The run ran out of memory")[2]
    assert re.search(r"row 2 of '.*': 20,\d\d\d tokens; 4 frames of 192x128, 4 frames of 192x128\n", told)
    assert ("Lower per_device_eval_batch_size" in told) == (case == "evaluation")
    assert bool(re.search(r"of 20,\d\d\d tokens, with what its rows share counted once", told)) == (case == "pairs")


def uneven_rows():
    return [{"messages": turns("q" * (number * 37 % 101), number)} for number in range(23)]


def assert_is_the_run_s_heaviest(heaviest, run, tokens_of):
    batches = [event for event in run._events if event["kind"] == "train"]
    batches.sort(key=lambda event: event["step"])
    first = max(batches, key=lambda event: tokens_of(event["batch"]))
    assert (heaviest["step"], heaviest["rank"]) == (first["step"], first["rank"])
    rows = [row["row"] - 1 for sample in heaviest["samples"] for row in sample["rows"]]
    assert sorted(rows) == sorted(set(numbers_in(first["batch"]["labels"])))
    return tokens_of(first["batch"])


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"plugin": {"balance_steps": True}}, marks=pytest.mark.stacks("old")),
        pytest.param({"seed": 5, "num_train_epochs": 3}, marks=pytest.mark.slow),
        pytest.param(
            {"lf": {"disable_shuffling": True}, "swift": {"train_dataloader_shuffle": False}}, marks=pytest.mark.slow
        ),
    ],
)
def test_check_foresees_the_step_and_the_rank(lab, arguments):
    rows = lab.rows_file(uneven_rows())
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "plugin": True, **arguments}
    heaviest = heaviest_of(lab, rows, "--ranks", "2", **arguments)
    run = lab.train(rows, ranks=2, **arguments)
    assert_is_the_run_s_heaviest(
        heaviest, run, lambda batch: len(batch["labels"]) * batch["attention_mask"].sum(1).max()
    )


@pytest.mark.slow
@pytest.mark.swift
def test_check_foresees_it_in_a_stage_with_the_trainer_s_sampler(lab):
    rows, arguments = lab.rows_file(as_pairs("swift", uneven_rows())), {"rlhf_type": "orpo"}
    heaviest, run = heaviest_of(lab, rows, **arguments), lab.train(rows, action="rlhf", **arguments)
    assert_is_the_run_s_heaviest(heaviest, run, lambda batch: batch["attention_mask"].sum(1).max())


@pytest.mark.slow
def test_of_a_stream_check_gives_the_worst_case(lab):
    arguments = {"streaming": True, "max_steps": 3, "per_device_train_batch_size": 2}
    heaviest = heaviest_of(lab, uneven_rows(), **arguments)
    assert heaviest["step"] is None
    assert "at most. Its step is not known, because a stream's order" in heaviest["text"][0]
    assert [sample["rows"][0]["row"] for sample in heaviest["samples"]] == [20, 9]


def test_attach_refuses_fit_videos(tmp_path):
    with pytest.raises(trainfeed.SettingsError, match="fit_videos cannot apply"):
        trainfeed.attach(greedy_trainer("cpu", tmp_path), fit_videos=True)
