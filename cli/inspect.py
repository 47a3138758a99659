"""`tllm inspect`."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "inspect",
        "tllm.ops.audit:inspect_checkpoint",
        summary="Show a checkpoint's architecture, number type and lineage, without loading it.",
        example="tllm inspect --model edited-model",
        main="model verify",
        purpose=Purpose.CHECK,
        reads_data=False,
    )
]
