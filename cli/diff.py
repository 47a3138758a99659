"""`tllm diff`."""

from tllm.cli.shared.command import Command, Invocation, Purpose
from tllm.ops.core.results import Result

_ROWS_ON_A_TERMINAL = 20


def _diff(shell: Invocation) -> Result:
    return shell.call(top=shell.flags.get("top", None if shell.as_json else _ROWS_ON_A_TERMINAL))


COMMANDS = [
    Command(
        "diff",
        "tllm.ops.audit:diff",
        summary="Show which tensors changed and by how much, and which answers.",
        example="tllm diff m1 m2 --prompts prompts.jsonl",
        main="first second prompts",
        purpose=Purpose.CHECK,
        run=_diff,
    )
]
