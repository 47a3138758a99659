"""Packed passes against the stock model, on a tiny random model of every family."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from support import CONFIGS, load, stock
from tllm.ops.core.errors import RunError
from tllm.ops.core.generation.decoding import generate
from tllm.ops.core.models.devices import Backoff
from tllm.ops.core.models.forward import Replay, final_states, shifting, trace
from tllm.ops.core.models.packing import batches, pack
from tllm.ops.core.models.scoring import mean_loss
from tllm.ops.core.options import Sampling

SEQUENCES = [list(range(5, 25)), [5, 6, 7, 40, 41], [9], list(range(90, 60, -1))]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.mark.parametrize("family", CONFIGS)
def test_packed_logits_equal_stock_logits(tiny, family):
    model, plain, tree = load(tiny(family)), stock(tiny(family)), pack(SEQUENCES)
    logits = model.logits(final_states(model, tree))
    for sequence, path in zip(SEQUENCES, tree.paths, strict=True):
        assert_close(logits[path], plain(torch.tensor([sequence])).logits[0], **CLOSE)


@pytest.mark.parametrize("family", CONFIGS)
def test_the_table_names_the_mlp_output(tiny, family):
    model = load(tiny(family))
    assert (
        model.matrix(1).shape
        == (model.architecture.width, model.architecture.mlp_width)
        == (32, 96)
    )
    found, bias = trace(model, pack(SEQUENCES), [1]), model.projection(1).bias
    expected = found.keys[1] @ model.matrix(1).T + (0 if bias is None else bias)
    assert_close(found.values[1], expected, **CLOSE)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_replay_equals_a_whole_pass(tiny, family):
    model, tree = load(tiny(family)), pack(SEQUENCES)
    nodes = torch.tensor(tree.paths[0][12:] + tree.paths[1][3:])
    shift = torch.zeros(len(tree.tokens), 32)
    shift[nodes] = torch.randn(len(nodes), 32, generator=torch.Generator().manual_seed(0))
    replay = Replay(model, tree, 2)
    with shifting(model, {2: shift}):
        expected = final_states(model, tree)[nodes]
    with shifting(model, {2: shift[nodes]}):
        assert_close(replay(nodes), expected, **CLOSE)


@pytest.mark.parametrize("family", CONFIGS)
def test_batched_generation_equals_stock_generation(tiny, family):
    plain = stock(tiny(family))
    prompts = [SEQUENCES[1], *SEQUENCES]  # one is repeated, and 40 tokens outgrow the cache
    answers = generate(load(tiny(family)), prompts, Sampling(40), batch_size=3)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = plain.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
        assert answer == [token for token in expected[0, len(prompt) :].tolist() if token != 1]


def test_sampling_follows_the_nucleus(tiny):
    chances = stock(tiny())(torch.tensor([[9]])).logits[0, -1].div(0.2).softmax(0).detach()
    ranked, order = chances.sort(descending=True)
    kept = int((ranked.cumsum(0) < 0.6).sum()) + 1
    expected = torch.zeros_like(chances).index_put((order[:kept],), ranked[:kept])
    sampling, seeded = Sampling(1, 0.2, 0.6, stop_at_end=False), torch.Generator().manual_seed(0)
    drawn = list(generate(load(tiny()), [[9]] * 4000, sampling, batch_size=1000, generator=seeded))
    shares = torch.bincount(torch.tensor(drawn)[:, 0], minlength=len(chances)) / 4000
    assert_close(shares, expected / expected.sum(), atol=0.03, rtol=0)


def test_generation_stops_at_the_end_of_the_context(tiny):
    sampling = Sampling(20, stop_at_end=False)
    assert [len(a) for a in generate(load(tiny()), [[9] * 157, [9]], sampling)] == [3, 20]


def test_mean_loss_equals_stock_loss(tiny):
    ids = torch.tensor([SEQUENCES[0]])
    expected = stock(tiny())(ids, labels=ids).loss.item()
    assert mean_loss(load(tiny()), SEQUENCES[:1]) == pytest.approx(expected, abs=1e-4)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1), st.integers(6, 20)
)
def test_packs_hold_each_distinct_prefix_once(sequences, budget):
    groups = list(batches(sequences, budget))
    assert sorted(i for group in groups for i in group) == list(range(len(sequences)))
    for chosen in ([sequences[i] for i in group] for group in groups):
        tree = pack(chosen)
        prefixes = {tuple(s[: i + 1]) for s in chosen for i in range(len(s))}
        assert len(tree.tokens) == len(prefixes) <= budget
        for sequence, path in zip(chosen, tree.paths, strict=True):
            assert tree.tokens[tree.visible[path[-1]]].tolist() == sequence


def test_forks_share_only_within_an_owner():
    first, second, third = pack([[1, 2, 3]] * 3, [(1, 0), (1, 0), (1, 1)]).paths
    assert first == second
    assert set(first) & set(third) == {first[0]}


def test_batches_shrink_when_memory_runs_out():
    def work(part, limit=3):
        if len(part) > limit:
            raise torch.OutOfMemoryError
        return list(part)

    assert Backoff()(work, range(9)) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]
    with pytest.raises(RunError, match="batch of one"):
        Backoff()(lambda part: work(part, 0), range(9))


def test_the_repetition_penalty_matches_transformers_while_rows_drop_out(tiny):
    prompts = [[9] * 150, [7, 8, 7], [9] * 155, [30, 40]]  # two reach the context's end early
    sampling = Sampling(20, stop_at_end=False, repetition_penalty=1.5)
    for prompt, answer in zip(prompts, generate(load(tiny()), prompts, sampling), strict=True):
        settings = {"max_new_tokens": min(20, 160 - len(prompt)), "eos_token_id": None}
        expected = stock(tiny()).generate(
            torch.tensor([prompt]), repetition_penalty=1.5, **settings
        )
        assert answer == expected[0, len(prompt) :].tolist()
