"""What each method takes from the episodes: paths to imitate, or pairs to prefer between."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tllm.ops.align.agent.episodes import Episode, by_task
from tllm.ops.align.agent.settings import AgentSettings
from tllm.ops.align.agent.trees import END, Node, branch_pairs, build_tree, drawing, moves, search
from tllm.ops.core.errors import InputError


@dataclass(frozen=True)
class EpisodeExamples:
    paths: list[Episode] = field(default_factory=list)
    pairs: list[tuple[Episode, Episode]] = field(default_factory=list)

    @property
    def taught(self) -> list[Episode]:
        return self.paths or [chosen for chosen, _ in self.pairs]


def _extremes(tree: Node) -> list[tuple[Episode, Episode]]:
    """The best episode against the worst, whatever they share."""
    best, worst = tree.best, min(tree.episodes, key=lambda episode: episode.merit)
    parting = ((a, b) for a, b in zip(moves(best), moves(worst), strict=False) if a != b)
    return [(best, worst)] * (best.reward > worst.reward and END not in next(parting, [END]))


def choose_examples(episodes: Sequence[Episode], settings: AgentSettings) -> EpisodeExamples:
    def worthy(episode: Episode) -> bool:
        return episode.reward > 0 and episode.reward >= settings.min_reward

    if settings.method == "all":
        return EpisodeExamples(paths=list(episodes))
    trees = [
        build_tree(group, settings.merge_above) for _, group in sorted(by_task(episodes).items())
    ]
    if settings.method in {"mcts", "best"}:
        paths = [
            search(tree, settings.iterations, settings.exploration)
            if settings.method == "mcts"
            else tree.best
            for tree in trees
        ]
        if not any(map(worthy, paths)):
            raise InputError(
                "No task's best path has a reward above 0 that reaches --min-reward, so there is "
                "nothing to imitate. Lower it, or collect more episodes."
            )
        return EpisodeExamples(paths=list(filter(worthy, paths)))
    pairs_of = branch_pairs if settings.method == "tree-dpo" else _extremes
    pairs = [pair for tree in trees for pair in pairs_of(tree) if worthy(pair[0])]
    if not pairs:
        raise InputError(
            "No two episodes of one task part ways and end with different rewards, so there is "
            "nothing to prefer. Log several episodes under each task_id."
        )
    return EpisodeExamples(pairs=pairs)


def describe_task(episodes: Sequence[Episode], settings: AgentSettings) -> dict[str, Any]:
    """One task's tree, with what the two tree methods would take from it."""
    tree = build_tree(episodes, settings.merge_above)
    path = search(tree, settings.iterations, settings.exploration)
    return {
        "task_id": path.task_id,
        "instruction": path.instruction,
        "episodes": len(episodes),
        "mean_reward": tree.mean,
        "nodes": [
            {"depth": depth, "observation": move[0], "action": move[1] or None}
            | {"episodes": len(node.episodes), "mean_reward": node.mean, "visits": node.visits}
            for depth, move, node in tree.walk()
        ],
        "path": path.row,
        "pairs": [{"chosen": a.row, "rejected": b.row} for a, b in branch_pairs(tree)],
        "drawing": drawing(tree, path),
    }
