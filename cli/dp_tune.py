"""`tllm dp-tune` and its subcommands."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "dp-tune",
        "tllm.ops.dp_tune:dp_tune",
        summary="Tune a model on private data, with differential privacy (DP-SGD).",
        example="""
        tllm dp-tune --data private.jsonl --epsilon 3 --out m1
        where each line of private.jsonl is like
          {"text": "The parcel came late."}, or {"text": "...", "label": "delivery"}
        """,
        main="data epsilon model out ledger user-field",
        purpose=Purpose.TRAIN,
        defaults={"out": "private-model"},
    ),
    Command(
        "dp-tune plan",
        "tllm.ops.dp_tune:plan",
        summary="Recommend a batch size and a clipping bound. It reads no private data and "
        "spends nothing.",
        example="tllm dp-tune plan --records 8000 --epsilon 3 --plot plan.png",
        main="records epsilon proxy plot",
        uses_model=lambda flags: "proxy" in flags,
    ),
    Command(
        "dp-tune account",
        "tllm.ops.dp_tune:account",
        summary="Convert between the noise multiplier and epsilon, or total a ledger.",
        example="tllm dp-tune account --sample-rate 0.01 --steps 1000 --noise-multiplier 1",
        main="sample-rate steps noise-multiplier epsilon ledger",
        reads_data=False,
    ),
]
