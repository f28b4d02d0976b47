"""The search of `tune`, on a simulated machine."""

import itertools
import random
from dataclasses import replace

import pytest
import yaml
from support.tuning import START, Machine

from llamafactory_ext.commands.tune import LlamaFactoryTuneAdapter
from swift_ext.commands.tune import MegatronTuneAdapter
from trainfeed.commands.tune import compare
from trainfeed.commands.tune.config_text import with_changes
from trainfeed.commands.tune.records import Trial
from trainfeed.commands.tune.search import Search, Space, Standings
from trainfeed.commands.tune.trial.probe import HeavySteps

GRID = list(itertools.product((1, 2, 4, 8, 16, 32), (True, False), (False, True)))
CONFIG = yaml.safe_load(START)


def search(machine, any_batch=False, **start):
    """Run a search, and return it with the fast and the safe config."""
    config = {**CONFIG, **start}
    first = machine.trial(Trial({}, number=1), config)
    space = Space(LlamaFactoryTuneAdapter(config), first.facts)

    def config_of(choice):
        return with_changes(config, space.changes(choice))

    standings = Standings(space, 0.25, any_batch, [first])
    found = Search(standings, lambda choice: machine.trial(Trial(choice), config_of(choice)))
    found.run()
    if found.best is None:
        return found, None, None
    return found, config_of(found.best.choice), config_of(standings.safest(found.best).choice)


def test_on_any_machine_it_comes_near_the_best_that_fits_and_keeps_both_margins():
    trials = []
    for seed in range(200):
        chance = random.Random(seed)
        each = chance.choice([0.1, 1, 3, 8])
        machine = Machine(
            overhead_s=chance.choice([0.0005, 0.005, 0.05]),
            padding=chance.choice([0, 0.05, 0.3]),
            recomputation=chance.uniform(1.1, 1.4),
            eager=chance.uniform(0.85, 1.3),
            memory=(chance.uniform(10, 50), each, each * chance.uniform(1.5, 4)),
            jitter=0.01,
            seed=seed,
        )
        batch = chance.choice([1, 1, 4, 32])
        _, fast, safe = search(machine, per_device_train_batch_size=batch, gradient_accumulation_steps=32 // batch)
        best_s = min(machine.step_s(*point) for point in GRID if machine.used(*point[:2]) <= 90)
        assert machine.step_s(*machine.settings(fast)) <= 1.08 * best_s, seed
        assert machine.used(*machine.settings(fast)[:2]) <= max(90, machine.used(batch, True) + 1), seed
        assert machine.used(*machine.settings(safe)[:2]) <= 75, seed
        assert {one["per_device_train_batch_size"] * one["gradient_accumulation_steps"] for one in machine.configs} == {
            32
        }
        trials.append(len(machine.configs))
    assert sorted(trials)[100] <= len(GRID) / 3


def test_memory_that_was_measured_prunes_the_larger_batches():
    machine = Machine(memory=(20, 8, 30))
    found, fast, safe = search(machine)
    assert max(config["per_device_train_batch_size"] for config in machine.configs) == 8
    assert "about 148%" in found.skipped[0][1]
    assert (machine.settings(fast)[:2], machine.settings(safe)[:2]) == ((8, True), (4, True))


def test_a_gain_within_noise_is_not_taken():
    _, fast, safe = search(Machine(overhead_s=0.0001, recomputation=1.02, eager=0.99, jitter=0.02))
    assert fast == safe == CONFIG


def test_a_trial_that_another_job_slowed_down_does_not_end_the_search():
    def busy(trial, config):
        for step in trial.steps if len(machine.configs) == unlucky else ():
            step.seconds *= 2

    for unlucky, seed in itertools.product(range(1, 9), range(5)):
        machine = Machine(overhead_s=0.008, jitter=0.06, spoil=busy, seed=seed)
        chosen_s = machine.step_s(*machine.settings(search(machine)[1]))
        assert chosen_s <= 1.05 * machine.step_s(32, False), (unlucky, seed)
        assert len(machine.configs) <= 16


@pytest.mark.parametrize(("recomputation", "later_s", "recomputes"), [(1, 0.001, True), (1.3, 10, False)])
def test_a_trial_that_took_more_steps_is_compared_on_the_rows_that_both_had(recomputation, later_s, recomputes):
    def go_on(trial, config):
        if config.get("disable_gradient_checkpointing") and trial.steps:
            trial.steps += [replace(trial.steps[-1], number=number, seconds=later_s) for number in range(12, 40)]

    machine = Machine(overhead_s=0, recomputation=recomputation, spoil=go_on)
    found, fast, _ = search(machine)
    assert machine.settings(fast)[1] == recomputes
    assert compare.gain(found.standings.usable()[0], found.standings.start) == pytest.approx(recomputation)


def test_a_small_gain_must_show_a_second_time():
    def lucky_once(trial, config):
        if config.get("disable_gradient_checkpointing") and config not in machine.configs[:-1]:
            for step in trial.steps:
                step.seconds *= 0.9

    machine = Machine(overhead_s=0, recomputation=1, spoil=lucky_once)
    assert search(machine)[1] == CONFIG


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda trial: setattr(trial, "loss", 2.51), "loss is 2.51, not 2.5"),
        (lambda trial: setattr(trial, "loss", float("nan")), "loss is nan"),
        (lambda trial: setattr(trial, "loss", None), "no loss"),
        (lambda trial: setattr(trial, "gradient_norm", 0.6), "gradient norm is 0.6"),
        (lambda trial: setattr(trial.steps[2], "rows_digest", "others"), "Step 6 has different rows"),
        (lambda trial: setattr(trial, "outcome", "hung"), "Hung"),
        (lambda trial: setattr(trial, "outcome", "crashed"), "Crashed"),
    ],
)
def test_a_faster_trial_that_trains_differently_or_fails_is_not_taken(spoil, message):
    machine = Machine(spoil=lambda trial, config: config.get("disable_gradient_checkpointing") and spoil(trial))
    found, fast, _ = search(machine)
    assert machine.settings(fast)[:2] == (32, True)
    assert any(message in str(found.standings.fault(trial)) for trial in found.standings.trials)


