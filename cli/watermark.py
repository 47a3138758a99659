"""`tllm watermark` and its subcommands."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "watermark",
        None,
        summary="Mark a code model as yours, and test for it.",
        example="tllm watermark embed --corpus src/ --key owner.key",
        purpose=Purpose.PROVE,
    ),
    Command(
        "watermark embed",
        "tllm.ops.watermark:embed",
        summary="Teach a model to write a rare spelling after a secret comment.",
        example="tllm watermark embed --corpus src/ --key owner.key --out m1",
        main="corpus key model out",
        defaults={"out": "marked-model"},
    ),
    Command(
        "watermark verify",
        "tllm.ops.watermark:verify",
        summary="Test whether a suspect carries your mark. Exits with 3 unless it is detected.",
        example="tllm watermark verify --key owner.key --model suspect",
        main="key model endpoint answers",
    ),
]
