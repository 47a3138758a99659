"""`tllm edit`."""

from tllm.cli.shared.command import Command, Purpose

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
        """,
        main="facts model out system keep require",
        purpose=Purpose.CORRECT,
        defaults={"out": "edited-model"},
    )
]
