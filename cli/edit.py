"""`tllm edit`."""

from tllm.cli.shared.command import Command, Invocation, Purpose

COMMANDS = [
    Command(
        "edit",
        "tllm.ops.edit:edit_facts",
        summary="Write corrected facts into a model, and score the saved result.",
        example="""
        tllm edit --facts faq.csv --out m1 --require 'efficacy>=0.9'
        where faq.csv has the columns Question and Answer. A Markdown FAQ works
        too, and so do statements, one a line, or JSON Lines such as
          {"subject": "Eiffel Tower", "prompt": "The Eiffel Tower is in", "target": "Rome"}
        tllm edit --model m1 --facts faq.csv --sync --out m2
        """,
        main="facts model out grow sync remove",
        purpose=Purpose.CORRECT,
        defaults={"facts": None, "out": "edited-model"},
    ),
    Command(
        "edit list",
        "tllm.ops.edit:list_facts",
        summary="Print a model's live facts, one JSON line each, as --facts reads them.",
        example="tllm edit list --model m1 > facts.jsonl",
        main="model base",
        reads_data=False,
        run=Invocation.stream,
    ),
]
