import pytest
from support import kills
from support.data import text_rows

from trainfeed.trainer.checkpoints import MARK

pytestmark = pytest.mark.every_stack
ROWS = text_rows(4)


def test_no_kill_in_a_save_costs_the_last_whole_checkpoint(lab):
    whole = lab.train(ROWS, **kills.ARGUMENTS)
    output = lab.folder / "out"
    lab.probe(kills.strike)

    def train(moment=None, **changes):
        return lab.train(ROWS, env=moment, ok=not moment, **{**kills.ARGUMENTS, **kills.requeued(output), **changes})

    assert train(kills.at("weights saved", 2)).checkpoints == [2]
    second = train(kills.at("all but the plan saved", 4))
    assert "There is no whole checkpoint, so the run starts afresh." in second.log
    assert second.checkpoints == [2, 4], "the trainer has written all of its files, and the limit is 1"
    if (link := output / "last-checkpoint").is_symlink():
        assert link.resolve().name == "checkpoint-2"

    named = {**kills.ARGUMENTS, "resume_from_checkpoint": str(output / "checkpoint-4")}
    refused = lab.train(ROWS, ok=False, **named)
    assert f"its save did not end. The last whole one is '{output}/checkpoint-2'" in refused.log
    assert "loading weights file" not in refused.log and "model_info" not in refused.log

    third = train(kills.at("removal", 4))
    assert f"'{output}/checkpoint-4' is half-written" in third.log and "Resuming after step 2." in third.log
    assert (output / "checkpoint-2" / MARK).exists() and not (output / "checkpoint-2" / "model.safetensors").exists()
    last = train()
    assert "Resuming after step 4." in last.log and kills.same_weights(last, whole)
    assert last.checkpoints == [8]
