"""One task's episodes as a tree, its search, and the preferences at its branches."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise

from tllm.ops.align.agent.episodes import Episode

Move = tuple[str, str]  # an observation and the action on it; thoughts do not tell moves apart
END: Move = ("", "")  # so that an episode which is the start of another keeps its reward
# Dates, times of day and long identifiers differ between runs, and say nothing of the state.
_STAMP = re.compile(
    r"\d{4}-\d\d-\d\dT?|\d\d?:\d\d(:\d\d)?(\.\d+)?|\b(?=[a-f-]*\d)[\da-f-]{10,}(\.\d+)?\b"
)


@dataclass(eq=False)
class Node:
    episodes: list[Episode]  # all that pass through it
    children: dict[Move, "Node"] = field(default_factory=dict)
    visits: int = 0  # by the search
    gathered: float = 0.0

    @property
    def mean(self) -> float:
        """Of the recorded rewards."""
        return math.fsum(episode.reward for episode in self.episodes) / len(self.episodes)

    @property
    def best(self) -> Episode:
        return max(self.episodes, key=lambda episode: episode.merit)

    def walk(self) -> Iterator[tuple[int, Move, "Node"]]:
        """Every node below, depth first, with its depth and the move that leads to it."""
        waiting = [(0, *item) for item in reversed(self.children.items())]
        while waiting:
            yield (found := waiting.pop())
            waiting += [(found[0] + 1, *item) for item in reversed(found[2].children.items())]


def moves(episode: Episode) -> list[Move]:
    return [*((step.observation, step.action) for step in episode.steps), END]


def _terms(observation: str) -> Counter[object]:
    words = re.findall(r"\w+", _STAMP.sub(" ", observation.lower()))
    return Counter([*words, *pairwise(words)])


def similarity(first: str, second: str) -> float:
    """The cosine of two observations' counts of words, and of pairs of words."""
    a, b = _terms(first), _terms(second)
    lengths = math.hypot(*a.values()) * math.hypot(*b.values())
    return sum(a[term] * b[term] for term in a) / lengths if lengths else 0.0


def _merged(node: Node, move: Move, merge_above: float) -> Move:
    """The move, with the closest observation that this node has had, if that is close enough."""
    seen = [known[0] for known in node.children if known != END]
    if move == END or not seen or move[0] in seen or merge_above == 1:
        return move
    likeness, closest = max((similarity(move[0], other), other) for other in seen)
    return (closest, move[1]) if likeness > merge_above else move


def build_tree(episodes: Sequence[Episode], merge_above: float = 1.0) -> Node:
    root = Node(sorted(episodes, key=lambda episode: (moves(episode), episode.merit)))
    for episode in root.episodes:
        node = root
        for move in moves(episode):
            node = node.children.setdefault(_merged(node, move, merge_above), Node([]))
            node.episodes.append(episode)
    return root


def _most_promising(node: Node, exploration: float) -> Node:
    def bound(child: Node) -> float:
        if not child.visits:
            return math.inf
        doubt = math.sqrt(math.log(node.visits) / child.visits)
        return child.gathered / child.visits + exploration * doubt

    return max(node.children.values(), key=bound)


def search(root: Node, iterations: int, exploration: float) -> Episode:
    """MCTS over the fixed tree. Of equally good branches our rule takes the shorter."""
    for _ in range(iterations):
        path = [root]
        while path[-1].children:
            path.append(_most_promising(path[-1], exploration))
        reward = path[-1].mean
        for node in path:
            node.visits += 1
            node.gathered += reward
    node = root
    while visited := [child for child in node.children.values() if child.visits]:
        node = max(visited, key=lambda n: (round(n.gathered / n.visits, 9), n.best.merit))
    return node.best


def branch_pairs(root: Node) -> list[tuple[Episode, Episode]]:
    """A better and a worse way on, from the same history and the same observation."""
    pairs = []
    for depth, _, node in [(-1, END, root), *root.walk()]:
        ranked = sorted(node.children.items(), key=lambda item: -item[1].mean)
        for (move, better), (rival, worse) in combinations(ranked, 2):
            chosen, rejected = better.best, worse.best
            comparable = END not in (move, rival) and move[0] == rival[0]
            if comparable and better.mean > worse.mean + 1e-9 and chosen.reward > rejected.reward:
                # Thoughts and merged observations may differ, so both take the chosen one's.
                parting, *rest = rejected.steps[depth + 1 :]
                parting = replace(parting, observation=chosen.steps[depth + 1].observation)
                steps = (*chosen.steps[: depth + 1], parting, *rest)
                pairs.append((chosen, replace(rejected, steps=steps)))
    return pairs


def drawing(root: Node, path: Episode) -> list[str]:
    """A line for each node. Those on the path are starred."""
    lines = []
    for depth, move, node in root.walk():
        label = "(end)" if move == END else " ".join(move[1].split())
        star = "*" if path in node.episodes else " "
        lines.append(f"{star} {node.mean:.2f} {len(node.episodes):>3}  {'  ' * depth}{label}")
    return lines
