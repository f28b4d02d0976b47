"""Only a checkpoint that its engine cannot load is refused. test_engines.py has DeepSpeed's real files."""

import shlex

import pytest

from trainfeed.checkpoint.guards import refuse_other_ranks
from trainfeed.errors import CheckpointError

UNIVERSAL = {"checkpoint": {"load_universal": True}}


@pytest.fixture
def zero(tmp_path):
    shards = tmp_path / "it's $here" / "global_step4"
    shards.mkdir(parents=True)
    (shards.parent / "latest").write_text(shards.name)
    for rank in range(2):
        (shards / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt").touch()
        (shards / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt").touch()
    return shards.parent


def test_zero_needs_both_the_conversion_and_the_key(zero):
    refuse_other_ranks(zero, 2, {})
    with pytest.raises(CheckpointError, match="saved on 2 ranks, and this run has 1") as refusal:
        refuse_other_ranks(zero, 1, UNIVERSAL)
    assert str(zero / "global_step4") in shlex.split(str(refusal.value).splitlines()[1])
    (zero / "latest_universal").touch()
    with pytest.raises(CheckpointError, match="load_universal"):
        refuse_other_ranks(zero, 1, {})
    refuse_other_ranks(zero, 1, UNIVERSAL)


def test_a_folder_with_the_shards_of_one_node_is_not_judged(zero):
    with pytest.raises(CheckpointError):
        refuse_other_ranks(zero, 4, {})
    refuse_other_ranks(zero, 4, {"checkpoint": {"use_node_local_storage": True}})


def test_of_fsdp_only_local_state_is_refused(tmp_path):
    (tmp_path / "pytorch_model_fsdp_0").mkdir()
    refuse_other_ranks(tmp_path, 3, None)
    (tmp_path / "pytorch_model_fsdp_rank0.bin").touch()
    refuse_other_ranks(tmp_path, 1, None)
    with pytest.raises(CheckpointError, match=r"saved on 1 rank, .*LOCAL_STATE_DICT"):
        refuse_other_ranks(tmp_path, 3, None)
