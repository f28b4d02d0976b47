"""Every family gets each row's own frames, upright and at their true times, and its answer carries the loss."""

import json
import re

import pytest
from support import conformance, engines
from support.conformance import LIMITS
from support.data import as_pairs
from support.families import FAMILIES
from support.lab import TESTS

QWEN = [kind for kind in FAMILIES if kind.startswith(("qwen", "omni"))]
_REFUSED = {  # by the framework itself
    "llamafactory": {"omni25": "neat packing", "omni3": "neat packing"},
    "swift": dict.fromkeys(["qwen35", "gemma4", "llavavideo", "onevision"], "packing"),
}
# Besides each family's mixed batch, CI runs one of each other case. They are those that need a fix of ours.
_IN_CI = {
    "llamafactory": {"qwen2vl": "neat packing", "internvl": "packing", "omni25": "reward model", "qwen35": "KTO"},
    "swift": {"glm4v": "packing", "qwen35": "DPO", "qwen25vl": "GRPO"},
}
_REWARD = """
from swift.rewards import ORM, orms


class Alternating(ORM):
    def __call__(self, completions, **kwargs):
        return [at % 2 for at in range(len(completions))]


orms["alternating"] = Alternating
"""


def cases_of(framework, kind):
    if not FAMILIES[kind].arguments(framework)["template"]:
        return []
    cases = ["batch 1", "mixed batch", "packing", *["neat packing"] * (framework == "llamafactory")]
    cases += ["DPO", "KTO", "reward model", *["GRPO"] * (framework == "swift")] * (kind in QWEN)
    return [case for case in cases if case != _REFUSED[framework].get(kind)]


def every_case(framework, in_ci):
    def marks(kind, case):
        return [] if case in ("mixed batch", in_ci.get(kind)) else [pytest.mark.slow]

    cases = [(kind, case) for kind in FAMILIES for case in cases_of(framework, kind)]
    return pytest.mark.parametrize(("kind", "case"), [pytest.param(*case, marks=marks(*case)) for case in cases])


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    return conformance.make_media(tmp_path_factory.mktemp("media"))


def packing(kind, case):
    limit = 1500 if kind == "gemma4" else 501  # no multiple of 8, to which LLaMA-Factory pads
    return {
        "lf": {**LIMITS["lf"], "packing": True, "neat_packing": case == "neat packing", "cutoff_len": limit},
        "swift": {"packing": True, "max_length": limit},
    }


def rows_and_arguments(lab, kind, case, rows):
    if case.endswith("packing"):
        return rows, {**packing(kind, case), "plant": {"no_flash_attention": lab.is_swift}}
    if case in ("batch 1", "mixed batch"):
        return rows, {"per_device_train_batch_size": 1 if case == "batch 1" else len(rows)}
    stage = "rm" if case == "reward model" else case.lower()
    arguments = {"action": "rlhf", "lf": {**LIMITS["lf"], "stage": stage}, "swift": {"rlhf_type": stage}}
    arguments["per_device_train_batch_size"] = 8 if case == "GRPO" else 4
    if case == "KTO":
        return [{**row, "label": bool(number % 2)} for number, row in enumerate(rows)], arguments
    if case != "GRPO":
        return as_pairs(lab.framework, rows, "xR99R"), arguments  # the gradients of an equal first token would cancel
    (plugin := lab.folder / "reward.py").write_text(_REWARD)
    arguments.update(reward_funcs="alternating", external_plugins=str(plugin))
    arguments.update(num_generations=2, max_completion_length=3, beta=0.04)  # so it has a reference model's pass too
    return [{**row, "messages": row["messages"][:1]} for row in rows], arguments


def train_and_check(lab, media, kind, case):
    lab.probe(conformance.read_back)
    rows, arguments = rows_and_arguments(lab, kind, case, conformance.make_rows(media))
    run = lab.train(rows, kind=kind, **{**LIMITS, **arguments})
    trained = conformance.check(run, kind, media, answers=case not in ("reward model", "GRPO"))
    assert len(trained) == len(rows) * (2 if case in ("DPO", "reward model", "GRPO") else 1)
    assert len(run.batches()) < len(rows) or case == "batch 1"
    return run


@pytest.mark.llamafactory
@every_case("llamafactory", _IN_CI["llamafactory"])
def test_in_llamafactory(lab, media, kind, case):
    train_and_check(lab, media, kind, case)


@pytest.mark.swift
@every_case("swift", _IN_CI["swift"])
def test_in_swift(lab, media, kind, case):
    train_and_check(lab, media, kind, case)


@pytest.mark.swift
@pytest.mark.slow("swift")
@pytest.mark.stacks("newest")
def test_a_processor_that_is_given_paths_needs_no_torchcodec(lab, media):
    train_and_check(lab, media, "glm4v", "mixed batch")


@pytest.mark.llamafactory
@pytest.mark.parametrize("kind", ["qwen35", pytest.param("qwen3vl", marks=pytest.mark.slow)])
def test_a_row_in_a_neat_pack_is_computed_as_if_it_were_alone(lab, media, kind):
    lab.probe(note_the_loss_of_each_label)
    rows, arguments = conformance.make_rows(media), {"kind": kind, "learning_rate": 0.0, **LIMITS}
    alone = lab.train(rows, **arguments)
    packed = lab.train(rows, per_device_train_batch_size=2, **{**arguments, **packing(kind, "neat packing")})
    assert len(packed.batches()) < len(rows) / 2
    losses, packed_losses = (sorted(loss for note in run.notes for loss in note) for run in (alone, packed))
    assert len(losses) >= 4 * len(rows)
    assert packed_losses == pytest.approx(losses, abs=2e-6)


def note_the_loss_of_each_label(note):
    import torch

    def after(module, args, kwargs, output):
        if type(module).__name__.endswith("ForConditionalGeneration"):
            labels = kwargs["labels"][:, 1:]
            losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels, reduction="none")
            note(losses[labels >= 0].tolist())

    torch.nn.modules.module.register_module_forward_hook(after, with_kwargs=True)


@pytest.mark.parametrize("kind", ["omni25", "gemma4", pytest.param("qwen35", marks=pytest.mark.slow)])
def test_packing_that_the_framework_lacks_is_refused_before_the_model_loads(lab, media, kind):
    if not (case := _REFUSED[lab.framework].get(kind)):
        pytest.skip("it can be packed here")
    rows, arguments = conformance.make_rows(media), {**packing(kind, case), "kind": kind, "ok": False}
    arguments["swift"]["attn_impl"] = "flash_attn"  # with which no model can be loaded here
    for run in (lab.trainfeed("check", rows, **arguments), lab.train(rows, **arguments)):
        assert re.search("cannot use (neat_packing with Qwen Omni|packing or padding_free with the)", run.log)
        assert "loading weights" not in run.log.lower()


@pytest.mark.llamafactory
@every_case("llamafactory", {})
def test_in_llamafactory_with_the_transformers_of_an_install_from_git(lab, media, kind, case):
    engines.use_side_packages(lab, "transformers-5.8")
    run = train_and_check(lab, media, kind, case)
    assert json.loads((run.output / "config.json").read_text())["transformers_version"] == "5.8.0"


def test_the_table_in_the_docs_says_what_these_tests_run():
    section = (TESTS.parent / "docs" / "models.md").read_text().partition("| Family |")[2].partition("\n\n")[0]
    table = [[cell.strip() for cell in line.strip("|").split("|")] for line in section.splitlines()[2:]]
    assert table == [
        [family.name, *(", ".join(cases_of(framework, kind)) or "It has no template" for framework in _REFUSED)]
        for kind, family in FAMILIES.items()
    ]
