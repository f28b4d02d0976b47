"""Tests Megatron-SWIFT's position in a checkpoint, which needs neither ms-swift nor Megatron."""

from swift_ext.megatron.steps import Draws, MegatronPlan
from trainfeed.loader.collator import FaultTolerantCollator
from trainfeed.loader.framework import Framework
from trainfeed.runtime.distributed import World


def test_a_checkpoint_of_release_0_1_0_resumes_though_it_lists_no_rows():
    framework, dataset = Framework(), [{"input_ids": [row]} for row in range(8)]
    row_ids = framework.provenance.row_ids_of(dataset, True)
    collator = FaultTolerantCollator(None, framework.samples(dataset), row_ids, list, can_mask=True, training=True)
    plan = MegatronPlan(8, 1, 1, 2, 4, 2, False, None)
    draws = Draws(plan, collator, framework.provenance.hashes, World(), consumed=4)
    draws.load_state_dict({"step": 2, "epoch": 0.5, "megatron_plan": plan.as_dict()})
    assert draws.resumption.lines == ["The checkpoint does not list its rows, so changes to the data cannot be seen."]
