"""Predicts from a config what `balance_steps` would do in a run."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from trainfeed.balance.arrange import BalanceRules
from trainfeed.balance.balancer import Balance, Balancer
from trainfeed.balance.lengths import Lengths
from trainfeed.balance.loss_rules import LossArguments, syncs_every_micro_batch
from trainfeed.commands.job import Config, Described, Job, read_config
from trainfeed.errors import TrainfeedError
from trainfeed.runtime.distributed import World
from trainfeed.schedule.plan import Plan


def under_engine(rules: BalanceRules, args: LossArguments, config: Config) -> BalanceRules:
    """Return `rules` adjusted for DeepSpeed or FSDP. Commands load no engine, so this reads the user's config."""
    in_lockstep = bool(config.get("fsdp")) or syncs_every_micro_batch(args, _zero_stage(config.get("deepspeed") or {}))
    return dataclasses.replace(rules, lockstep=rules.lockstep or in_lockstep)


def _zero_stage(deepspeed: Config | str) -> int:
    if isinstance(deepspeed, dict):
        return int(deepspeed.get("zero_optimization", {}).get("stage", 0))
    try:
        return _zero_stage(read_config(Path(deepspeed)))
    except TrainfeedError:  # ms-swift has presets, such as zero2_offload
        named = re.match(r"zero(\d)", deepspeed)
        return int(named[1]) if named else 3


def balance_of(job: Job, plan: Described, lengths: Lengths) -> Balance:
    """Return how the run would balance, with a forecast from a fixed shuffle. Raise SettingsError if the run would."""
    settings, samples = job.session.settings, job.framework.samples(job.datasets["train"])
    if not isinstance(plan, Plan):
        return Balance.ruled_out(settings, job.balance_rules.why, samples.has_media)
    balance = Balance.decide(settings, job.balance_rules, plan, samples.has_media)
    balancer = balancer_of(job, plan, lengths, balance)
    if balancer is None:
        return balance
    order = np.random.default_rng(0).permutation(len(lengths.tokens))
    return dataclasses.replace(balance, forecast=balancer.forecast(order))


def balancer_of(job: Job, plan: Described, lengths: Lengths, balance: Balance) -> Balancer | None:
    """Return the run's balancer, or None if it would not balance."""
    if not balance.is_on or not isinstance(plan, Plan):
        return None
    return Balancer(balance.rules, plan, lengths, job.framework.samples(job.datasets["train"]).modalities(), World())
