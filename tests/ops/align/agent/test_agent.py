import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support import ROOT, tllm, write_rows
from tllm.ops.align.agent.episodes import Episode, EpisodeStep
from tllm.ops.align.agent.transcripts import Transcripts, sample
from tllm.ops.align.agent.trees import END, branch_pairs, build_tree, search, similarity
from tllm.ops.core.text.tokens import Encoder

TIDY = ["--env", ROOT / "examples/agent/tidy.py"]


def episode(actions, reward):
    return Episode("t", "Go.", tuple(EpisodeStep("seen", action) for action in actions), reward)


EPISODES = st.lists(
    st.builds(episode, st.text("ab", min_size=1, max_size=3), st.sampled_from([0, 0.5, 1])),
    min_size=1,
    max_size=8,
)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    file = tmp_path_factory.mktemp("logged") / "episodes.jsonl"
    tllm(
        "align",
        "agent",
        "play",
        *TIDY,
        "--policy",
        "random",
        "--seeds",
        16,
        "--samples",
        8,
        "--out",
        file,
    )
    return file


@given(EPISODES, st.randoms())
def test_timestamps_change_neither_the_tree_nor_its_pairs(episodes, chance):
    def stamped(step):
        time = f"2026-03-0{chance.randint(1, 9)}T{chance.randint(0, 23)}:{chance.randint(10, 59)}"
        return replace(step, observation=f"[{time}] seen ({chance.getrandbits(64):016x}0)")

    def shape(tree):
        return sorted((d, move[1], len(n.episodes), n.mean) for d, move, n in tree.walk())

    noisy = build_tree([replace(e, steps=tuple(map(stamped, e.steps))) for e in episodes], 0.9)
    assert shape(noisy) == shape(clean := build_tree(episodes))
    assert len(branch_pairs(noisy)) == len(branch_pairs(clean))
    for chosen, rejected in branch_pairs(noisy):
        a, b = next(p for p in zip(chosen.steps, rejected.steps, strict=False) if p[0] != p[1])
        assert (a.observation, a.action == b.action) == (b.observation, False)


def test_observations_that_say_something_else_stay_apart():
    first, second = "You have 3 coins.", "You have 5 coins."
    assert similarity(first, second) == pytest.approx(4 / 7)  # of four words and three pairs
    episodes = [Episode("t", "Go.", (EpisodeStep(seen, "pay"),), 1) for seen in (first, second)]
    assert [len(build_tree(episodes, above).children) for above in (0.9, 0.5)] == [2, 1]


@given(EPISODES, st.randoms())
def test_a_tree_has_a_node_for_each_prefix_in_any_order(episodes, chance):
    def nodes(order):
        return [(d, move, len(n.episodes), n.mean) for d, move, n in build_tree(order).walk()]

    prefixes = {e.steps[:end] for e in episodes for end in range(1, len(e.steps) + 1)}
    assert sum(move != END for _, move, *_ in nodes(episodes)) == len(prefixes)
    assert nodes(chance.sample(episodes, len(episodes))) == nodes(episodes)


@given(EPISODES)
def test_pairs_prefer_more_reward(episodes):
    assert all(a.reward > b.reward for a, b in branch_pairs(build_tree(episodes)))


def test_pairs_are_the_best_ways_on_from_siblings_ranked_by_mean_reward():
    rewards = {"ax": 1, "ay": 0.5, "b": 0.25, "c": 0.75}  # a and c tie at 0.75
    pairs = branch_pairs(build_tree([episode(*item) for item in rewards.items()]))
    found = [tuple("".join(step.action for step in side.steps) for side in pair) for pair in pairs]
    assert sorted(found) == [("ax", "ay"), ("ax", "b"), ("c", "b")]


def test_search_finds_the_success_behind_a_poor_mean():
    tree = build_tree([episode("ax", 1), episode("ay", 0), episode("az", 0), episode("b", 0.6)])
    assert max(tree.children.values(), key=lambda node: node.mean).best.reward == 0.6
    assert search(tree, 1000, 1.41).reward == 1
    assert search(build_tree([episode("a", 1), episode("ab", 0)]), 100, 1.41) == episode("a", 1)


@pytest.mark.parametrize("exploration", [0.5, 1.41])
def test_search_visits_as_ucb1_does(exploration):
    rewards, visits = [0.9, 0.5, 0.2], [1, 1, 1]
    tree = build_tree(list(map(episode, "abc", rewards)))
    search(tree, 200, exploration)
    for done in range(3, 200):
        bonuses = (exploration * math.sqrt(math.log(done) / n) for n in visits)
        bounds = [reward + bonus for reward, bonus in zip(rewards, bonuses, strict=True)]
        visits[bounds.index(max(bounds))] += 1
    assert [child.visits for child in tree.children.values()] == visits


@pytest.mark.parametrize("chat", [False, True])
def test_observations_carry_no_loss(tiny, chat):
    encoder = Encoder(AutoTokenizer.from_pretrained(tiny("llama", chat=True)))
    words = Transcripts(encoder, 160, chat=chat, window=160)
    (example,) = words.examples([sample(episode(["north", "east"], 1))])
    assert encoder.decode(example.labels).replace("\n", "") == "Action: northAction: east"


def test_the_student_beats_the_episodes_that_it_learned_from(tiny, logged, tmp_path):
    flags = ["--model", tiny("llama"), "--steps", 40, "--lr", 0.01, "--eval-seeds", "100:120"]
    ran = tllm("align", "agent", *TIDY, "--episodes", logged, *flags, "--out", tmp_path / "out")
    found = ran.result["metrics"]
    assert found["reward"] > found["episode_reward"] + 0.2
    played = tllm(
        "align", "agent", "play", *TIDY, "--model", "-", "--seeds", "100:120", stdin=ran.stdout
    )
    assert played.result["metrics"]["reward"] == found["reward"]


def test_tree_dpo_starts_at_ln_2_from_a_weak_models_play(tiny, tmp_path):
    flags = ["--seeds", 6, "--eval-seeds", "9:11", "--temperature", 50, "--method", "tree-dpo"]
    models = ["--weak", tiny(), "--model", tiny("llama"), "--steps", 1, "--out", tmp_path / "out"]
    result = tllm("align", "agent", *TIDY, *flags, *models).result
    first = json.loads(Path(result["details"]["log"]).read_text())
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    found = result["metrics"]
    assert found["gain"] == pytest.approx(found["reward"] - found["weak_reward"])


def test_the_tree_view_stars_the_best_path(logged):
    (task,) = tllm("align", "agent", "tree", "--episodes", logged, "--task", 0).rows
    starred = [line for line in task["drawing"] if line.startswith("*")]
    assert len(starred) == len(task["path"]["steps"]) + 1


@pytest.mark.parametrize(
    ("change", "message"),
    [({"reward": None}, "d.jsonl:1: 'reward'"), ({"reward": 0}, "nothing to imitate")],
)
def test_episodes_without_rewards_are_refused(tmp_path, change, message):
    file = write_rows(tmp_path / "d.jsonl", [episode("a", 1).row | change])
    ran = tllm("align", "agent", "--episodes", file, "--model", "unused")
    assert (ran.status, message in ran.stderr) == (2, True)


@pytest.mark.skipif(shutil.which("java") is None, reason="TextWorldExpress needs Java")
def test_textworlds_own_solutions_win():
    game = "textworld:twc?numLocations=1&numItemsToPutAway=1&includeDoors=0"
    ran = tllm("align", "agent", "play", "--env", game, "--policy", "solution", "--seeds", 3)
    assert ran.result["metrics"]["success"] == 1