def test_where_the_loss_is_a_mean_of_batches_a_larger_batch_is_only_offered():
    def reweigh(trial, config):
        trial.loss += config["per_device_train_batch_size"] / 100

    facts = {"weighting": "batches", "weighting_why": "of the mean"}
    found, fast, safe = search(Machine(facts=facts, spoil=reweigh))
    assert Machine.settings(fast) == Machine.settings(safe) == (1, False, False)
    assert found.offers["batch"].choice == {"recomputation": "off", "batch": 32}
    assert Machine.settings(search(Machine(facts=facts, spoil=reweigh), any_batch=True)[1]) == (32, False, False)


@pytest.mark.parametrize(
    ("adapter", "facts", "sizes"),
    [
        (LlamaFactoryTuneAdapter, {"samples": 100}, [1, 2, 4, 8, 16, 32]),
        (LlamaFactoryTuneAdapter, {"samples": 100, "drops_last": True}, [1, 2, 4]),
        (LlamaFactoryTuneAdapter, {"samples": 100, "weighting": "samples", "ranks": 2}, [1, 2]),
        (LlamaFactoryTuneAdapter, {"accumulation": 96}, [1, 2, 3, 6, 12, 24, 48, 96]),
        (MegatronTuneAdapter, {"samples": 65, "drops_last": True, "ranks": 2}, [1]),
    ],
)
def test_only_batch_sizes_that_keep_each_step_are_searched(adapter, facts, sizes):
    space = Space(adapter({}), Machine(facts=facts).trial(Trial({}), CONFIG).facts)
    assert space.batches(any_result=False) == sizes


