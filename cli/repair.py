"""`tllm repair`."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "repair",
        "tllm.ops.repair:repair",
        summary="Mend the claims that an audit finds broken, and keep what later steps taught.",
        example="tllm repair --model tuned-elsewhere --lineage m1 --out m2",
        main="model out lineage with keep",
        purpose=Purpose.CORRECT,
        defaults={"out": "repaired-model"},
    )
]
