"""The plan against what the real samplers yield and the real trainer counts, for up to 1,024 ranks."""

from types import SimpleNamespace

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lab import TRANSFORMERS
from transformers import Trainer

from trainfeed.loader.sampler import ExactBatchSampler, OrderSpec, ShardingSpec
from trainfeed.runtime.distributed import World
from trainfeed.schedule.layout import EMPTY, Layout
from trainfeed.schedule.plan import Plan

pytestmark = pytest.mark.contract
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
shapes = given(st.integers(1, 3000), st.integers(1, 9) | st.integers(1, 1024), st.integers(1, 8), st.booleans())


def sharded(sharding_spec):
    return list(ExactBatchSampler(sharding_spec, sharding_spec.layout.samples, World(), lambda index: ()))


def some_ranks(ranks):
    return sorted({0, ranks // 2, ranks - 1})


@seeded
@shapes
def test_the_layout_is_accelerate_s(rows, ranks, batch, drop_last):
    layout, order = Layout(rows, ranks, batch, drop_last), list(range(rows))
    for rank in some_ranks(ranks):
        stock = torch.utils.data.BatchSampler(order, batch, drop_last)
        stock = list(BatchSamplerShard(stock, ranks, rank) if ranks > 1 else stock)
        ours = sharded(ShardingSpec(layout, rank, SimpleNamespace(set_epoch=None), lambda order_spec: order))
        assert len(ours) == len(stock) == layout.batches
        assert [[slot.index for slot in slots] for slots in ours] == stock


@seeded
@shapes
def test_the_layout_is_swift_s_with_its_lost_rows_restored(rows, ranks, batch, drop_last):
    pytest.importorskip("swift")
    from swift_ext.framework import swift_sharding
    from swift_ext.modules import swift_module

    for rank in some_ranks(ranks):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"is_initialized": True, "get_world_size": ranks, "get_rank": rank}.items():
                patch.setattr(torch.distributed, name, lambda value=value: value)
            sampler = swift_module("shard").BatchSamplerShard(rows, batch, True, drop_last, 7)
            sharding_spec = swift_sharding(sampler, rows)
            stock = [index for indices in sampler for index in indices]
            ours, order = sharded(sharding_spec), sharding_spec.order(OrderSpec())
        indices = [slot.index for slots in ours for slot in slots]
        assert sorted(order) == list(range(rows))
        assert len(ours) == sharding_spec.layout.batches
        assert indices[: len(stock)] == stock
        assert len(indices) - len(stock) == (0 if drop_last else rows % ranks > 0)


@seeded
@shapes
def test_every_position_falls_to_exactly_one_rank(rows, ranks, batch, drop_last):
    for strided in (False, True):
        layout = Layout(rows, ranks, batch, drop_last, strided)
        by_rank = layout.positions(0, layout.batches).transpose(1, 0, 2).tolist()
        shares = [[[at for at in part if at != EMPTY] for part in share] for share in by_rank]
        assert all(all(share) for share in shares)
        assert sorted(at for share in shares for part in share for at in part) == list(
            range(rows + layout.padding - layout.dropped)
        )
        assert not (layout.padding if drop_last else layout.dropped)


@pytest.mark.skipif(TRANSFORMERS < (4, 52), reason="it miscounts; the end-to-end tests show the fix")
@seeded
@given(
    st.integers(1, 3000),
    st.integers(1, 1024),
    st.integers(1, 8),
    st.integers(1, 16),
    st.floats(0.1, 10),
    st.integers(-20, 20),
)
def test_the_steps_are_the_trainer_s(rows, ranks, batch, accumulation, epochs, max_steps):
    layout = Layout(rows, ranks, batch, False)
    args = SimpleNamespace(
        max_steps=max_steps if max_steps > 0 else -1, num_train_epochs=epochs, gradient_accumulation_steps=accumulation
    )
    trainer = SimpleNamespace(
        args=args, num_examples=lambda _: rows, get_sp_size=lambda: 1, get_total_train_batch_size=lambda _: 1
    )
    counted = Trainer.set_initial_training_values(trainer, args, range(layout.batches), *[1] * (TRANSFORMERS < (5, 0)))
    plan = Plan(layout, layout.batches, ranks, batch, accumulation, epochs, args.max_steps)
    assert (plan.steps_per_epoch, plan.total_steps) == (counted[1], counted[-1])
    assert 0 < plan.last_step_samples <= plan.step_samples
