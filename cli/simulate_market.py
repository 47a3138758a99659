"""`tllm simulate-market` and its subcommands."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "simulate-market",
        "tllm.ops.market:simulate_market",
        summary="Find which models competing platforms would pick, and how well users then fare.",
        example="tllm simulate-market --scores scores.csv --platforms 3",
        main="scores platforms weights plot",
        purpose=Purpose.STUDY,
    ),
    Command(
        "simulate-market enter",
        "tllm.ops.market:enter_market",
        summary="Train a model to win users from the incumbents, and solve the market again.",
        example=r"""
        tllm simulate-market enter --incumbent m1 --incumbent m2 \
          --data coders=code.jsonl --data lawyers=law.jsonl --out entrant
        """,
        main="incumbent data model out",
        defaults={"out": "entrant", "data": {}},
    ),
]
