"""`tllm fingerprint` and its subcommands."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "fingerprint",
        None,
        summary="Recognise a model, or compare models.",
        example="tllm fingerprint weights --model mine --suspect theirs",
        purpose=Purpose.PROVE,
    ),
    Command(
        "fingerprint weights",
        "tllm.ops.fingerprint:weights",
        summary="Test from the weights whether a model descends from yours. Exits with 3 if not.",
        example="tllm fingerprint weights --model mine --suspect theirs --plot evidence.png",
        main="model suspect base plot",
    ),
    Command(
        "fingerprint create",
        "tllm.ops.fingerprint:create",
        summary="Make a secret key that recognises a model. The model is not changed.",
        example="tllm fingerprint create --model m1 --independent others/ --key m1.key",
        main="model independent key",
    ),
    Command(
        "fingerprint verify",
        "tllm.ops.fingerprint:verify",
        summary="Test whether a suspect comes from your model. Exits with 3 unless it is detected.",
        example="tllm fingerprint verify --key m1.key --model suspect",
        main="key model endpoint answers",
    ),
    Command(
        "fingerprint similarity",
        "tllm.ops.fingerprint:similarity",
        summary="Measure how alike models' representations are.",
        example="""
        tllm fingerprint similarity --model m1 --model m2 --prompts benign.jsonl > alike.json
        """,
        main="model prompts plot",
    ),
    Command(
        "fingerprint transfer",
        "tllm.ops.fingerprint:transfer",
        summary="From your own red-team scores, find which models to test again when one fails.",
        example="tllm fingerprint transfer --outcomes scores.csv --similarity alike.json",
        main="outcomes similarity",
    ),
]
