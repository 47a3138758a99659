"""Where added blocks go, and what the lineage says of them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tllm.ops.core.checkpoints.depth import added_blocks
from tllm.ops.core.checkpoints.files import open_checkpoint
from tllm.ops.core.errors import InputError
from tllm.ops.core.storage.lineage import Lineage, new_step
from tllm.ops.edit import EditSettings, edit_facts
from tllm.ops.edit.growth import Growth


def job_for(folder, had, grow=True):
    checkpoint = open_checkpoint(folder)
    return SimpleNamespace(
        checkpoint=checkpoint, added_blocks=had, settings=EditSettings(grow=grow)
    )


def test_runs_stay_consecutive_and_answers_stay_on_top(tiny):
    # The layers are: original 0, subjects, gates, original 1, answers, answers.
    job = job_for(tiny(depth=6), {"subjects": [1], "gates": [2], "answers": [4, 5]})
    growth = Growth(job, {"answers": [1] * 3, "gates": [0, 0, 1], "subjects": [0] * 3})
    assert growth.blocks == {"subjects": [1, 2, 3], "gates": [4, 5, 7], "answers": [8, 9, 10]}
    block, rest = 4 * 32 * 33 + 2 * 32 * 96 + 96 + 5 * 32, (408 + 160 + 2) * 32
    assert growth.details()["added_parameters"] == pytest.approx(9 * block / (2 * block + rest))
    assert growth.original_config()["n_layer"] == 2


def test_missing_blocks_need_the_flag(tiny):
    job = job_for(tiny(), {"subjects": [1]}, grow=False)
    assert Growth(job, {"subjects": [0]}).new_parameters == 0
    with pytest.raises(InputError, match="--grow"):
        Growth(job, {"subjects": [0, 0]})


def test_only_samples_are_shared_between_layouts(tiny, tmp_path):
    plain, grown = (
        Growth(job_for(tiny(), had), {}).store(tmp_path, tmp_path) for had in ({}, {"gates": [1]})
    )
    for name in ("samples-a", "covariances-a-2"):
        plain.remember(name, {"x": torch.ones(1)})
    assert grown.recall("samples-a")
    assert not grown.recall("covariances-a-2")


@pytest.mark.parametrize("found", [[1], {"a": 1}, {"a": [4]}, {"a": ["1"]}, {"a": [1], "b": [1]}])
def test_a_lineage_that_does_not_fit_is_refused(tiny, found):
    lineage = Lineage(steps=[new_step("edit", {"added_blocks": found}, 0, "", "", [])])
    with pytest.raises(InputError, match="added_blocks"):
        added_blocks(replace(open_checkpoint(tiny()), lineage=lineage))


def test_grow_is_refused_with_another_method_or_a_patch(tiny, facts, tmp_path):
    for other in ({"method": "memit"}, {"recipe": "paper"}):
        with pytest.raises(InputError, match="--grow"):
            EditSettings(grow=True, **other)
    with pytest.raises(InputError, match="--patch"):
        edit_facts(
            facts, tmp_path / "m", model=tiny(), settings=EditSettings(grow=True), patch=True
        )
