"""In ms-swift, each family is asked with the token ids, positions and pixels that it was trained on."""

import json

import pytest
from support import conformance
from support.conformance import LIMITS, rows_unlike_training
from support.families import FAMILIES
from support.swift_inference import UNSET, infer, merge_and_move

pytestmark = pytest.mark.swift
AS_TRAINED = "[trainfeed] Video is read as in training."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def media(folder):
    return conformance.make_every_form(folder)


def train(lab, kind, folder, media, sampling):
    """Return the run, and its adapter. Some limits are variables, and some are `model_kwargs`."""
    lab.probe(conformance.read_back_pixels)
    own = json.dumps({"video_max_pixels": 9000, "trainfeed_video_sampling": sampling})
    arguments = {"tuner_type": "lora", "save_strategy": "epoch", "per_device_train_batch_size": 8, "model_kwargs": own}
    # The probe cannot follow rows that share their start.
    rows, settings = conformance.make_rows(media), {"video_archives": folder / "*.zip", "share_prefix": False}
    run = lab.train(rows, settings, kind=kind, env=LIMITS["env"], **arguments)
    return run, run.output / "checkpoint-1"


def ask(lab, media, env=None, **model):
    """The command names neither trainfeed nor a limit."""
    rows = lab.rows_file(conformance.make_rows(media))
    run, results = infer(lab, [rows], {**UNSET, **(env or {})}, max_batch_size=3, **model)
    assert [(result["labels"], result.get("error")) for result in results] == [(f"R{at}R", None) for at in range(8)]
    return run


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "qwen3vl")) for kind in FAMILIES]
)
def test_a_merged_model_in_another_folder_is_asked_as_it_was_trained(lab, folder, media, kind):
    trained, adapter = train(lab, kind, folder, media, "fast")
    run = ask(lab, media, model=merge_and_move(lab, adapter))
    assert rows_unlike_training(trained, run, media) == []
    assert AS_TRAINED in run.log


@pytest.mark.slow
@pytest.mark.stacks("old")
@pytest.mark.parametrize("kind", ["qwen25vl", "qwen3vl"])
def test_an_adapter_is_asked_as_it_was_trained_unless_the_user_says_otherwise(lab, folder, media, kind):
    trained, adapter = train(lab, kind, folder, media, "exact")
    assert rows_unlike_training(trained, ask(lab, media, adapters=adapter), media) == []
    fast = ask(lab, media, {"TRAINFEED_VIDEO_SAMPLING": "fast"}, adapters=adapter)
    assert 4 in rows_unlike_training(trained, fast, media)  # the longest
    assert "except: video_sampling is fast (training: exact)." in fast.log
