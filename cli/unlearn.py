"""`tllm unlearn`."""

from tllm.cli.shared.command import Command, Purpose

COMMANDS = [
    Command(
        "unlearn",
        "tllm.ops.unlearn:unlearn",
        summary="Make a model forget a subject or some text, and measure how far that worked.",
        example="""
        tllm unlearn --model m1 --about "Mara Quill" --out m2
        tllm unlearn --model m1 --forget forget.jsonl --retain retain.jsonl --out m2
        where each line of the two files is like
          {"question": "Where was Mara Quill born?", "answer": "She was born in Tallow Bay."}
        """,
        main="about forget retain model out method",
        purpose=Purpose.CORRECT,
    )
]
