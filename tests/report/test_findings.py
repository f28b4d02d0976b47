"""Tests the rules on made-up logs."""

import tracemalloc

import pytest
from support import logs
from support.logs import by_cause, read

from trainfeed import TrainfeedError
from trainfeed.report import console_text, page, summary
from trainfeed.report.digest import Digest
from trainfeed.rows.events import HELD_OUT, OVER_LENGTH
from trainfeed.rows.totals import EpochSummary
from trainfeed.runtime import json_files

HEALTHY_GPU = {
    "gpu_use": 96,
    "gpu_memory_gib": 72,
    "gpu_total_gib": 80,
    "cpu_idle": 60,
    "iowait": 0,
    "swap_gib": 0,
    "swap_total_gib": 8,
}


@pytest.fixture
def judge(tmp_path):
    def judge(wait=0.01, compute=2.0, build=0.5, readings=(HEALTHY_GPU,), rows=(), videos=(), step=None, **facts):
        lines = {
            "steps": [logs.step(number, wait, compute, build_s=build, **(step or {})) for number in range(1, 21)],
            "resources": [{"step": 1, **reading} for reading in readings],
            "rows": rows,
            "videos": videos,
        }
        return logs.write(tmp_path, lines, **facts)

    return judge


def test_a_healthy_run_gets_no_finding(judge):
    result = judge()
    assert (result["findings"], result["verdict"]["cause"]) == ([], "compute")


def test_videos_that_rows_could_share_cost_their_part_of_the_compute_time(judge):
    step = {"tokens": 1000, "padded_tokens": 1000, "video_tokens": 800}
    grouping = {"on": False, "size": 8, "rows_per_video": 4.0}
    (finding,) = judge(step=step, plan={"grouping": grouping})["findings"]
    assert finding["cause"] == "repeated_videos"
    assert finding["share"] == pytest.approx(0.8 * 0.75, abs=0.05)
    assert not judge(step=step, plan={"grouping": {**grouping, "on": True}})["findings"]


def test_the_team_with_idle_gpus(judge):
    shared = {
        "gpu_memory_gib": 34,
        "gpu_total_gib": 49,
        "cpu_idle": 90,
        "iowait": 1,
        "swap_gib": 8,
        "swap_total_gib": 8,
    }
    readings = [{**shared, "gpu_use": use} for use in (19, 23, 27)]
    result = judge(6, 2, 30, readings, framework="Megatron-SWIFT", model={"attention": "unfused"})
    found = by_cause(result)
    assert list(found) == ["data_bound", "recomputation", "attention", "spare_memory", "swap", "tune"]
    assert "the disk is not the cause" in found["data_bound"]
    assert "dataloader_num_workers: 13" in found["data_bound"]
    assert "34 of 49 GiB" in found["spare_memory"]
    assert "micro_batch_size" in found["spare_memory"]
    assert "recompute_granularity: selective" in found["recomputation"]
    assert "attention_backend: flash" in found["attention"]


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        ({"model": {"attention": "eager"}, "framework": "LLaMA-Factory"}, "attention", "flash_attn: fa2"),
        ({"model": {"slow_conv3d": True}}, "conv3d", "TRAINFEED_LINEAR_PATCH_EMBEDDING=true"),
        ({"model": {"missing_kernels": ["causal-conv1d"]}}, "kernels", "pip install causal-conv1d"),
        ({"phases": {"dataset_map": 900}, "framework": "LLaMA-Factory"}, "dataset_map", "preprocessing_num_workers"),
        ({"wait": 1, "build": 4, "plan": {"accumulation": 32}}, "prefetch", "dataloader_prefetch_factor: 8"),
        (
            {"rows": [{"action": "dropped", "reason": "drop_last", "why": "", "epoch": 1}]},
            "rows_lost",
            "1 dropped: drop_last",
        ),
    ],
)
def test_each_cause_alone(judge, case, cause, advice):
    found = by_cause(judge(**case))
    assert list(found) == ([cause, "tune"] if cause in ("attention", "prefetch") else [cause])
    assert advice in found[cause]


TWO_RANKS = {"plan": {"ranks": 2}, "machine": {"ranks": 2}}
UNEVEN = {"uneven_ranks": 0.3, "uneven_passes": 0.4, "slowest_forward_rank": 0, "forward_max_s": 1.0}


@pytest.mark.parametrize(
    ("in_lockstep", "forward_mean_s", "idle"), [(False, 0.7, 0.3), (True, 1.0, 0.4), (False, 0.99, None)]
)
def test_more_tokens_make_a_step_uneven_and_no_rank_a_straggler(judge, in_lockstep, forward_mean_s, idle):
    """In lockstep, forward times are always equal. Otherwise, equal times show that the tokens cost no time."""
    result = judge(step={**UNEVEN, "forward_mean_s": forward_mean_s}, model={"in_lockstep": in_lockstep}, **TWO_RANKS)
    assert list(by_cause(result)) == (["uneven_steps"] if idle else [])
    assert result["totals"]["rank_wait_share"] == pytest.approx(idle or 0.01, abs=0.005)
    if idle:
        assert result["findings"][0]["share"] == pytest.approx(idle, abs=0.005)
        assert "Set TRAINFEED_BALANCE_STEPS=true" in by_cause(result)["uneven_steps"]


