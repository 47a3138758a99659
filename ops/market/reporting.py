"""A solution as figures, and in words."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from tllm.ops.core.progress import warn
from tllm.ops.market.game import Game, Profile
from tllm.ops.market.solving import MOST_LISTED, Solution

_FIGURES = ("welfare", "hhi_platforms", "hhi_models", "entropy", "distinct_models")
METRICS = ("equilibrium_count", *_FIGURES, "optimum", "welfare_ratio")
_MOST_DESCRIBED = 20


def _names(game: Game, profile: Profile) -> list[str]:
    return [game.models[model] for model in profile]


def figures(game: Game, profile: Profile) -> dict[str, float]:
    shares = game.shares(np.array([profile]))[0] @ game.weights
    served = shares[shares > 0]
    return {
        "welfare": float(game.payoffs(np.array([profile])).sum()),
        "hhi_platforms": float(shares @ shares),
        "hhi_models": float((np.bincount(profile, shares) ** 2).sum()),
        "entropy": float(-served @ np.log(served)) + 0.0,
        "distinct_models": len(set(profile)),
    }


def platforms(game: Game, profile: Profile) -> list[dict[str, Any]]:
    """A payoff is the model's average plus its local advantage, over the number of platforms."""
    shares, payoffs = game.shares(np.array([profile]))[0], game.payoffs(np.array([profile]))[0]
    return [
        {
            "model": game.models[model],
            "payoff": float(payoff),
            "average": float(game.averages[model]),
            "local_advantage": float(game.platforms * payoff - game.averages[model]),
            "share": float(own @ game.weights),
        }
        for model, payoff, own in zip(profile, payoffs, shares, strict=True)
    ]


def structure(solution: Solution) -> str:
    """Of the equilibrium that is worst for users."""
    if not solution.equilibria:
        return "cycling"
    profile = solution.equilibria[0]
    return {len(profile): "differentiated", 1: "homogeneous"}.get(len(set(profile)), "mixed")


def _best_switch(game: Game, profile: Profile, platform: int) -> str:
    own, rivals = profile[platform], np.delete([profile], platform, 1)
    payoffs = game.replies(rivals)[0][0]
    if len(payoffs) == 1:
        return "There is no other model."
    other = int(np.where(np.arange(len(payoffs)) == own, -1, payoffs).argmax())
    average = game.averages[other] - game.averages[own]
    local = game.platforms * (payoffs[other] - payoffs[own]) - average
    return (
        f"Its best switch, to {game.models[other]}, changes the average score by {average:+.3g} "
        f"and the local advantage by {local:+.3g}, so the payoff would go from "
        f"{payoffs[own]:.3g} to {payoffs[other]:.3g}."
    )


def explanation(game: Game, solution: Solution) -> str:
    if not solution.equilibria:
        used = dict.fromkeys(name for step in solution.cycle for name in _names(game, step))
        verdict = "There is no pure equilibrium" if solution.exhaustive else "None was found"
        moves = f" Best responses go round {', '.join(used)}." if used else ""
        return f"{verdict}: some platform always gains by switching to another's users.{moves}"
    profile, kind = solution.equilibria[0], structure(solution)
    if kind == "homogeneous":
        return (
            f"The market is homogeneous: every platform picks {game.models[profile[0]]}, because "
            "no other model wins enough users to beat an equal share of them all. "
            + _best_switch(game, profile, 0)
        )
    sentences = [f"The market is {kind}: users' needs differ enough that niches pay."]
    leaders = game.scores[list(profile)].max(0)
    for model, count in Counter(profile).items():
        leads = game.scores[model] == leaders
        won = ", ".join(np.array(game.types)[leads]) or "no type"
        sentences.append(
            f"{game.models[model]}, on {count} platform(s), leads for {won} "
            f"({game.weights @ leads:.0%} of users). "
            + _best_switch(game, profile, profile.index(model))
        )
    return " ".join(sentences)


def summary(game: Game, solution: Solution) -> dict[str, Any]:
    """The figures of the equilibrium that is worst for users, or the mean over the cycle."""
    rows = [figures(game, profile) for profile in solution.equilibria[:1] or solution.cycle]
    found = {name: fmean(row[name] for row in rows) if rows else None for name in _FIGURES}
    optimum, welfare = figures(game, solution.optimum)["welfare"], found["welfare"]
    ratio = welfare / optimum if welfare is not None and optimum else None
    return (
        {"equilibrium_count": solution.count} | found | {"optimum": optimum, "welfare_ratio": ratio}
    )


def report(game: Game, solution: Solution) -> tuple[dict[str, Any], dict[str, Any]]:
    """Metrics and details."""
    if not solution.exhaustive:
        warn(
            "This game is too large to enumerate, so the search was by best response and is not "
            "exhaustive: there may be other equilibria, and a higher optimum. --top shrinks it."
        )
    if solution.count > MOST_LISTED:
        warn(f"Only {MOST_LISTED} of the {solution.count} equilibria are listed.")
    equilibria, leader = solution.equilibria, (int(game.averages.argmax()),) * game.platforms
    details = {
        "structure": structure(solution),
        "explanation": explanation(game, solution),
        "platforms": platforms(game, equilibria[0]) if equilibria else [],
        "each_equilibrium": [
            {"models": _names(game, p), "payoffs": game.payoffs(np.array([p]))[0].tolist()}
            | figures(game, p)
            for p in equilibria[:_MOST_DESCRIBED]
        ],
        "cycle": [
            {"models": _names(game, step), "welfare": figures(game, step)["welfare"]}
            for step in solution.cycle
        ],
        "optimal_models": _names(game, solution.optimum),
        "best_average_welfare": figures(game, leader)["welfare"],
        "weights": dict(zip(game.types, game.weights.tolist(), strict=True)),
        "exhaustive": solution.exhaustive,
    }
    return {"equilibria": [_names(game, p) for p in equilibria]} | summary(game, solution), details