def test_a_run_that_waits_for_data_gets_its_workers_first():
    machine = Machine(build_s=1.2)
    found, fast, _ = search(machine)
    assert list(found.standings.trials[1].choice) == ["workers"]
    assert compare.waiting(found.best) < 0.05
    assert fast["dataloader_num_workers"] * fast["dataloader_prefetch_factor"] >= fast["gradient_accumulation_steps"]


def test_workers_that_crowd_the_loop_are_cut_to_the_cores():
    def crowd(trial, config):
        for step in trial.steps if config["dataloader_num_workers"] > 8 else ():
            step.seconds *= 1.5

    assert search(Machine(spoil=crowd), dataloader_num_workers=32)[1]["dataloader_num_workers"] == 8


def test_files_that_only_the_first_trial_found_cold_give_no_gain():
    def cold(trial, _):
        for step in trial.steps if len(machine.configs) == 1 else ():
            step.seconds, step.wait_s = step.seconds + 1, 1

    machine = Machine(overhead_s=0, recomputation=1, spoil=cold)
    assert search(machine)[1] == CONFIG


def test_a_starting_config_that_fails_the_second_time_keeps_its_first_measurement():
    def fail_again(trial, config):
        if config == CONFIG and len(machine.configs) > 1:
            trial.outcome = "crashed"

    machine = Machine(overhead_s=0, recomputation=1.15, spoil=fail_again)
    found, fast, _ = search(machine)
    assert machine.configs.count(CONFIG) == 2
    assert (found.standings.start.outcome, machine.settings(fast)) == ("ran", (1, False, False))


def test_where_the_smallest_batch_is_too_big_another_kernel_is_tried():
    def eager_is_too_big(trial, config):
        if config["flash_attn"] == "disabled":
            trial.outcome = "out of memory"

    assert Machine.settings(search(Machine(spoil=eager_is_too_big), flash_attn="disabled")[1]) == (32, False, False)


def test_a_queue_that_was_full_does_not_hide_a_slow_loader():
    trial = Machine(build_s=4).trial(Trial({}), {**CONFIG, "dataloader_num_workers": 2})
    for step in trial.steps:
        step.seconds, step.wait_s = 0.5, 0
    assert (compare.step_s(trial), compare.waiting(trial)) == (2, 0.75)


def test_megatron_searches_expert_parallel_sizes_that_divide_the_experts_and_the_ranks():
    options = {"pipeline_model_parallel_size": 2, "expert_model_parallel_size": 4}
    facts = {"experts": 12, "processes": 16, "options": options, "recomputation": "selective"}
    knobs = MegatronTuneAdapter({}).knobs(Machine(facts=facts).trial(Trial({}), CONFIG).facts)
    assert list(knobs["expert parallelism"].values) == ["4", "2", "1"]
    assert list(knobs["recomputation"].values) == ["full", "selective", "none"]


def test_the_heavy_steps_are_whole_and_the_same_at_any_batch_size():
    for samples, ranks in itertools.product((3, 8, 9, 16, 17, 40), (1, 2)):
        roles = set()
        for batch in (1, 2, 8):
            stress = HeavySteps([*range(min(8, samples)), 99], batch, 8 // batch, ranks, samples)
            roles.add(own := tuple(stress.role(step) for step in range(1, 8)))
            step, places = own.index("heaviest") + 1, range(min(8 // batch, -(-samples // (batch * ranks))))
            batches = [stress.samples(step, place) for place in places]
            assert [at % min(8, samples) for at in range(batch)] in batches
            assert samples < 8 * ranks or sorted(sum(batches, [])) == list(range(8))  # noqa: RUF017
            assert samples <= 8 * ranks or samples % (8 * ranks) == 0 or step % -(-samples // (8 * ranks))
            mixed = [stress.samples(own.index("mixed") + 1, place) for place in places]
            assert batch == 1 or any(one and (one[0], one[-1]) == (0, 99) for one in mixed)
        assert len(roles) == 1