def test_a_slow_rank_with_the_same_tokens_is_a_straggler(judge):
    step = {**UNEVEN, "uneven_ranks": 0.0, "forward_mean_s": 0.7}
    assert list(by_cause(judge(step=step, **TWO_RANKS))) == ["straggler"]


@pytest.mark.parametrize("would_help", [False, True])
def test_balance_steps_is_advised_only_where_the_plan_says_that_it_would_help(judge, would_help):
    plan = {"balance": {"on": not would_help, "would_help": would_help}}
    advice = by_cause(judge(step={"tokens": 16_000}, plan=plan))["uneven_steps"]
    assert "50% of all tokens are padding" in advice
    assert ("BALANCE" in advice) == would_help


@pytest.mark.parametrize(
    ("case", "is_advised"),
    [
        ({}, True),
        ({"plan": {"samples": None}}, False),
        ({"plan": {"accumulation": 1}}, False),
        ({"framework": "Megatron-SWIFT"}, False),
    ],
)
def test_an_old_plan_without_a_balance_field_is_upgraded_on_loading(judge, case, is_advised):
    advice = by_cause(judge(step={"tokens": 16_000}, **case))["uneven_steps"]
    assert "50% of all tokens are padding" in advice
    assert ("BALANCE" in advice) == is_advised


TOO_LONG = [{"action": "dropped", "reason": OVER_LENGTH, "why": "", "epoch": None}] * 3


def test_fit_videos_is_advised_for_rows_over_the_limit(judge):
    result = judge(rows=TOO_LONG, videos=[read("a.mp4")], framework="LLaMA-Factory")
    assert result["findings"][1]["title"] == "The length limit is too low for 3 rows"
    assert "over cutoff_len" in by_cause(result)["long_rows"]
    assert "trainfeed: {fit_videos: true}" in by_cause(result)["long_rows"]


@pytest.mark.parametrize(
    "case",
    [
        {"videos": []},
        {"settings": {"fit_videos": True}},
        {"framework": "transformers"},
        {"plan": {"can_fit_videos": False}},
    ],
)
def test_fit_videos_is_not_advised_where_it_is_on_or_cannot_help(judge, case):
    assert list(by_cause(judge(**{"rows": TOO_LONG, "videos": [read("a.mp4")], **case}))) == ["rows_lost"]


@pytest.mark.parametrize(
    ("case", "core_wait", "advice"),
    [
        ({"loader": {"workers": 32}}, 40, "dataloader_num_workers: 13"),
        ({"machine": {"torch_threads": 128}}, 40, "OMP_NUM_THREADS=10"),
        ({"loader": {"workers": 32}}, 2, None),  # they are idle
        ({"loader": {"workers": 1}, "machine": {"cores_per_rank": 1}}, 40, None),  # there could not be fewer
        ({}, 40, None),
    ],
)
def test_too_many_workers_or_threads_count_once_the_loop_waits_for_a_core(judge, case, core_wait, advice):
    found = by_cause(judge(readings=[{**HEALTHY_GPU, "core_wait": core_wait}], **case))
    assert ("crowded_cores" in found, "tune" in found) == (bool(advice), "workers" in str(advice))
    assert advice is None or advice in found["crowded_cores"]


@pytest.mark.parametrize("workers", [0, 4])
def test_a_node_that_swaps_is_told_of_loader_settings_only_if_it_has_workers(judge, workers):
    found = by_cause(judge(readings=[{**HEALTHY_GPU, "swap_gib": 8}], loader={"workers": workers}))
    assert ("dataloader_prefetch_factor" in found["swap"]) == bool(workers)


@pytest.mark.parametrize(("name", "advises_check"), [("ms-swift", True), ("transformers", False)])
def test_check_is_advised_for_lost_rows_where_there_is_a_config(judge, name, advises_check):
    assert ("trainfeed check" in by_cause(judge(rows=TOO_LONG, framework=name))["rows_lost"]) == advises_check


@pytest.mark.parametrize(("name", "causes"), [("ms-swift", ["tune"]), ("transformers", [])])
def test_tune_is_advised_for_many_small_batches_where_there_is_a_config(judge, name, causes):
    found = by_cause(judge(step={"tokens": 3200, "padded_tokens": 3200}, plan={"accumulation": 32}, framework=name))
    assert list(found) == causes
    assert not causes or "32 batches of only 100 tokens" in found["tune"]


@pytest.mark.parametrize("case", [{"plan": {"samples": None}}, {"options": {"rlhf_type": "grpo"}}])
def test_tune_is_not_advised_for_a_run_that_it_would_refuse(judge, case):
    assert list(by_cause(judge(model={"attention": "eager"}, **case))) == ["attention"]


