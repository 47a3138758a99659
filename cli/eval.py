"""`tllm eval`."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "eval",
        "tllm.ops.audit:evaluate",
        summary="Score a checkpoint: perplexity, facts, multiple choice, and what it has "
        "forgotten.",
        example="""
        tllm eval --model m2 --forget forget.jsonl --retain retain.jsonl --relearn --quantize
        With no data, it scores the facts that were edited into the model.
        """,
        main="model text facts forget retain",
        purpose=Purpose.CHECK,
    )
]