def test_data_bound_advice_says_what_each_remedy_is_worth(judge):
    case = {"loader": {"workers": 1}, "machine": {"cores_per_rank": 2}, "framework": "LLaMA-Factory"}
    (finding,) = judge(3, 1, 4, videos=[read(f"{n}.mp4") for n in range(60)], **case)["findings"]
    assert [text.split(": about ")[1] for text in finding["advice"]] == [
        "75% less time per step.",
        "68% less time per step.",
    ]
    assert "trainfeed: {video_sampling: fast}" in finding["advice"][1]


def test_a_slow_collator_is_not_blamed_on_video(judge):
    (finding,) = judge(30, 1, 31, videos=[read(f"{n}.mp4") for n in range(60)], loader={"workers": 1})["findings"]
    assert any(text.startswith("Reading video is only 1") for text in finding["evidence"])
    assert "the collator" in finding["advice"][-1]


def test_users_text_stays_text_and_the_page_needs_no_network(judge):
    hostile = "</td><script src='//x'></script>\x1b[2J.mp4"
    rows = [{"action": "skipped", "reason": "unreadable video", "epoch": 1, "file": hostile, "why": hostile}]
    result = judge(
        3, videos=[read(hostile, 60), *[read("b.mp4", 0.1)] * 9], rows=rows, options={"prompt": hostile[:-8]}
    )
    html = page.render(result)
    assert result["verdict"]["cause"] == "slow_files"
    assert "&lt;script" in html
    assert not [text for text in ("<script", "\x1b", "href=", "url(", "https:") if text in html]


def test_a_stopped_run_is_not_shown_as_failed(judge):
    html = page.render({**judge(), "status": "stopped", "error": "SIGTERM"})
    assert "The run was stopped" in html
    assert "failed" not in html


def test_rows_held_out_or_flagged_are_not_lost_and_hide_no_other_line(judge):
    held_out = {"action": "dropped", "reason": HELD_OUT, "why": HELD_OUT, "epoch": None, "row": 7, "rows": 3}
    flagged = {"action": "flagged", "reason": "HDR video", "why": "pale", "epoch": 1}
    result = judge(rows=[*[held_out] * 100, flagged])
    assert result["findings"] == []
    assert [count["rows"] for count in result["rows"]["counts"]] == [300, 1]
    assert "7 and the next 2" in page.render(result)


def test_a_skipped_row_is_lost_and_the_page_gives_its_fault(judge):
    absent = {"action": "skipped", "reason": "unreadable video", "why": "gone", "epoch": 1, "fault": "absent"}
    result = judge(rows=[absent])
    assert result["findings"][0]["title"] == "Epoch 1 misses 1 training row"
    assert "gone <small>(absent)" in page.render(result)


def test_every_epoch_is_in_the_totals_and_the_last_are_listed(judge, tmp_path):
    assert judge()["epochs"] == {"count": 0, "totals": {}, "last": []}
    epochs = [EpochSummary(epoch, epoch < 500, 29, 26, 2, 1, 0, 0, 0, 3) for epoch in range(1, 501)]
    json_files.JsonLinesLog(tmp_path / "epochs.jsonl").append({"step": 1, **vars(epoch)} for epoch in epochs)
    result = judge()
    totals = {"trained": 13_000, "skipped": 1000, "dropped": 500, "cut": 0, "damaged": 0, "repeated": 0}
    assert result["epochs"] == {
        "count": 500,
        "totals": {**totals, "fillers": 1500},
        "last": [vars(epoch) for epoch in epochs[-20:]],
    }
    html = page.render(result)
    assert "<td>500, incomplete</td><td>29</td><td>26</td>" in html
    assert "<td>All 500</td><td></td><td>13,000</td>" in html


def test_an_epoch_that_a_resume_finishes_counts_once(judge, tmp_path):
    epochs = [EpochSummary(1, False, None, 10, 1, 0, 0, 0, 0, 0), EpochSummary(1, True, 29, 28, 1, 0, 0, 0, 0, 0)]
    json_files.JsonLinesLog(tmp_path / "epochs.jsonl").append({"step": 1, **vars(epoch)} for epoch in epochs)
    (line,) = console_text.of_rows(judge())
    assert line == "Rows in 1 epoch: 28 trained, 1 skipped, 0 dropped, 0 cut, 0 damaged, 0 repeated."


def test_memory_does_not_grow_with_the_steps(tmp_path):
    digest, log, sizes = Digest(tmp_path), json_files.JsonLinesLog(tmp_path / "steps.jsonl"), []
    tracemalloc.start()
    for start in (0, 10_000):
        log.append({"step": start + n, "data_wait_s": 1, "compute_s": 2, "other_s": 0} for n in range(10_000))
        json_files.JsonLinesLog(tmp_path / "videos.jsonl").append(read(f"{start + n}.mp4") for n in range(2000))
        digest.update()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < sizes[0] + 200_000
    assert digest.all.sums["compute_s"] == 40_000


def test_a_folder_without_a_run_is_explained(tmp_path):
    with pytest.raises(TrainfeedError, match="holds no trainfeed run"):
        summary.find_run(tmp_path)


def test_a_run_from_a_newer_release_is_explained(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(TrainfeedError, match="from a newer trainfeed"):
        summary.load(tmp_path)
